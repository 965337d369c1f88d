"""The parent of one process that the agent started, and the heir of all its orphans.

A keeper is a subreaper, so nothing below it gets away by `setsid` or a double fork. It exits
when it has no descendant left, and kills them all when its connection to the agent closes, as
that does even if the agent gets SIGKILL.

It signals only its own unreaped children and their process groups, whose ids cannot have been
reused. Deeper descendants become its children as their parents die.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import time
from typing import NoReturn

from .ipc import framing, helper_messages
from .ipc.connection import IpcConnection

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36

# Adopting an orphan raises no signal, so a keeper that is stopping its tree has to look.
_POLL_INTERVAL_MS = 20
_KILL_TIMEOUT_S = 600.0
# A scheduler sends these to every process of a job. The agent decides what they mean.
_IGNORED_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")

_libc = ctypes.CDLL(None, use_errno=True)


def main() -> NoReturn:
    """Keeps a process that starts by exec."""
    spawn = fork_under_reaper(int(sys.argv[2]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec inherits that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(spawn.argv[0], spawn.argv, spawn.env)
    except OSError as error:
        print(f"cannot run {spawn.argv[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


def fork_under_reaper(agent_fd: int) -> helper_messages.SpawnProcess:
    """Turns this process into a keeper. Returns only in its new child."""
    agent = IpcConnection(socket.socket(fileno=agent_fd))
    try:
        spawn, outputs = agent.receive()
    except OSError:
        os._exit(0)
    assert isinstance(spawn, helper_messages.SpawnProcess)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    pid = os.fork()
    if pid == 0:
        agent.close()
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(outputs[0], 1)
        os.dup2(outputs[1], 2)
        framing.close_fds(outputs)
        return spawn
    try:
        framing.close_fds(outputs)
        _Reaper(agent, pid).run()
        agent.close()  # ahead of the exit, which takes milliseconds in a fork of the template
    finally:
        os._exit(0)


def _prctl(option: int, value: int | bytes) -> None:
    argument = ctypes.c_char_p(value) if isinstance(value, bytes) else ctypes.c_ulong(value)
    if _libc.prctl(option, argument, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


class _Reaper:
    def __init__(self, agent: IpcConnection, pid: int) -> None:
        self._agent = agent
        self._root_pid = pid
        self._pending_signal = 0
        self._signalled: set[int] = set()
        self._agent_lost_at: float | None = None
        self._poller = select.poll()

    def run(self) -> None:
        _prctl(_PR_SET_NAME, b"elasticd-keeper")
        for name in _IGNORED_SIGNALS:
            signal.signal(getattr(signal, name), signal.SIG_IGN)
        woken, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poller.register(woken, select.POLLIN)
        self._poller.register(self._agent.socket, select.POLLIN)
        self._send(helper_messages.ProcessSpawned(self._root_pid))
        while self._reap():
            if self._agent_lost_at is None:
                self._handle_messages()
            elif time.monotonic() > self._agent_lost_at + _KILL_TIMEOUT_S:
                return
            if self._pending_signal:
                self._signal_children()
            self._poller.poll(_POLL_INTERVAL_MS if self._pending_signal else None)
            with contextlib.suppress(BlockingIOError):
                os.read(woken, 4096)

    def _reap(self) -> bool:
        """Returns whether any descendant is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._root_pid:
                self._root_pid = 0
                self._send(
                    helper_messages.ProcessExited(
                        os.waitstatus_to_exitcode(status), time.monotonic()
                    )
                )

    def _handle_messages(self) -> None:
        try:
            while packet := self._agent.poll():
                if isinstance(packet[0], helper_messages.SignalTree):
                    self._pending_signal = packet[0].number
                    self._signalled.clear()
                elif isinstance(packet[0], helper_messages.KillRoot) and self._root_pid:
                    os.kill(self._root_pid, signal.SIGKILL)
        except OSError:
            self._poller.unregister(self._agent.socket)
            self._agent_lost_at = time.monotonic()
            self._pending_signal = signal.SIGKILL

    def _signal_children(self) -> None:
        for child in _child_pids():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                group = os.getpgid(child)
                # Until it has called setsid, the first child is still in our own group.
                target = child if group == os.getpgrp() else -group
                if self._pending_signal == signal.SIGKILL or target not in self._signalled:
                    self._signalled.add(target)
                    os.kill(target, self._pending_signal)
                    os.kill(target, signal.SIGCONT)  # or a stopped process would not see it

    def _send(self, message: framing.IpcMessage) -> None:
        with contextlib.suppress(OSError):  # `_listen` notices that the agent has gone
            self._agent.send(message)


def _child_pids() -> list[int]:
    me = os.getpid()
    try:
        with open(f"/proc/{me}/task/{me}/children") as listing:
            return [int(pid) for pid in listing.read().split()]
    except FileNotFoundError:  # a kernel without CONFIG_PROC_CHILDREN
        return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and _parent_pid(pid) == me]


def _parent_pid(pid: str) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return int(stat.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None
