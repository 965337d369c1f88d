"""Checks the flags about another trainer's checkpoints, and has the profiles of some."""

import argparse
import os
import shlex
from dataclasses import dataclass
from pathlib import Path, PurePath

from elasticd.agent.core.model import replace
from elasticd.agent.external_checkpoints.layouts import LAYOUTS
from elasticd.agent.external_checkpoints.resume_args import flag_value
from elasticd.agent.spec import CheckpointLayout, ResumeSpec
from elasticd.errors import UsageError


@dataclass(frozen=True)
class _ResumeProfile:
    directory_flags: tuple[str, ...]
    add_flags: tuple[str, ...] = ()
    drop_flags: tuple[str, ...] = ()


_PROFILES = {
    "megatron": _ResumeProfile(
        ("--save",),
        add_flags=("--load ${checkpoint_dir}",),
        drop_flags=(
            "--finetune",
            "--reset-progress",
            "--no-load-optim",
            "--no-load-rng",
            "--ckpt-step N",
        ),
    ),
    "lightning": _ResumeProfile(
        ("--default_root_dir", "--trainer.default_root_dir"),
        add_flags=("--ckpt_path ${checkpoint}",),
    ),
    "huggingface": _ResumeProfile(
        ("--output_dir",),
        add_flags=("--resume_from_checkpoint ${checkpoint}",),
        drop_flags=("--overwrite_output_dir BOOL",),
    ),
    "deepspeed": _ResumeProfile(("--save_dir", "--output_dir")),
}
# With these, Megatron means to exit early.
_EARLY_EXIT_FLAGS = ("--exit-interval", "--exit-duration-in-mins", "--skip-train")


def build_resume_spec(args: argparse.Namespace, directory: Path | None) -> ResumeSpec | None:
    if args.profile not in (None, *_PROFILES):
        raise UsageError(f"--profile takes one of {', '.join(_PROFILES)}; not {args.profile!r}")
    if not (args.profile or args.checkpoint_glob):
        if args.checkpoint_dir or args.resume_add or args.resume_drop or args.checkpoint_marker:
            raise UsageError(
                "say what a checkpoint looks like, with --profile or --checkpoint-glob"
            )
        return None
    profile = _PROFILES.get(args.profile, _ResumeProfile(()))
    folder = args.checkpoint_dir or flag_value(args.training_script_args, *profile.directory_flags)
    if not folder:
        lacks = f", since the script has no {profile.directory_flags[0]}" if args.profile else ""
        raise UsageError(f"name the checkpoints' folder with --checkpoint-dir{lacks}")
    path = Path(os.path.abspath(Path(directory or "", folder)))
    if not path.name:
        raise UsageError("--checkpoint-dir cannot be the root")
    return ResumeSpec(
        directory=path,
        layout=_build_layout(args),
        drop_flags=tuple(
            _parse_resume_rule("--resume-drop", r)
            for r in (*profile.drop_flags, *(args.resume_drop or ()))
        ),
        add_flags=tuple(
            _parse_resume_rule("--resume-add", rule)
            for rule in args.resume_add or profile.add_flags
        ),
        fresh=args.fresh,
    )


def resolve_last_step(args: argparse.Namespace) -> int | None:
    """Only Megatron is sure to save its last step, and never to stop early by itself."""
    if args.last_step is not None:
        if args.last_step < 0:
            raise UsageError(f"--last-step takes a step, or 0 for none; not {args.last_step}")
        return int(args.last_step) or None
    words = args.training_script_args
    if args.profile != "megatron" or flag_value(words, *_EARLY_EXIT_FLAGS) is not None:
        return None
    steps = flag_value(words, "--train-iters") or ""
    return int(steps) if steps.isdecimal() else None


def _build_layout(args: argparse.Namespace) -> CheckpointLayout:
    known = LAYOUTS.get(args.profile, CheckpointLayout(()))
    pattern = args.checkpoint_glob
    if pattern and (pattern.startswith("/") or "**" in pattern or not PurePath(pattern).name):
        raise UsageError("--checkpoint-glob takes a pattern within --checkpoint-dir, without **")
    patterns = (pattern,) if pattern else known.patterns
    return replace(known, patterns=patterns, marker=args.checkpoint_marker)


def _parse_resume_rule(flag: str, text: str) -> tuple[str, ...]:
    try:
        words = tuple(shlex.split(text))
    except ValueError as error:
        raise UsageError(f"{flag} {text}: {str(error).lower()}") from None
    if not words:
        raise UsageError(f"{flag} takes a flag with its values, as in '--resume ${{checkpoint}}'")
    return words
