"""Validates the settings for a trainer that has its own checkpoints, and defines the profiles."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.policy import ProfilePolicy
from elasticd.agent.external_checkpoints.layouts import LAYOUTS
from elasticd.agent.external_checkpoints.resume_args import flag_value
from elasticd.agent.spec import CheckpointLayout, ResumeSpec
from elasticd.config.resume import script_config
from elasticd.config.settings import UserSettings
from elasticd.errors import UsageError


@dataclass(frozen=True)
class _ResumeProfile:
    directory_flags: tuple[str, ...] = ()  # the script's flags that name its checkpoint directory
    add_flags: tuple[str, ...] = ()
    drop_flags: tuple[str, ...] = ()
    default_directory: str | None = None  # where the framework saves if the script names no place
    # Why there are no snapshots while no callback reports. Empty if the profile has no callback.
    no_callback_reason: str = ""
    has_optional_flags: bool = False  # the callback can resume without `add_flags`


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
        default_directory="lightning_logs",
        no_callback_reason=(
            "no callback has attached yet. It does so in Lightning's Trainer.fit, if elasticd is "
            "installed for the job's interpreter"
        ),
        has_optional_flags=True,
    ),
    "huggingface": _ResumeProfile(
        directory_flags=("--output_dir",),
        add_flags=("--resume_from_checkpoint ${checkpoint}",),
        drop_flags=("--overwrite_output_dir BOOL",),
        default_directory="trainer_output",
        no_callback_reason="no callback has attached yet. It does so in Trainer.train",
        has_optional_flags=True,
    ),
    "deepspeed": _ResumeProfile(directory_flags=("--save_dir", "--output_dir")),
    "accelerate": _ResumeProfile(
        directory_flags=("--output_dir", "--project_dir"),
        add_flags=("--resume_from_checkpoint ${checkpoint}",),
        no_callback_reason="the script has not created an elasticd.trainer.accelerate.ElasticLoop",
        has_optional_flags=True,
    ),
}
# With one of these flags, Megatron exits before its last step on purpose.
_EARLY_EXIT_FLAGS = ("--exit-interval", "--exit-duration-in-mins", "--skip-train")
_NO_PYTHON_REASON = (
    "with --no-python, elasticd cannot attach its callback: give it the script itself (--python "
    "chooses the interpreter), or pass ElasticCallback() to the Trainer"
)
_NEED_A_LAYOUT = (
    "checkpoint_dir",
    "checkpoint_marker",
    "resume_add",
    "resume_drop",
    "resume_existing",
)


def build_resume_spec(settings: UserSettings, working_dir: Path | None) -> ResumeSpec | None:
    """Returns None unless a profile or a pattern describes the trainer's checkpoints."""
    names = settings.names
    if settings.profile not in (None, *_PROFILES):
        raise UsageError(
            f"{names['profile']} takes one of {', '.join(_PROFILES)}; not {settings.profile!r}"
        )
    profile = _find_profile(settings)
    _check_snapshot_interval(settings, profile)
    if not (settings.profile or settings.checkpoint_glob):
        for name in _NEED_A_LAYOUT:
            if getattr(settings, name):
                raise UsageError(
                    f"{names[name]} needs {names['profile']} or {names['checkpoint_glob']}, "
                    "to say what a checkpoint looks like"
                )
        return None
    if settings.fresh and settings.resume_existing:
        raise UsageError(
            f"{names['fresh']} starts from step 0, and {names['resume_existing']} does not: "
            "leave out one of them"
        )
    named = script_config.find_directory(settings.script_args, profile.directory_flags, working_dir)
    directory = _checkpoint_directory(settings, named or profile.default_directory, working_dir)
    scripts_directory = _absolute_path(named, working_dir) if named else directory
    script = settings.script or settings.module or settings.function or settings.program or "none"
    return ResumeSpec(
        directory=directory,
        layout=_build_layout(settings),
        drop_flags=_split_rules(names["resume_drop"], profile.drop_flags + settings.resume_drop),
        add_flags=_split_rules(names["resume_add"], settings.resume_add or profile.add_flags),
        fresh=settings.fresh,
        profile=settings.profile,
        snapshot_every=settings.snapshot_every,
        adopts_existing=settings.resume_existing,
        has_callback=bool(profile.no_callback_reason),
        has_optional_flags=profile.has_optional_flags and not settings.resume_add,
        default_for_script=None if settings.checkpoint_dir or named else os.path.normpath(script),
        scripts_directory=None if scripts_directory == directory else scripts_directory,
    )


def build_profile_policy(settings: UserSettings, spec: ResumeSpec | None) -> ProfilePolicy | None:
    if spec is None or spec.profile is None:
        return None
    reason = _find_profile(settings).no_callback_reason
    if spec.snapshot_every == 0:
        reason = f"{settings.names['snapshot_every']} is 0"
    return ProfilePolicy(spec.profile, spec.snapshot_every, reason, bool(spec.default_for_script))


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


def _find_profile(settings: UserSettings) -> _ResumeProfile:
    profile = _PROFILES[settings.profile] if settings.profile else _ResumeProfile()
    if settings.program and settings.profile == "huggingface":  # Lightning has an entry point
        return replace(
            profile,
            default_directory=None,
            no_callback_reason=_NO_PYTHON_REASON,
            has_optional_flags=False,
        )
    return profile


def _check_snapshot_interval(settings: UserSettings, profile: _ResumeProfile) -> None:
    every, setting = settings.snapshot_every, settings.names["snapshot_every"]
    if every is not None and every < 0:
        raise UsageError(f"{setting} takes a number of steps, or 0 for no snapshots; not {every}")
    if every is not None and not profile.no_callback_reason:
        able = [name for name, other in _PROFILES.items() if other.no_callback_reason]
        raise UsageError(
            f"{setting} needs a {settings.names['profile']} that takes snapshots: "
            f"{', '.join(able)}. A Checkpointer has the argument snapshot_every instead"
        )


def _absolute_path(path: str, working_dir: Path | None) -> Path:
    return Path(os.path.abspath(Path(working_dir or "", path)))


def _checkpoint_directory(
    settings: UserSettings, of_script: str | None, working_dir: Path | None
) -> Path:
    setting = settings.names["checkpoint_dir"]
    given = settings.checkpoint_dir or of_script
    if not given:
        flags = _find_profile(settings).directory_flags
        why = f", since the script has no {flags[0]}" if flags else ""
        raise UsageError(f"name the directory of the checkpoints with {setting}{why}")
    directory = _absolute_path(given, working_dir)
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
    """Splits each rule into words, as a shell would. The single rule `none` stands for no rule."""
    if list(rules) == ["none"]:
        return ()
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
