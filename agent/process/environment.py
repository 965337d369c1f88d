"""The command line and the variables that a worker gets: torchrun's contract."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from elasticd.agent.core.model.restart_budget import MAX_FAILURES_WITHOUT_PROGRESS
from elasticd.agent.spec import Entrypoint, EntrypointType, JobSpec, RankInfo

BOOT_SCRIPT = str(Path(__file__).parent.parent / "runtime" / "boot.py")

# Under Slurm, these say of a worker what they would if srun had started it.
_SLURM_EQUIVALENTS = {
    "RANK": ("SLURM_PROCID",),
    "LOCAL_RANK": ("SLURM_LOCALID",),
    "GROUP_RANK": ("SLURM_NODEID",),
    "WORLD_SIZE": ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"),
    "GROUP_WORLD_SIZE": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"),
}
_SLURM_LAYOUT_VARIABLES = ("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE")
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
    *(name for names in _SLURM_EQUIVALENTS.values() for name in names),
    *_SLURM_LAYOUT_VARIABLES,
    "SLURM_GTIDS",
)
# `-m` would put the job's folder first on the path, where a torch.py or a random.py may lie.
# Slurm sends its signals to every process of a job, and the agent needs its helpers to save.
_HELPER_BOOTSTRAP = (
    "import sys, signal as s; s.pthread_sigmask(s.SIG_BLOCK, [s.SIGTERM, s.SIGUSR1]); "
    "sys.path[0] = sys.argv[1]; from {} import main; main()"
)


def worker_argv(command: Entrypoint, args: Sequence[str]) -> list[str]:
    if command.kind is EntrypointType.PROGRAM:
        return [command.target, *args]
    flag = {EntrypointType.MODULE: ["-m"], EntrypointType.FUNCTION: ["-f"]}.get(command.kind, [])
    return [command.python, "-u", BOOT_SCRIPT, *flag, command.target, *args]


def helper_argv(module: str) -> list[str]:
    """Runs the `main` of one of the agent's own modules."""
    package_parent = __file__.rsplit("/", __name__.count(".") + 1)[0]
    return [sys.executable, "-c", _HELPER_BOOTSTRAP.format(module), package_parent]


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
    if spec.local_world_size > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    settings = spec.rendezvous.settings
    limit = settings.max_restarts
    return {
        **defaults,
        **spec.env,
        "ELASTICD_NNODES": f"{settings.min_nodes}:{settings.max_nodes}",
        "LOCAL_WORLD_SIZE": str(spec.local_world_size),
        **({"SLURM_NTASKS_PER_NODE": str(spec.local_world_size)} if spec.is_under_slurm else {}),
        "ROLE_NAME": spec.role,
        "TORCHELASTIC_MAX_RESTARTS": str(MAX_FAILURES_WITHOUT_PROGRESS if limit is None else limit),
        "TORCHELASTIC_RUN_ID": spec.rendezvous.job_id,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(spec.stop_signals),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def rank_variables(
    spec: JobSpec, place: RankInfo, store: tuple[str, int], error_file: Path | None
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
        variables |= {
            name: variables[ours]
            for ours in _SLURM_EQUIVALENTS
            for name in _SLURM_EQUIVALENTS[ours]
        }
        variables |= dict.fromkeys(
            _SLURM_LAYOUT_VARIABLES, f"{spec.local_world_size}(x{place.node_count})"
        )
        first = place.rank - place.local_rank
        variables["SLURM_GTIDS"] = ",".join(map(str, range(first, first + spec.local_world_size)))
    return {name: str(value) for name, value in variables.items()}
