"""Builds the command lines and environment variables of workers and helpers.

A worker gets the same variables as under torchrun, those in `nccl_defaults`, and the launcher's.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from elasticd.agent.core.model.job import ExternalCheckpoint, TrainerLaunch
from elasticd.agent.core.model.restart_budget import MAX_FAILURES_WITHOUT_PROGRESS
from elasticd.agent.external_checkpoints.resume_args import expand_placeholders
from elasticd.agent.process import nccl_defaults
from elasticd.agent.runtime.ipc.profile import RESUME_VARIABLE, ProfileSettings, ResumePoint
from elasticd.agent.spec import Entrypoint, EntrypointType, JobSpec, RankInfo, ResumeSpec

BOOT_SCRIPT = str(Path(__file__).parent.parent / "runtime" / "boot.py")

# The variables that differ between ranks or generations.
_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "ROLE_RANK",
    "WORLD_SIZE",
    "GROUP_WORLD_SIZE",
    "ROLE_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_ERROR_FILE",
    "ELASTICD_GENERATION",
    RESUME_VARIABLE,
)
# Helpers start with `-c`, because `-m` would put the job's directory first on `sys.path`, where a
# torch.py or a random.py could shadow the real module. They block the signals that a scheduler may
# send to every process of a job, because the agent needs them for the last save.
_HELPER_BOOTSTRAP = (
    "import sys, signal as s; s.pthread_sigmask(s.SIG_BLOCK, [s.SIGTERM, s.SIGUSR1]); "
    "sys.path[0] = sys.argv[1]; from {} import main; main()"
)


def worker_argv(entrypoint: Entrypoint, args: Sequence[str]) -> list[str]:
    if entrypoint.kind is EntrypointType.PROGRAM:
        return [entrypoint.target, *args]
    flag = {EntrypointType.MODULE: ["-m"], EntrypointType.FUNCTION: ["-f"]}.get(entrypoint.kind, [])
    return [entrypoint.python, "-u", BOOT_SCRIPT, *flag, entrypoint.target, *args]


def helper_argv(module: str) -> list[str]:
    """Returns the command that runs `main` of one of the agent's modules, in the same Python."""
    package_parent = __file__.rsplit("/", __name__.count(".") + 1)[0]
    return [sys.executable, "-c", _HELPER_BOOTSTRAP.format(module), package_parent]


def job_variables(spec: JobSpec) -> dict[str, str]:
    """Returns the variables that are the same for all ranks and generations."""
    defaults = nccl_defaults.job_defaults(spec.env)
    if spec.local_world_size > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    settings = spec.rendezvous.settings
    max_restarts = settings.max_restarts
    if max_restarts is None:
        max_restarts = MAX_FAILURES_WITHOUT_PROGRESS
    return {
        **defaults,
        **spec.env,
        **_profile_variables(spec.resume),
        "ELASTICD_NNODES": f"{settings.min_nodes}:{settings.max_nodes}",
        "LOCAL_WORLD_SIZE": str(spec.local_world_size),
        "ROLE_NAME": spec.role,
        "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
        "TORCHELASTIC_RUN_ID": spec.rendezvous.job_id,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(spec.stop_signals),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def _profile_variables(resume: ResumeSpec | None) -> dict[str, str]:
    if resume is None or resume.profile is None:
        return {}
    directories = str(resume.directory), str(resume.snapshot_dir)
    return ProfileSettings(resume.profile, *directories, resume.snapshot_every).to_environment()


def resume_variables(
    spec: JobSpec, checkpoint: ExternalCheckpoint | None, launch: TrainerLaunch
) -> dict[str, str]:
    """Returns the variables that tell a profile's callback what its generation resumes from."""
    if spec.resume is None or spec.resume.profile is None:
        return {}
    path = checkpoint.path if checkpoint else None
    is_elsewhere = path is not None and spec.resume.directory not in Path(path).parents
    return ResumePoint(path, is_elsewhere, launch.snapshot_series).to_environment()


def rank_variables(
    spec: JobSpec, info: RankInfo, store_address: tuple[str, int], error_file: Path | None
) -> dict[str, str]:
    """Returns the variables that depend on the worker's rank or generation."""
    variables = {
        "RANK": info.rank,
        "LOCAL_RANK": info.local_rank,
        "GROUP_RANK": info.node_rank,
        "ROLE_RANK": info.rank,
        "WORLD_SIZE": info.world_size,
        "GROUP_WORLD_SIZE": info.node_count,
        "ROLE_WORLD_SIZE": info.world_size,
        "MASTER_ADDR": store_address[0],
        "MASTER_PORT": store_address[1],
        "TORCHELASTIC_RESTART_COUNT": info.restarts,
        "TORCHELASTIC_ERROR_FILE": error_file or "",
        "ELASTICD_GENERATION": info.generation,
    }
    if spec.virtual_local_rank:
        visible = spec.env.get("CUDA_VISIBLE_DEVICES")
        gpu = visible.split(",")[info.local_rank].strip() if visible else info.local_rank
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": gpu}
    texts = {name: str(value) for name, value in variables.items()}
    first_rank = info.rank - info.local_rank
    placeholders = texts | {
        "LOCAL_WORLD_SIZE": str(spec.local_world_size),
        "RANKS_ON_NODE": ",".join(str(first_rank + n) for n in range(spec.local_world_size)),
    }
    return texts | {
        name: expand_placeholders(value, placeholders)
        for name, value in spec.launcher_variables.items()
    }


def rank_variable_names(spec: JobSpec) -> tuple[str, ...]:
    """Returns the variables that a preloaded import may not read, since they differ by worker."""
    return (*_RANK_VARIABLES, *spec.launcher_variables)


def rank_aliases(spec: JobSpec) -> tuple[str, ...]:
    """Returns the launcher's own names for RANK and LOCAL_RANK."""
    ranks = ("${RANK}", "${LOCAL_RANK}")
    return tuple(name for name, value in spec.launcher_variables.items() if value in ranks)
