import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.spec import ResumeSpec

# Values of a resume flag that make a script look for its newest checkpoint.
_LATEST_VALUES = ("true", "yes", "1", "last", "latest", "auto", "hpc")


def flag_value(args: Sequence[str], *flags: str) -> str | None:
    """The last that is given, as for argparse."""
    values = [
        arg.partition("=")[2] if "=" in arg else following
        for arg, following in zip(args, [*args[1:], ""], strict=False)
        if flag_name(arg) in map(flag_name, flags)
    ]
    return values[-1] if values else None


def resume_flags(rules: ResumeSpec, resume: ExternalCheckpoint) -> list[str]:
    """Returns the words that the rules add, to resume from that checkpoint."""
    return [word for rule in rules.add_flags for word in _expand_rule(rule, rules, resume)]


def refers_to_path(args: Sequence[str], path: Path) -> bool:
    """Returns whether an argument names that absolute path, or something within it."""
    for arg in args:
        named = Path(os.path.normpath(arg.rpartition("=")[2]))
        for candidate in (named, *named.parents):
            # A relative path is relative to the job's working directory, which may not be ours.
            is_its_end = candidate.parts == path.parts[-len(candidate.parts) :]
            if is_its_end or (candidate.parts and candidate.resolve() == path.resolve()):
                return True
    return False


def already_resumes(args: Sequence[str], rules: ResumeSpec, resume: ExternalCheckpoint) -> bool:
    """Returns whether the arguments, as given, already load a checkpoint from the rules' folder.

    Where the rules add nothing, the script is known to look in that folder by itself.
    """
    for rule in rules.add_flags:
        flag = _expand_rule(rule, rules, resume)
        given = flag_value(args, flag[0])
        if given is None:
            continue
        is_switch = len(flag) == 1 and "=" not in flag[0]
        is_wanted = given == flag_value(flag, flag[0]) or given.lower() in _LATEST_VALUES
        if is_switch or is_wanted or refers_to_path([given], rules.directory):
            return True
    return not rules.add_flags


def apply_resume_rules(args: list[str], rules: ResumeSpec, resume: ExternalCheckpoint) -> list[str]:
    for rule in (
        *rules.drop_flags,
        *rules.add_flags,
    ):  # what is added takes the place of what was given
        args = _remove_flag(args, rule)
    return args + resume_flags(rules, resume)


def _expand_rule(rule: Sequence[str], rules: ResumeSpec, resume: ExternalCheckpoint) -> list[str]:
    values = {"checkpoint": resume.path, "checkpoint_dir": str(rules.directory)}
    values["step"] = "" if resume.step is None else str(resume.step)
    return [expand_placeholders(word, values) for word in rule]


def _remove_flag(args: Sequence[str], rule: Sequence[str]) -> list[str]:
    """A rule is a flag, and a word for each of its values."""
    kept, skip = [], 0
    for arg in args:
        if flag_name(arg) == flag_name(rule[0]):
            skip = 0 if "=" in arg else len(rule) - 1 + ("=" in rule[0])
        elif skip and not arg.startswith("--"):
            skip -= 1
        else:
            skip = 0
            kept.append(arg)
    return kept


def flag_name(arg: str) -> str:
    return arg.partition("=")[0].replace("_", "-")


def expand_placeholders(text: str, values: Mapping[str, str]) -> str:
    return re.sub(r"\$\{(\w+)\}", lambda found: values.get(found[1], found[0]), text)
