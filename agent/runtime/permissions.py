"""Sets which processes may trace a process of the job, and which capabilities it inherits."""

from __future__ import annotations

import ctypes
import os
import socket
import struct

_PR_SET_PTRACER = 0x59616D61
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_LOWER = 3
_CAP_SYSLOG = 34
_PEER_CREDENTIALS = struct.Struct("3i")  # the process, user and group ids

# Looked up here, because a fork of a process with threads must not call the dynamic linker.
_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def peer_pid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(
        socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size
    )
    return int(_PEER_CREDENTIALS.unpack(credentials)[0])


def allow_tracing_by(agent_pid: int) -> None:
    """Lets the agent's descendants, and so its py-spy, read this process.

    With `kernel.yama.ptrace_scope=1`, only a process's ancestors may do so otherwise. The
    permission lasts through an exec, and a fork does not inherit it. The call fails on a kernel
    without Yama, which needs no permission. Any other failure shows in py-spy's error.
    """
    _prctl(_PR_SET_PTRACER, agent_pid, 0, 0, 0)


def allow_tracing_of_forks_by(agent_pid: int) -> None:
    """Gives the same permission in each later fork, such as a data loader's process."""
    os.register_at_fork(after_in_child=lambda: allow_tracing_by(agent_pid))


def drop_syslog_capability() -> None:
    """Keeps the next program from inheriting CAP_SYSLOG, which the systemd units give the agent.

    The job has no use for it. A debugger without it could not attach to a worker that has it, and
    sandboxes such as bubblewrap refuse to run with it.
    """
    _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_LOWER, _CAP_SYSLOG, 0, 0)
