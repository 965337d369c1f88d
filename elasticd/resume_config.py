"""Checks the flags about another trainer's checkpoints, and has the profiles of some."""

import argparse
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from elasticd.agent.foreign.layouts import LAYOUTS, Layout
from elasticd.agent.spec import Resumption
from elasticd.agent.workers.arguments import value_of
from elasticd.errors import UsageError


@dataclass(frozen=True)
class _Profile:
    folder_flags: tuple[str, ...]
    add: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()


_PROFILES = {
    "megatron": _Profile(
        ("--save",),
        add=("--load ${checkpoint_dir}",),
        drop=(
            "--finetune",
            "--reset-progress",
            "--no-load-optim",
            "--no-load-rng",
            "--ckpt-step N",
        ),
    ),
    "lightning": _Profile(
        ("--default_root_dir", "--trainer.default_root_dir"), add=("--ckpt_path ${checkpoint}",)
    ),
    "huggingface": _Profile(
        ("--output_dir",),
        add=("--resume_from_checkpoint ${checkpoint}",),
        drop=("--overwrite_output_dir BOOL",),
    ),
    "deepspeed": _Profile(("--save_dir", "--output_dir")),
}
# With these, Megatron means to exit early.
_EARLY_EXITS = ("--exit-interval", "--exit-duration-in-mins", "--skip-train")


def resumption_from(args: argparse.Namespace, directory: Path | None) -> Resumption | None:
    if args.profile not in (None, *_PROFILES):
        raise UsageError(f"--profile takes one of {', '.join(_PROFILES)}; not {args.profile!r}")
    if not (args.profile or args.checkpoint_glob):
        if args.checkpoint_dir or args.resume_add or args.resume_drop or args.checkpoint_marker:
            raise UsageError(
                "say what a checkpoint looks like, with --profile or --checkpoint-glob"
            )
        return None
    profile = _PROFILES.get(args.profile, _Profile(()))
    folder = args.checkpoint_dir or value_of(args.training_script_args, *profile.folder_flags)
    if not folder:
        lacks = f", since the script has no {profile.folder_flags[0]}" if args.profile else ""
        raise UsageError(f"name the checkpoints' folder with --checkpoint-dir{lacks}")
    path = Path(os.path.abspath(Path(directory or "", folder)))
    if not path.name:
        raise UsageError("--checkpoint-dir cannot be the root")
    return Resumption(
        directory=path,
        layout=_layout(args),
        drop=tuple(_rule("--resume-drop", r) for r in (*profile.drop, *(args.resume_drop or ()))),
        add=tuple(_rule("--resume-add", rule) for rule in args.resume_add or profile.add),
        fresh=args.fresh,
    )


def last_step_from(args: argparse.Namespace) -> int | None:
    """Only Megatron is sure to save its last step, and never to stop early by itself."""
    if args.last_step is not None:
        if args.last_step < 0:
            raise UsageError(f"--last-step takes a step, or 0 for none; not {args.last_step}")
        return int(args.last_step) or None
    words = args.training_script_args
    if args.profile != "megatron" or value_of(words, *_EARLY_EXITS) is not None:
        return None
    steps = value_of(words, "--train-iters") or ""
    return int(steps) if steps.isdecimal() else None


def _layout(args: argparse.Namespace) -> Layout:
    known = LAYOUTS.get(args.profile, Layout(()))
    pattern = args.checkpoint_glob
    if pattern and (pattern.startswith("/") or "**" in pattern or not PurePath(pattern).name):
        raise UsageError("--checkpoint-glob takes a pattern within --checkpoint-dir, without **")
    patterns = (pattern,) if pattern else known.patterns
    return replace(known, patterns=patterns, marker=args.checkpoint_marker)


def _rule(flag: str, text: str) -> tuple[str, ...]:
    try:
        words = tuple(shlex.split(text))
    except ValueError as error:
        raise UsageError(f"{flag} {text}: {str(error).lower()}") from None
    if not words:
        raise UsageError(f"{flag} takes a flag with its values, as in '--resume ${{checkpoint}}'")
    return words
