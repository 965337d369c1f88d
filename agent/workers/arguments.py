"""The script's arguments, as one worker of one generation gets them."""

from collections.abc import Mapping, Sequence

from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.external_checkpoints.resume_args import (
    apply_resume_rules,
    expand_placeholders,
    flag_name,
    flag_value,
)
from elasticd.agent.spec import JobSpec

_ENV_PLACEHOLDERS = ("rank", "world_size", "master_addr", "master_port")
# Under Slurm, a script's own flags for these were filled in once, by its launch script.
_MASTER_FLAG_TEMPLATES = {
    "--master-addr": "${master_addr}",
    "--master-address": "${master_addr}",
    "--master-ip": "${master_addr}",
    "--master-port": "${master_port}",
    "--dist-url": "tcp://${master_addr}:${master_port}",
    "--init-method": "tcp://${master_addr}:${master_port}",
}


def generation_args(spec: JobSpec, resume: ExternalCheckpoint | None) -> list[str]:
    """What differs between workers is still a placeholder."""
    args = list(spec.entrypoint.args)
    if spec.is_under_slurm:
        args = _rewrite_master_flags(args)
    return apply_resume_rules(args, spec.resume, resume) if spec.resume and resume else args


def worker_args(args: Sequence[str], local_rank: int, variables: Mapping[str, str]) -> list[str]:
    values = {name: variables[name.upper()] for name in _ENV_PLACEHOLDERS}
    values |= {"local_rank": str(local_rank), "node_rank": variables["GROUP_RANK"]}
    return [expand_placeholders(arg, values) for arg in args]


def args_vary_by_generation(spec: JobSpec) -> bool:
    placeholders = [f"${{{name}}}" for name in (*_ENV_PLACEHOLDERS, "node_rank")]
    has_rules = bool(spec.resume and (spec.resume.add_flags or spec.resume.drop_flags))
    return has_rules or any(p in arg for arg in generation_args(spec, None) for p in placeholders)


def _rewrite_master_flags(args: list[str]) -> list[str]:
    for at, arg in enumerate(args):
        new, old = _MASTER_FLAG_TEMPLATES.get(flag_name(arg)), flag_value(args[at : at + 2], arg)
        if new and old and old.startswith("tcp://") == new.startswith("tcp://"):
            if "=" in arg:
                args[at] = f"{arg.partition('=')[0]}={new}"
            elif not old.startswith("-"):
                args[at + 1] = new
    return args
