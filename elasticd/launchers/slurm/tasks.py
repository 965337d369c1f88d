"""Runs one agent on a node where srun has started several tasks.

The first task becomes the agent. Each other task sends it its CPU affinity, waits, and exits with
the agent's exit status.
"""

import contextlib
import json
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Mapping

from elasticd.agent.core.model.job import EXIT_FAILED, EXIT_USAGE
from elasticd.agent.process.ipc_server import is_same_user
from elasticd.config.settings import UserSettings
from elasticd.errors import UsageError
from elasticd.launchers.slurm.step import SlurmStep

_CONNECT_TIMEOUT_S = 300.0
_MAX_MESSAGE_BYTES = 1 << 16


def check_task_layout(step: SlurmStep, settings: UserSettings) -> None:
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


def check_gpu_binding(step: SlurmStep, env: Mapping[str, str]) -> None:
    """Raises UsageError if srun has hidden the other tasks' GPUs from this task."""
    # slurmstepd sets this for all options that bind GPUs, as in gres/gpu:verbose,per_task:1.
    found = re.search(r"\bgpu:(?:verbose,)?(\w+)", env.get("SLURMD_TRES_BIND", "").lower())
    if step.local_tasks == 1 or not found or found[1] == "none":
        return
    visible = env.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if found[1] == "closest" and len(visible) >= step.local_tasks:
        return  # enough GPUs are equally close
    raise UsageError(
        f"srun has bound each task to its own GPUs ({env['SLURMD_TRES_BIND']}), but one agent "
        "starts all of a node's workers: use --gpus-per-node, or give srun --gpu-bind=none"
    )


def run_in_first_task(step: SlurmStep, run_agent: Callable[[], int]) -> int:
    """Calls `run_agent` in the node's first task. Returns its exit status in every task."""
    if step.local_tasks == 1:
        return run_agent()
    address = f"\0elasticd-{os.getuid()}-{step.name}-{step.node_id}"
    if step.local_id:
        return _wait_for_agent_task(address)
    return _run_agent_task(address, step.local_tasks - 1, run_agent)


def _run_agent_task(address: str, others: int, run_agent: Callable[[], int]) -> int:
    cpus = os.sched_getaffinity(0)
    waiting: list[socket.socket] = []
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen(others)
            listener.settimeout(_CONNECT_TIMEOUT_S)
            while len(waiting) < others:
                sock, _ = listener.accept()
                if is_same_user(sock):
                    sock.settimeout(_CONNECT_TIMEOUT_S)
                    waiting.append(sock)
                    cpus |= set(json.loads(sock.recv(_MAX_MESSAGE_BYTES)))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"only {len(waiting) + 1} of this node's {others + 1} tasks have run elasticd "
            f"({error}): run it in every task, or give srun --ntasks-per-node=1"
        ) from None
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
    status = EXIT_USAGE  # for the other tasks, if `run_agent` raises
    try:
        status = run_agent()
        return status
    finally:
        for sock in waiting:
            with sock, contextlib.suppress(OSError):
                sock.send(bytes([status]))


def _wait_for_agent_task(address: str) -> int:
    deadline = time.monotonic() + _CONNECT_TIMEOUT_S
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        while sock.connect_ex(address):
            if time.monotonic() > deadline:
                raise UsageError("this node's first task has not run elasticd: see its output")
            time.sleep(0.02)
        if not is_same_user(sock):
            raise UsageError(
                f"another user has taken the socket @{address[1:]}, through which the tasks "
                "find their agent: submit the job again"
            )
        # Slurm sends each signal to the agent too, which decides whether the job stops.
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_IGN)
        with contextlib.suppress(OSError, IndexError):
            sock.send(json.dumps(sorted(os.sched_getaffinity(0))).encode())
            return sock.recv(1)[0]  # empty if the agent was killed
    return EXIT_FAILED
