"""Ends a worker that delays the agent's stop signal, and cannot run Python to act on it.

The worker's side is `trainer/client/signal_guard.py`. It needs the GIL, which native code may hold
for ever.
"""

import asyncio
import contextlib
import os
import signal

from elasticd.agent.process.ipc_server import IpcChannel

# A worker that can run Python uses this time to exit, or to report a handler that the script has
# installed since its last step.
_REPLY_WAIT_S = 0.05


class DelayedSignalKiller:
    """Sends SIGKILL in place of a signal that would have ended the process without its guard."""

    def __init__(self) -> None:
        self._channel: IpcChannel | None = None
        self._numbers: list[int] = []

    def record(self, channel: IpcChannel, numbers: list[int]) -> None:
        self._channel, self._numbers = channel, numbers

    def on_signal_sent(self, number: int, process_group: int | None) -> None:
        if number in self._numbers:
            asyncio.get_running_loop().call_later(_REPLY_WAIT_S, self._kill, number, process_group)

    def _kill(self, number: int, process_group: int | None) -> None:
        if self._channel and not self._channel.is_closed and number in self._numbers:
            pid = self._channel.peer_pid  # the worker itself, or the child of a wrapper script
            with contextlib.suppress(OSError):
                if os.getpgid(pid) == process_group:  # the signal has reached this process
                    os.kill(pid, signal.SIGKILL)
