"""Under srun, the step says who the nodes are and where they meet. Flags still come first."""

import argparse
import logging
import re
import socket
import subprocess
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from elasticd.errors import UsageError

log = logging.getLogger(__name__)

_SCONTROL_TIMEOUT_S = 60
_RDZV_PORTS = range(20_000, 29_000)  # below the kernel's own, and torchrun's
_FIRST_SPECIAL_STEP_ID = 0xFFFFFFF0  # from here up: the batch script, and salloc's shell


@dataclass(frozen=True)
class SlurmStep:
    name: str  # new for each step of each try of a job
    first_node: str
    node_id: int
    tasks_per_node: tuple[int, ...]  # on each node
    local_id: int


def detect_step(env: Mapping[str, str]) -> SlurmStep | None:
    """None outside srun, and in an interactive shell, which runs on one node only."""
    if "SLURM_STEP_NODELIST" not in env or "SLURM_PTY_PORT" in env:
        return None
    try:
        number = int(env["SLURM_STEP_ID"])
        groups = re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        tasks = tuple(int(each) for each, times in groups for _ in range(int(times or 1)))
        step = SlurmStep(
            name=f"slurm-{env['SLURM_JOB_ID']}.{number}-{env.get('SLURM_RESTART_COUNT', 0)}",
            first_node=first_host(env["SLURM_STEP_NODELIST"]),
            node_id=range(len(tasks))[int(env["SLURM_NODEID"])],
            tasks_per_node=tasks,
            local_id=int(env["SLURM_LOCALID"]),
        )
    except (KeyError, ValueError, IndexError) as error:
        raise UsageError(
            f"srun's variables are incomplete ({error}): keep all, or unset SLURM_STEP_NODELIST"
        ) from None
    return step if 0 <= number < _FIRST_SPECIAL_STEP_ID else None


def first_host(nodes: str) -> str:
    """Of a list such as rack[01-02]n[3,7],login."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def check_task_layout(step: SlurmStep, args: argparse.Namespace, env: Mapping[str, str]) -> None:
    tasks = step.tasks_per_node[step.node_id]
    if len(set(step.tasks_per_node)) > 1:
        raise UsageError("srun has put more tasks on some nodes: give it --ntasks-per-node")
    if tasks > 1 and "nproc_per_node" in args.given and args.nproc_per_node != str(tasks):
        raise UsageError(
            f"srun has started {tasks} tasks on this node, and --nproc-per-node is "
            f"{args.nproc_per_node}: drop that, or give srun --ntasks-per-node=1"
        )
    binding = env.get("SLURM_GPU_BIND", env.get("SLURM_TRES_BIND", ""))
    if tasks > 1 and "none" not in binding and ("gpu" in binding or "SLURM_GPUS_PER_TASK" in env):
        raise UsageError(
            "each task has its own GPUs, but one agent starts all of a node's workers: use "
            "--gpus-per-node, or give srun --gpu-bind=none"
        )


def apply_step_defaults(step: SlurmStep, args: argparse.Namespace) -> None:
    given = args.given
    if "nproc_per_node" not in given:
        args.nproc_per_node = str(step.tasks_per_node[step.node_id])
    if "nnodes" not in given:
        args.nnodes = str(len(step.tasks_per_node))
    has_spares = len(step.tasks_per_node) > 1 and given & {"rdzv_endpoint", "rdzv_backend"}
    if args.nnodes in ("1", "1:1") and not has_spares:
        return  # as under torchrun, each node has a job of its own
    is_placed = bool(given & {"rdzv_endpoint", "master_addr"})  # perhaps with an srun a node
    if "node_rank" not in given:
        args.node_rank = step.node_id
    if "rdzv_id" not in given:
        args.job_id = re.sub(r"\.\d+", "", step.name) if is_placed else step.name
    if not is_placed and args.rdzv_backend in ("static", "c10d"):
        port = args.master_port or _RDZV_PORTS[zlib.crc32(step.name.encode()) % len(_RDZV_PORTS)]
        args.rdzv_backend, args.rdzv_endpoint = "c10d", f"{_node_address(step.first_node)}:{port}"
        args.rdzv_conf = ",".join(filter(None, [f"is_host={step.node_id == 0}", args.rdzv_conf]))


def requeue(env: Mapping[str, str]) -> None:
    job = env["SLURM_JOB_ID"]
    try:
        if "JobState=RUNNING" not in _scontrol("show", "job", job):
            raise UsageError("it has been cancelled, or has ended")
        _scontrol("requeue", job)
        log.info("requeued job %s", job)
    except UsageError as error:
        log.warning("job %s is not requeued: %s", job, error)


def _node_address(node: str) -> str:
    """A node's name is mostly a host name. Asking from each node would burden the controller."""
    try:
        socket.getaddrinfo(node, None)
    except (OSError, UnicodeError):
        found = re.search(r"\bNodeAddr=(\S+)", _scontrol("show", "node", node))
        return found[1] if found else node
    return node


def _scontrol(*words: str) -> str:
    try:
        done = subprocess.run(
            ["scontrol", *words], capture_output=True, errors="replace", timeout=_SCONTROL_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"cannot run scontrol {' '.join(words)} ({error})") from None
    if done.returncode:
        raise UsageError(f"scontrol {' '.join(words)}: {(done.stderr or done.stdout).strip()}")
    return done.stdout
