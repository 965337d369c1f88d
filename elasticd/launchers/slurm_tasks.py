"""With several tasks on a node, the first is the agent. The others lend it their CPUs, wait, and
exit as it does."""

import contextlib
import json
import os
import signal
import socket
import time
from collections.abc import Callable

from elasticd.agent.core.model.job import EXIT_FAILED, EXIT_USAGE
from elasticd.agent.process.ipc_server import is_same_user
from elasticd.errors import UsageError
from elasticd.launchers.slurm import SlurmStep

_CONNECT_TIMEOUT_S = 300.0
_MAX_MESSAGE_BYTES = 1 << 16


def run_in_first_task(step: SlurmStep, agent: Callable[[], int]) -> int:
    """Returns the exit status."""
    address = f"\0elasticd-{os.getuid()}-{step.name}-{step.node_id}"
    others = step.tasks_per_node[step.node_id] - 1
    if not others:
        return agent()
    return (
        _wait_for_agent_task(address) if step.local_id else _run_agent_task(address, others, agent)
    )


def _run_agent_task(address: str, others: int, agent: Callable[[], int]) -> int:
    status, cpus, waiting = EXIT_USAGE, os.sched_getaffinity(0), list[socket.socket]()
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
            f"{len(waiting) + 1} of this node's {others + 1} tasks have run elasticd ({error}): "
            "run it in every task, or give srun --ntasks-per-node=1"
        ) from None
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
    try:
        return (status := agent())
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
            raise UsageError("another user has taken the address at which this node's tasks meet")
        # The agent gets them too, and decides which of them stop the job.
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_IGN)
        with contextlib.suppress(OSError, IndexError):
            sock.send(json.dumps(sorted(os.sched_getaffinity(0))).encode())
            return sock.recv(1)[0]  # it ends with the agent, however that does
    return EXIT_FAILED
