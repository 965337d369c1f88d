"""Builds the script's arguments for a generation, and for each of its workers."""

from collections.abc import Mapping, Sequence

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.external_checkpoints.resume_args import (
    apply_resume_rules,
    expand_placeholders,
    flag_name,
    flag_value,
)
from elasticd.agent.spec import JobSpec

_ENV_PLACEHOLDERS = ("rank", "world_size", "master_addr", "master_port")
# A batch script fills in these flags once, but the store's address changes with each
# generation. Their values are therefore replaced with placeholders.
_MASTER_FLAG_VALUES = {
    "--master-addr": "${master_addr}",
    "--master-address": "${master_addr}",
    "--master-ip": "${master_addr}",
    "--master-port": "${master_port}",
    "--dist-url": "tcp://${master_addr}:${master_port}",
    "--init-method": "tcp://${master_addr}:${master_port}",
}


def generation_args(
    spec: JobSpec, resume: ExternalCheckpoint | None, omits_flags: bool = False
) -> list[str]:
    """Returns a generation's arguments, with placeholders for the values that differ by worker."""
    args = list(spec.entrypoint.args)
    if spec.updates_master_flags:
        args = _rewrite_master_flags(args)
    if spec.resume is None or resume is None:
        return args
    rules = replace(spec.resume, add_flags=()) if omits_flags else spec.resume
    return apply_resume_rules(args, rules, resume)


def worker_args(args: Sequence[str], local_rank: int, variables: Mapping[str, str]) -> list[str]:
    """Expands the placeholders in the result of `generation_args`."""
    values = {name: variables[name.upper()] for name in _ENV_PLACEHOLDERS}
    values |= {"local_rank": str(local_rank), "node_rank": variables["GROUP_RANK"]}
    return [expand_placeholders(arg, values) for arg in args]


def args_vary_by_generation(spec: JobSpec) -> bool:
    """Returns whether the arguments can change at a restart, which rules out reusing a process."""
    placeholders = [f"${{{name}}}" for name in (*_ENV_PLACEHOLDERS, "node_rank")]
    has_rules = bool(spec.resume and (spec.resume.add_flags or spec.resume.drop_flags))
    return has_rules or any(p in arg for arg in generation_args(spec, None) for p in placeholders)


def _rewrite_master_flags(args: list[str]) -> list[str]:
    for index, arg in enumerate(args):
        new_value = _MASTER_FLAG_VALUES.get(flag_name(arg))
        old_value = flag_value(args[index : index + 2], arg)
        if not (new_value and old_value):
            continue
        if old_value.startswith("tcp://") != new_value.startswith("tcp://"):  # such as env://
            continue
        if "=" in arg:
            args[index] = f"{arg.partition('=')[0]}={new_value}"
        elif not old_value.startswith("-"):
            args[index + 1] = new_value
    return args
