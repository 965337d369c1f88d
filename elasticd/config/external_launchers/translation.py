"""Translates the arguments of another launcher into those of `elasticd run`."""

import glob
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from elasticd.config.external_launchers import accelerate_flags
from elasticd.config.external_launchers.accelerate_launch import find_default_config
from elasticd.config.external_launchers.detection import CommandWord, LauncherKind, NestedLaunch

# The flags without a value, apart from those in `accelerate_flags`.
_SWITCH = re.compile(
    r"""-[hm]|--(
        help | module | no_python | run_path | standalone | use_env | virtual_local_rank
      | no_local_rank | no_ssh(_check)? | force_multi | save_pid | bind_cores_to_rank
    )""",
    re.VERBOSE,
)
_DEEPSPEED_FLAGS = {
    "--num_gpus": "--nproc-per-node",
    "--num_accelerators": "--nproc-per-node",
    "--num_nodes": "--nnodes",
    "--node_rank": "--node-rank",
    "--master_addr": "--master-addr",
    "--master_port": "--master-port",
    "--module": "-m",
    "--no_python": "--no-python",
}
# `trl` gives the launcher only those flags that its script does not know.
_TRL_SCRIPT_FLAGS = ("--debug", "--gradient_accumulation_steps", "--fsdp_config")
_TRL_LAUNCHER_FLAG = re.compile(
    r"--(accelerate_config|config_file|nproc_per_node|nnodes|node_rank|master_(addr|port)|rdzv_\w+"
    r"|standalone|max_restarts)"
)


class LauncherFlag(NamedTuple):
    name: str  # with underscores
    value: CommandWord | None
    words: tuple[CommandWord, ...]  # as they were given


@dataclass
class Translation:
    options: list[CommandWord] = field(default_factory=list)
    command: list[CommandWord] = field(default_factory=list)  # the script and its arguments
    variables: list[str] = field(default_factory=list)  # assignments, as a shell needs them
    notes: list[str] = field(default_factory=list)


def translate(launch: NestedLaunch, env: Mapping[str, str], has_count: bool) -> Translation | None:
    """Returns None if the launcher would start no ranks of its own, as with `--help`.

    `has_count` says whether elasticd has been given the number of workers.
    """
    if launch.kind is LauncherKind.TRL:
        flags, command = _split_trl_arguments(launch)
    else:
        flags, command = split_flags(launch.args)
    names = {flag.name for flag in flags}
    if not command or names & {"-h", "--help"}:
        return None
    if launch.kind is LauncherKind.DEEPSPEED:
        return _translate_deepspeed(flags, command, has_count)
    options = [word for flag in flags if flag.name != "--use_env" for word in flag.words]
    if launch.kind is LauncherKind.TORCH_LAUNCH and "--use_env" not in names:
        _add_local_rank(command, "--local-rank")
    if launch.kind in (LauncherKind.TORCHRUN, LauncherKind.TORCH_LAUNCH):
        return Translation(options, command)
    default_config = None if names & {"--config_file", "--cpu"} else find_default_config(env)
    if launch.kind is LauncherKind.ACCELERATE and not default_config and _runs_one_process(flags):
        return None
    has_own_flag = any(
        name == "--config_file" or accelerate_flags.count_values(name) is not None for name in names
    )
    if default_config and (has_own_flag or not names or launch.kind is LauncherKind.ACCELERATE):
        options[:0] = _quoted("--config_file", default_config)
    elif not (has_own_flag or has_count or "--nproc_per_node" in names or _may_be_flags(command)):
        options[:0] = _quoted("--num_machines", "1")  # Accelerate then counts the devices
    if launch.kind is LauncherKind.TRL:
        options += _quoted("-m")
    return Translation(options, command)


def split_flags(words: Sequence[CommandWord]) -> tuple[list[LauncherFlag], list[CommandWord]]:
    """Returns a launcher's flags, and the script with its arguments."""
    flags, rest = [], list(words)
    while rest and rest[0].value.startswith("-") and rest[0].value != "--":
        flags.append(_take_flag(rest))
    return flags, rest[1:] if rest and rest[0].value == "--" else rest


def _take_flag(rest: list[CommandWord]) -> LauncherFlag:
    word = rest.pop(0)
    given_name, equals, value = word.value.partition("=")
    name = accelerate_flags.with_underscores(given_name)
    if equals:
        has_plain_name = word.text.startswith(f"{given_name}=")
        text = word.text.partition("=")[2] if has_plain_name else CommandWord.quoted(value).text
        return LauncherFlag(name, CommandWord(value, text), (word,))
    is_switch = _SWITCH.fullmatch(name) or accelerate_flags.count_values(name) == 0
    if is_switch or re.fullmatch(r"-\w.+", name) or not rest:  # -t3 has its value attached
        return LauncherFlag(name, None, (word,))
    return LauncherFlag(name, rest[0], (word, rest.pop(0)))


def _may_be_flags(command: Sequence[CommandWord]) -> bool:
    """Returns whether the first word is a shell's variable, which may hold further flags."""
    return command[0].text.startswith(("$", '"$'))


def _add_local_rank(command: list[CommandWord], flag: str) -> None:
    """Adds the argument that the launcher would give each rank."""
    position = len(command) if _may_be_flags(command) else 1
    command.insert(position, CommandWord.quoted(f"{flag}=${{local_rank}}"))


def _runs_one_process(flags: Sequence[LauncherFlag]) -> bool:
    """Returns whether Accelerate would only run the script, which then keeps elasticd's ranks."""
    values = {flag.name: flag.value and flag.value.value for flag in flags}
    is_distributed = any(re.match("--(config|multi_gpu|use_|tpu|mpirun)", name) for name in values)
    counts = (values.get("--num_processes"), values.get("--num_machines", "1"))
    return counts == ("1", "1") and not is_distributed


def _translate_deepspeed(
    flags: Sequence[LauncherFlag], command: list[CommandWord], has_count: bool
) -> Translation:
    translation = Translation(command=command)
    dropped = []
    for name, value, _ in flags:
        local_gpus = value and re.fullmatch(r"localhost:([\d,]+)", value.value)
        if name in ("--include", "-i") and local_gpus:
            translation.variables.append(f"CUDA_VISIBLE_DEVICES={local_gpus[1]}")
        elif name in _DEEPSPEED_FLAGS and not (value and value.value == "-1"):  # -1 means all
            translation.options += [*_quoted(_DEEPSPEED_FLAGS[name]), *filter(None, [value])]
        elif name not in ("--no_local_rank", "--no_ssh", *_DEEPSPEED_FLAGS):
            dropped.append(name)
    if not has_count and "--nproc-per-node" not in (word.value for word in translation.options):
        translation.options[:0] = _quoted("--nproc-per-node", "gpu")
    if all(flag.name != "--no_local_rank" for flag in flags):
        _add_local_rank(command, "--local_rank")
    if dropped:
        translation.notes.append(f"elasticd has nothing in place of {', '.join(dropped)}.")
    if {flag.name for flag in flags} & {"-H", "--hostfile", "--num_nodes"}:
        translation.notes.append(
            "elasticd logs in to no other node: start it on each, with --nnodes, --rdzv-backend "
            "and --rdzv-endpoint, or with srun."
        )
    return translation


def _split_trl_arguments(launch: NestedLaunch) -> tuple[list[LauncherFlag], list[CommandWord]]:
    subcommand, *rest = launch.args
    flags, command = [], _quoted(f"trl.scripts.{subcommand.value}")
    while rest:
        name = accelerate_flags.with_underscores(rest[0].value.partition("=")[0])
        is_accelerates = accelerate_flags.count_values(name) is not None
        is_launchers = (
            is_accelerates or _TRL_LAUNCHER_FLAG.fullmatch(name) or name in ("-h", "--help")
        )
        if not is_launchers or name in _TRL_SCRIPT_FLAGS:
            command.append(rest.pop(0))
            continue
        flag = _take_flag(rest)
        if name == "--accelerate_config" and flag.value:
            path = next(_find_trl_config(flag.value.value, launch.python), flag.value)
            flag = LauncherFlag("--config_file", path, (*_quoted("--config_file"), path))
        flags.append(flag)
    return flags, command


def _find_trl_config(name: str, python: str | None) -> Iterator[CommandWord]:
    """Yields the file that TRL ships under a name such as `zero3`."""
    if re.fullmatch(r"\w+", name) and not os.path.isfile(name):
        prefix = os.path.dirname(os.path.dirname(python or sys.executable))
        pattern = f"{glob.escape(prefix)}/lib/python*/*-packages/trl/accelerate_configs/{name}.yaml"
        yield from _quoted(*glob.glob(pattern))


def _quoted(*values: str) -> list[CommandWord]:
    return [CommandWord.quoted(value) for value in values]
