"""The command line and the variables that a worker gets: torchrun's contract."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent.core.budget import STRIKES
from elasticd.agent.spec import Command, Entry, JobSpec

BOOT = str(Path(__file__).parent.parent / "guest" / "boot.py")

# Under Slurm, these say of a worker what they would if srun had started it.
_LIKE_SLURM = {
    "RANK": ("SLURM_PROCID",),
    "LOCAL_RANK": ("SLURM_LOCALID",),
    "GROUP_RANK": ("SLURM_NODEID",),
    "WORLD_SIZE": ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"),
    "GROUP_WORLD_SIZE": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"),
}
_SLURM_LAYOUT = ("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE")
# What differs between ranks or generations, so that no import in the template may read it.
RANK_VARIABLES = (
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
    *(name for names in _LIKE_SLURM.values() for name in names),
    *_SLURM_LAYOUT,
    "SLURM_GTIDS",
)
# `-m` would put the job's folder first on the path, where a torch.py or a random.py may lie.
# Slurm sends its signals to every process of a job, and the agent needs its helpers to save.
_HELPER = (
    "import sys, signal as s; s.pthread_sigmask(s.SIG_BLOCK, [s.SIGTERM, s.SIGUSR1]); "
    "sys.path[0] = sys.argv[1]; from {} import main; main()"
)


@dataclass(frozen=True)
class Place:
    """One worker's part in one generation."""

    generation: int
    restarts: int
    rank: int
    local_rank: int
    world_size: int
    node_rank: int = 0
    node_count: int = 1


def argv(command: Command, args: Sequence[str]) -> list[str]:
    if command.entry is Entry.PROGRAM:
        return [command.target, *args]
    flag = {Entry.MODULE: ["-m"], Entry.FUNCTION: ["-f"]}.get(command.entry, [])
    return [command.python, "-u", BOOT, *flag, command.target, *args]


def helper_argv(module: str) -> list[str]:
    """Runs the `main` of one of the agent's own modules."""
    package_parent = __file__.rsplit("/", __name__.count(".") + 1)[0]
    return [sys.executable, "-c", _HELPER.format(module), package_parent]


def nccl_variables(env: Mapping[str, str], folder: Path | None) -> dict[str, str]:
    """For workers with GPUs. `folder` takes dumps and pipes. What the user has set stays."""
    size = env.get("TORCH_FR_BUFFER_SIZE", env.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"))
    defaults = {
        "TORCH_FR_BUFFER_SIZE": size,
        "TORCH_NCCL_TRACE_BUFFER_SIZE": size,  # the dump pipe knows only this older name
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "NCCL_DEBUG": "WARN",
    }
    if folder:
        defaults["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] = str(folder / "nccl-dump-")
        if "TORCH_NCCL_DEBUG_INFO_TEMP_FILE" not in env:
            defaults["TORCH_FR_DUMP_TEMP_FILE"] = str(folder / "nccl-trace-")
    return {name: env.get(name, value) for name, value in defaults.items()}


def job_variables(spec: JobSpec) -> dict[str, str]:
    """What is the same for all ranks in all generations."""
    older_name = spec.env.get("NCCL_ASYNC_ERROR_HANDLING", "1")
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": older_name}
    if spec.workers > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    settings = spec.cluster.settings
    limit = settings.max_restarts
    return {
        **defaults,
        **spec.env,
        "ELASTICD_NNODES": f"{settings.min_nodes}:{settings.max_nodes}",
        "LOCAL_WORLD_SIZE": str(spec.workers),
        **({"SLURM_NTASKS_PER_NODE": str(spec.workers)} if spec.is_under_slurm else {}),
        "ROLE_NAME": spec.role,
        "TORCHELASTIC_MAX_RESTARTS": str(STRIKES if limit is None else limit),
        "TORCHELASTIC_RUN_ID": spec.cluster.job_id,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(spec.stop_signals),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def rank_variables(
    spec: JobSpec, place: Place, store: tuple[str, int], error_file: Path | None
) -> dict[str, str]:
    variables = {
        "RANK": place.rank,
        "LOCAL_RANK": place.local_rank,
        "GROUP_RANK": place.node_rank,
        "ROLE_RANK": place.rank,
        "WORLD_SIZE": place.world_size,
        "GROUP_WORLD_SIZE": place.node_count,
        "ROLE_WORLD_SIZE": place.world_size,
        "MASTER_ADDR": store[0],
        "MASTER_PORT": store[1],
        "TORCHELASTIC_RESTART_COUNT": place.restarts,
        "TORCHELASTIC_ERROR_FILE": error_file or "",
        "ELASTICD_GENERATION": place.generation,
    }
    if spec.virtual_local_rank:
        visible = spec.env.get("CUDA_VISIBLE_DEVICES")
        gpu = visible.split(",")[place.local_rank].strip() if visible else place.local_rank
        variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": gpu}
    if spec.is_under_slurm:
        variables |= {name: variables[ours] for ours in _LIKE_SLURM for name in _LIKE_SLURM[ours]}
        variables |= dict.fromkeys(_SLURM_LAYOUT, f"{spec.workers}(x{place.node_count})")
        first = place.rank - place.local_rank
        variables["SLURM_GTIDS"] = ",".join(map(str, range(first, first + spec.workers)))
    return {name: str(value) for name, value in variables.items()}
