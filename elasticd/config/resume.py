"""Validates the settings for a trainer that has its own checkpoints, and defines the profiles."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from elasticd.agent.core.model import replace
from elasticd.agent.external_checkpoints.layouts import LAYOUTS
from elasticd.agent.external_checkpoints.resume_args import flag_value
from elasticd.agent.spec import CheckpointLayout, ResumeSpec
from elasticd.config.settings import UserSettings
from elasticd.errors import UsageError


@dataclass(frozen=True)
class _ResumeProfile:
    directory_flags: tuple[str, ...] = ()  # the script's flags that name its checkpoint directory
    add_flags: tuple[str, ...] = ()
    drop_flags: tuple[str, ...] = ()


_PROFILES = {
    "megatron": _ResumeProfile(
        directory_flags=("--save",),
        add_flags=("--load ${checkpoint_dir}",),
        drop_flags=(
            "--finetune",
            "--reset-progress",
            "--no-load-optim",
            "--no-load-rng",
            "--load-main-params-from-ckpt",
            "--ckpt-step N",
            "--override-ckpt-iteration N",
        ),
    ),
    "lightning": _ResumeProfile(
        directory_flags=("--default_root_dir", "--trainer.default_root_dir"),
        add_flags=("--ckpt_path ${checkpoint}",),
    ),
    "huggingface": _ResumeProfile(
        directory_flags=("--output_dir",),
        add_flags=("--resume_from_checkpoint ${checkpoint}",),
        drop_flags=("--overwrite_output_dir BOOL",),
    ),
    "deepspeed": _ResumeProfile(directory_flags=("--save_dir", "--output_dir")),
}
# With one of these flags, Megatron exits before its last step on purpose.
_EARLY_EXIT_FLAGS = ("--exit-interval", "--exit-duration-in-mins", "--skip-train")


def build_resume_spec(settings: UserSettings, working_dir: Path | None) -> ResumeSpec | None:
    """Returns None unless a profile or a pattern describes the trainer's checkpoints."""
    names = settings.names
    if settings.profile not in (None, *_PROFILES):
        raise UsageError(
            f"{names['profile']} takes one of {', '.join(_PROFILES)}; not {settings.profile!r}"
        )
    if not (settings.profile or settings.checkpoint_glob):
        for name in ("checkpoint_dir", "checkpoint_marker", "resume_add", "resume_drop"):
            if getattr(settings, name):
                raise UsageError(
                    f"{names[name]} needs {names['profile']} or {names['checkpoint_glob']}, "
                    "to say what a checkpoint looks like"
                )
        return None
    profile = _PROFILES[settings.profile] if settings.profile else _ResumeProfile()
    return ResumeSpec(
        directory=_checkpoint_directory(settings, profile, working_dir),
        layout=_build_layout(settings),
        drop_flags=_split_rules(names["resume_drop"], profile.drop_flags + settings.resume_drop),
        add_flags=_split_rules(names["resume_add"], settings.resume_add or profile.add_flags),
        fresh=settings.fresh,
        profile=settings.profile,
        snapshot_every=settings.snapshot_every,
    )


def resolve_last_step(settings: UserSettings) -> int | None:
    """Returns the step before which exit status 0 counts as a failure, if there is one.

    Only Megatron has a default. Other trainers may stop early, or not save their last step.
    """
    if settings.last_step is not None:
        if settings.last_step < 0:
            raise UsageError(
                f"{settings.names['last_step']} takes a step, or 0 for no check; "
                f"not {settings.last_step}"
            )
        return settings.last_step or None
    args = settings.script_args
    if settings.profile != "megatron" or flag_value(args, *_EARLY_EXIT_FLAGS) is not None:
        return None
    steps = flag_value(args, "--train-iters") or ""
    return int(steps) if steps.isdecimal() else None


def _checkpoint_directory(
    settings: UserSettings, profile: _ResumeProfile, working_dir: Path | None
) -> Path:
    setting = settings.names["checkpoint_dir"]
    given = settings.checkpoint_dir or flag_value(settings.script_args, *profile.directory_flags)
    if not given:
        why = f", since the script has no {profile.directory_flags[0]}" if settings.profile else ""
        raise UsageError(f"name the directory of the checkpoints with {setting}{why}")
    directory = Path(os.path.abspath(Path(working_dir or "", given)))
    if not directory.name:
        raise UsageError(f"{setting} cannot be the root directory: choose a directory below it")
    return directory


def _build_layout(settings: UserSettings) -> CheckpointLayout:
    layout = LAYOUTS.get(settings.profile or "", CheckpointLayout(()))
    if pattern := settings.checkpoint_glob:
        if pattern.startswith("/") or "**" in pattern or not PurePath(pattern).name:
            raise UsageError(
                f"{settings.names['checkpoint_glob']} takes a pattern without ** that is relative "
                f"to {settings.names['checkpoint_dir']}, not {pattern!r}"
            )
        layout = replace(layout, patterns=(pattern,))
    return replace(layout, marker=settings.checkpoint_marker)


def _split_rules(setting: str, rules: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    """Splits each rule into words, as a shell would."""
    split_rules = []
    for rule in rules:
        try:
            words = tuple(shlex.split(rule))
        except ValueError as error:
            raise UsageError(f"{setting}: cannot parse {rule!r} ({str(error).lower()})") from None
        if not words:
            raise UsageError(
                f"{setting} takes a flag with its values, as in '--resume ${{checkpoint}}'"
            )
        split_rules.append(words)
    return tuple(split_rules)
