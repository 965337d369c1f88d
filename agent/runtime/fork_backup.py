"""A waiting copy of the fork server, which takes its place if an import is rejected.

An import cannot be undone. Without the copy, each rejection would repeat all earlier imports.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from typing import NoReturn

from . import fork_safety, reaper

# A copy costs tens of milliseconds, so one serves for all imports in this much CPU time.
_INTERVAL_S = 0.5
_WAIT_FOR_CHILD = "import os, sys; os.waitpid(int(sys.argv[1]), 0)"


class ProcessBackup:
    def __init__(self) -> None:
        self._pid = 0
        self._pipe = -1  # a byte on it wakes the copy
        self._modules: frozenset[str] = frozenset()
        self._due_at = 0.0  # in this process's CPU time

    @property
    def is_due(self) -> bool:
        return not self._pid or time.process_time() > self._due_at

    def renew(self) -> bool:
        """Replaces the copy, and returns False. In the copy, returns True after `hand_over`."""
        self.discard()
        read_fd, write_fd = os.pipe()
        parent_pid = os.getpid()
        if (pid := fork_safety.fork()) == 0:
            os.close(write_fd)
            reaper.exit_with_parent()
            # The parent may have been killed before that call.
            if os.getppid() != parent_pid or not os.read(read_fd, 1):
                os._exit(0)
            os.close(read_fd)
            return True
        os.close(read_fd)
        self._pid, self._pipe = pid, write_fd
        self._modules = frozenset(sys.modules)
        self._due_at = time.process_time() + _INTERVAL_S
        return False

    def postpone(self, seconds: float) -> None:
        self._due_at += seconds

    def predates(self, module: str) -> bool:
        """Returns whether there is a copy that has not imported the module."""
        return bool(self._pid) and module not in self._modules

    def hand_over(self) -> NoReturn:
        """Wakes the copy, and becomes a small program that waits for it.

        The agent knows the fork server by this process, so the two have to end together. The exec
        frees what the rejected import holds: memory, threads, sockets and GPUs.
        """
        os.write(self._pipe, b"\0")
        argv = [sys.executable, "-I", "-S", "-c", _WAIT_FOR_CHILD, str(self._pid)]
        os.execv(sys.executable, argv)

    def discard(self) -> None:
        if self._pid:
            os.close(self._pipe)
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            self._pid = 0
