"""Reads and rewrites a script's arguments, so that it resumes from a chosen checkpoint.

A rule is a flag followed by one word for each of its values, such as `--resume ${checkpoint}`.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.spec import ResumeSpec

# Values of a resume flag that make a script look for its newest checkpoint.
_LATEST_VALUES = ("true", "yes", "1", "last", "latest", "auto", "hpc")


def flag_value(args: Sequence[str], *flags: str) -> str | None:
    """Returns the value of the last of these flags in `args`, as argparse would."""
    values = [
        arg.partition("=")[2] if "=" in arg else following
        for arg, following in zip(args, [*args[1:], ""], strict=False)
        if flag_name(arg) in map(flag_name, flags)
    ]
    return values[-1] if values else None


def resume_flags(spec: ResumeSpec, checkpoint: ExternalCheckpoint) -> list[str]:
    """Returns the arguments that the rules add to resume from the checkpoint."""
    return [word for rule in spec.add_flags for word in _expand_rule(rule, spec, checkpoint)]


def refers_to_path(args: Sequence[str], path: Path) -> bool:
    """Returns whether an argument names that absolute path, or something within it."""
    for arg in args:
        named = Path(os.path.normpath(arg.rpartition("=")[2]))
        for candidate in (named, *named.parents):
            # A relative path is relative to the job's working directory, which may not be ours.
            is_suffix = candidate.parts == path.parts[-len(candidate.parts) :]
            if is_suffix or (candidate.parts and candidate.resolve() == path.resolve()):
                return True
    return False


def already_resumes(args: Sequence[str], spec: ResumeSpec, checkpoint: ExternalCheckpoint) -> bool:
    """Returns whether the arguments, as given, already load a checkpoint from the directory.

    If the rules add no flags, the script is known to search that directory itself.
    """
    for rule in spec.add_flags:
        flag = _expand_rule(rule, spec, checkpoint)
        given = flag_value(args, flag[0])
        if given is None:
            continue
        is_switch = len(flag) == 1 and "=" not in flag[0]
        is_wanted = given == flag_value(flag, flag[0]) or given.lower() in _LATEST_VALUES
        if is_switch or is_wanted or refers_to_path([given], spec.directory):
            return True
    return not spec.add_flags


def apply_resume_rules(
    args: list[str], spec: ResumeSpec, checkpoint: ExternalCheckpoint
) -> list[str]:
    """Returns the arguments that resume from the checkpoint. An added flag replaces a given one."""
    for rule in (*spec.drop_flags, *spec.add_flags):
        args = _remove_flag(args, rule)
    return args + resume_flags(spec, checkpoint)


def _expand_rule(
    rule: Sequence[str], spec: ResumeSpec, checkpoint: ExternalCheckpoint
) -> list[str]:
    values = {
        "checkpoint": checkpoint.path,
        "checkpoint_dir": str(spec.directory),
        "step": "" if checkpoint.step is None else str(checkpoint.step),
    }
    return [expand_placeholders(word, values) for word in rule]


def _remove_flag(args: Sequence[str], rule: Sequence[str]) -> list[str]:
    """Removes every occurrence of the rule's flag, with its values."""
    value_count = len(rule) if "=" in rule[0] else len(rule) - 1
    kept = []
    values_to_skip = 0
    for arg in args:
        if flag_name(arg) == flag_name(rule[0]):
            values_to_skip = 0 if "=" in arg else value_count
        elif values_to_skip and not arg.startswith("--"):
            values_to_skip -= 1
        else:
            values_to_skip = 0
            kept.append(arg)
    return kept


def flag_name(arg: str) -> str:
    return arg.partition("=")[0].replace("_", "-")


def expand_placeholders(text: str, values: Mapping[str, str]) -> str:
    return re.sub(r"\$\{(\w+)\}", lambda found: values.get(found[1], found[0]), text)
