"""Derives the nodes, ranks and rendezvous endpoint from the srun step, and requeues a job."""

import logging
import re
import signal
import socket
import subprocess
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.job import JobState
from elasticd.agent.view import AgentView
from elasticd.config.model import DaemonConfig
from elasticd.config.settings import UserSettings
from elasticd.errors import UsageError
from elasticd.launchers.base import Launcher

log = logging.getLogger(__name__)

_SCONTROL_TIMEOUT_S = 60
_RDZV_PORTS = range(20_000, 29_000)  # below torchrun's ports and the kernel's ephemeral range
_FIRST_SPECIAL_STEP_ID = 0xFFFFFFF0  # ids from here up belong to the batch script and to salloc


@dataclass(frozen=True)
class SlurmStep:
    name: str  # unique to this step and this attempt of the job
    first_node: str
    node_id: int
    tasks_per_node: tuple[int, ...]  # indexed by node id
    local_id: int

    @property
    def local_tasks(self) -> int:
        return self.tasks_per_node[self.node_id]


class SlurmLauncher(Launcher):
    def with_defaults(self, settings: UserSettings) -> UserSettings:
        step = None if settings.standalone else detect_step(self._env)
        return with_step_defaults(settings, step) if step else settings

    def run_agent(self, settings: UserSettings, run: Callable[[], int]) -> int:
        from elasticd.launchers import slurm_tasks

        step = None if settings.standalone else detect_step(self._env)
        if step is None:
            return run()
        check_task_layout(step, settings, self._env)
        return slurm_tasks.run_in_first_task(step, run)

    async def on_exit(self, config: DaemonConfig, view: AgentView) -> None:
        """On the job's last leader, lists the quarantined nodes, and requeues if asked to."""
        cluster = view.cluster_state
        if not (cluster and cluster.job.result and cluster.leader == view.me):
            return
        if names := [member.peer.name for member in cluster.members if member.quarantine]:
            log.warning("keep the quarantined nodes out with: --exclude=%s", ",".join(names))
        is_stopped = cluster.job.result.state is JobState.STOPPED
        # SIGTERM never requeues, because scancel sends it.
        if config.requeue and is_stopped and view.leave_signal == signal.SIGUSR1:
            requeue(self._env)


def detect_step(env: Mapping[str, str]) -> SlurmStep | None:
    """Returns None outside srun, and in an interactive shell, which runs on one node only."""
    if "SLURM_STEP_NODELIST" not in env or "SLURM_PTY_PORT" in env:
        return None
    try:
        step_id = int(env["SLURM_STEP_ID"])
        # The variable looks like 4(x2),3.
        groups = re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        tasks = tuple(int(count) for count, nodes in groups for _ in range(int(nodes or 1)))
        step = SlurmStep(
            name=f"slurm-{env['SLURM_JOB_ID']}.{step_id}-{env.get('SLURM_RESTART_COUNT', 0)}",
            first_node=first_host(env["SLURM_STEP_NODELIST"]),
            node_id=range(len(tasks)).index(int(env["SLURM_NODEID"])),
            tasks_per_node=tasks,
            local_id=int(env["SLURM_LOCALID"]),
        )
    except (KeyError, ValueError) as error:
        raise UsageError(
            f"srun's SLURM_* variables are incomplete ({error}): pass all of them on, or unset "
            "SLURM_STEP_NODELIST"
        ) from None
    return step if 0 <= step_id < _FIRST_SPECIAL_STEP_ID else None


def first_host(nodes: str) -> str:
    """Returns the first name in a Slurm host list such as rack[01-02]n[3,7],login."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def check_task_layout(step: SlurmStep, settings: UserSettings, env: Mapping[str, str]) -> None:
    """Raises UsageError if one agent per node cannot replace the step's tasks."""
    if len(set(step.tasks_per_node)) > 1:
        raise UsageError("srun has put more tasks on some nodes: give it --ntasks-per-node")
    tasks = step.local_tasks
    if tasks == 1:
        return
    if "nproc_per_node" in settings.given and settings.nproc_per_node != str(tasks):
        raise UsageError(
            f"srun has started {tasks} tasks on this node, but {settings.names['nproc_per_node']} "
            f"is {settings.nproc_per_node}: remove it, or give srun --ntasks-per-node=1"
        )
    binding = env.get("SLURM_GPU_BIND", env.get("SLURM_TRES_BIND", ""))
    if "none" not in binding and ("gpu" in binding or "SLURM_GPUS_PER_TASK" in env):
        raise UsageError(
            "srun has bound each task to its own GPUs, but one agent starts all of a node's "
            "workers: use --gpus-per-node, or give srun --gpu-bind=none"
        )


def with_step_defaults(settings: UserSettings, step: SlurmStep) -> UserSettings:
    """Fills in, from the step, the settings that the user did not give."""
    given, nodes = settings.given, len(step.tasks_per_node)
    if "nproc_per_node" not in given:
        settings = replace(settings, nproc_per_node=step.local_tasks)
    if "nnodes" not in given:
        settings = replace(settings, nnodes=str(nodes))
    has_spares = nodes > 1 and given & {"rdzv_endpoint", "rdzv_backend"}
    if settings.nnodes in ("1", "1:1") and not has_spares:
        return settings  # as under torchrun, each node runs a job of its own
    has_address = bool(given & {"rdzv_endpoint", "master_addr"})
    if "node_rank" not in given:
        settings = replace(settings, node_rank=step.node_id)
    if "rdzv_id" not in given:
        # With an explicit address, each node may be in a step of its own. Leave out the step id.
        job_id = re.sub(r"\.\d+", "", step.name) if has_address else step.name
        settings = replace(settings, job_id=job_id)
    if has_address or settings.rdzv_backend not in ("static", "c10d"):
        return settings
    port = settings.master_port or _RDZV_PORTS[zlib.crc32(step.name.encode()) % len(_RDZV_PORTS)]
    return replace(
        settings,
        rdzv_backend="c10d",
        rdzv_endpoint=(f"{_node_address(step.first_node)}:{port}",),
        is_host=step.node_id == 0 if settings.is_host is None else settings.is_host,
    )


def requeue(env: Mapping[str, str]) -> None:
    """Requeues the Slurm job if it is still running. A failure is only logged."""
    job_id = env["SLURM_JOB_ID"]
    try:
        if "JobState=RUNNING" not in _scontrol("show", "job", job_id):
            raise UsageError("it has been cancelled, or has ended")
        _scontrol("requeue", job_id)
        log.info("requeued job %s", job_id)
    except UsageError as error:
        log.warning("job %s is not requeued: %s", job_id, error)


def _node_address(node: str) -> str:
    """Returns the node's name if it resolves, and otherwise its NodeAddr.

    The name is tried first, because a query from every node would burden the Slurm controller.
    """
    try:
        socket.getaddrinfo(node, None)
    except (OSError, UnicodeError):
        found = re.search(r"\bNodeAddr=(\S+)", _scontrol("show", "node", node))
        return found[1] if found else node
    return node


def _scontrol(*args: str) -> str:
    argv = ["scontrol", *args]
    try:
        result = subprocess.run(
            argv, capture_output=True, errors="replace", timeout=_SCONTROL_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"cannot run {' '.join(argv)} ({error})") from None
    if result.returncode:
        raise UsageError(f"{' '.join(argv)} failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout
