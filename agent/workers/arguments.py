"""The script's arguments, as one worker of one generation gets them."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from elasticd.agent.core.record import Resume
from elasticd.agent.spec import JobSpec, Resumption

_FROM_VARIABLES = ("rank", "world_size", "master_addr", "master_port")
# Under Slurm, a script's own flags for these were filled in once, by its launch script.
_FOLLOWED = {
    "--master-addr": "${master_addr}",
    "--master-address": "${master_addr}",
    "--master-ip": "${master_addr}",
    "--master-port": "${master_port}",
    "--dist-url": "tcp://${master_addr}:${master_port}",
    "--init-method": "tcp://${master_addr}:${master_port}",
}
# Values of a resume flag that make a script look for its newest checkpoint.
_NEWEST = ("true", "yes", "1", "last", "latest", "auto", "hpc")


def of_generation(spec: JobSpec, resume: Resume | None) -> list[str]:
    """What differs between workers is still a placeholder."""
    args = list(spec.command.args)
    if spec.is_under_slurm:
        args = _follow_the_master(args)
    return _resuming(args, spec.resumption, resume) if spec.resumption and resume else args


def of_worker(args: Sequence[str], local_rank: int, variables: Mapping[str, str]) -> list[str]:
    values = {name: variables[name.upper()] for name in _FROM_VARIABLES}
    values |= {"local_rank": str(local_rank), "node_rank": variables["GROUP_RANK"]}
    return [_fill(arg, values) for arg in args]


def differ_by_generation(spec: JobSpec) -> bool:
    placeholders = [f"${{{name}}}" for name in (*_FROM_VARIABLES, "node_rank")]
    has_rules = bool(spec.resumption and (spec.resumption.add or spec.resumption.drop))
    return has_rules or any(p in arg for arg in of_generation(spec, None) for p in placeholders)


def value_of(args: Sequence[str], *flags: str) -> str | None:
    """The last that is given, as for argparse."""
    values = [
        arg.partition("=")[2] if "=" in arg else following
        for arg, following in zip(args, [*args[1:], ""], strict=False)
        if _name(arg) in map(_name, flags)
    ]
    return values[-1] if values else None


def added(rules: Resumption, resume: Resume) -> list[str]:
    """Returns the words that the rules add, to resume from that checkpoint."""
    return [word for rule in rules.add for word in _filled(rule, rules, resume)]


def refers_to(args: Sequence[str], path: Path) -> bool:
    """Returns whether an argument names that absolute path, or something within it."""
    for arg in args:
        named = Path(os.path.normpath(arg.rpartition("=")[2]))
        for candidate in (named, *named.parents):
            # A relative path is relative to the job's working directory, which may not be ours.
            is_its_end = candidate.parts == path.parts[-len(candidate.parts) :]
            if is_its_end or (candidate.parts and candidate.resolve() == path.resolve()):
                return True
    return False


def asks_to_resume(args: Sequence[str], rules: Resumption, resume: Resume) -> bool:
    """Returns whether the arguments, as given, already load a checkpoint from the rules' folder.

    Where the rules add nothing, the script is known to look in that folder by itself.
    """
    for rule in rules.add:
        flag = _filled(rule, rules, resume)
        given = value_of(args, flag[0])
        if given is None:
            continue
        is_switch = len(flag) == 1 and "=" not in flag[0]
        is_wanted = given == value_of(flag, flag[0]) or given.lower() in _NEWEST
        if is_switch or is_wanted or refers_to([given], rules.directory):
            return True
    return not rules.add


def _resuming(args: list[str], rules: Resumption, resume: Resume) -> list[str]:
    for rule in (*rules.drop, *rules.add):  # what is added takes the place of what was given
        args = _without(args, rule)
    return args + added(rules, resume)


def _filled(rule: Sequence[str], rules: Resumption, resume: Resume) -> list[str]:
    values = {"checkpoint": resume.path, "checkpoint_dir": str(rules.directory)}
    values["step"] = "" if resume.step is None else str(resume.step)
    return [_fill(word, values) for word in rule]


def _without(args: Sequence[str], rule: Sequence[str]) -> list[str]:
    """A rule is a flag, and a word for each of its values."""
    kept, skip = [], 0
    for arg in args:
        if _name(arg) == _name(rule[0]):
            skip = 0 if "=" in arg else len(rule) - 1 + ("=" in rule[0])
        elif skip and not arg.startswith("--"):
            skip -= 1
        else:
            skip = 0
            kept.append(arg)
    return kept


def _follow_the_master(args: list[str]) -> list[str]:
    for at, arg in enumerate(args):
        new, old = _FOLLOWED.get(_name(arg)), value_of(args[at : at + 2], arg)
        if new and old and old.startswith("tcp://") == new.startswith("tcp://"):
            if "=" in arg:
                args[at] = f"{arg.partition('=')[0]}={new}"
            elif not old.startswith("-"):
                args[at + 1] = new
    return args


def _name(arg: str) -> str:
    return arg.partition("=")[0].replace("_", "-")


def _fill(text: str, values: Mapping[str, str]) -> str:
    return re.sub(r"\$\{(\w+)\}", lambda found: values.get(found[1], found[0]), text)
