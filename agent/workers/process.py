"""A process tree that the agent started, seen through its keeper (`guest/keeper.py`)."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from elasticd.agent.channel import Channel, Switchboard
from elasticd.agent.guest import wire
from elasticd.agent.offload import happens, in_thread
from elasticd.agent.workers.environment import BOOT
from elasticd.agent.workers.output import Output, Route

# Given a keeper's end of its connection, brings that keeper to life.
Launcher = Callable[[int], Awaitable[None]]

_EXEC_S = 120.0
_KILL_S = 5.0
_MAX_CHANNELS = 64


async def _launch_by_exec(keeper_fd: int) -> None:
    argv = [sys.executable, "-I", "-S", BOOT, "--keep", str(keeper_fd)]
    keeper = await in_thread(
        lambda: subprocess.Popen(
            argv, pass_fds=[keeper_fd], stdout=subprocess.DEVNULL, start_new_session=True
        ),
        _EXEC_S,
        "starting a process",
    )
    threading.Thread(target=keeper.wait, name="reaper", daemon=True).start()


class Process:
    """Subclasses learn what happens through the `on_` methods. `on_gone` always comes, and last."""

    def __init__(self, switchboard: Switchboard) -> None:
        self.pid: int | None = None
        self.exit: wire.Exited | None = None
        self.gone = asyncio.Event()
        self.outputs: list[Output] = []
        self.line: Channel | None = None  # its first connection, even once that has closed
        self.channels: list[Channel] = []
        self._switchboard = switchboard
        self._identity = switchboard.expect(self._connect)
        ours, self._keeper_socket = socket.socketpair()
        self._keeper = Channel(ours, self._hear_keeper)
        self._keeper.on_close = self._end

    async def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        routes: Sequence[Route],
        fork: Launcher | None = None,
    ) -> None:
        with self._keeper_socket:
            try:
                for route in routes:
                    self.outputs.append(Output(route))
                spawn = wire.Spawn(list(argv), {**env, **self._identity})
                self._keeper.send(spawn, [output.write_fd for output in self.outputs])
            finally:
                wire.close_all([output.write_fd for output in self.outputs])
            await (fork or _launch_by_exec)(self._keeper_socket.fileno())

    def signal(self, number: int) -> None:
        """Reaches the whole tree."""
        self._keeper.send(wire.SignalTree(number))

    def kill_root(self) -> None:
        self._keeper.send(wire.KillRoot())

    def send(self, message: wire.Message, fds: Sequence[int] = ()) -> None:
        assert self.line is not None
        self.line.send(message, fds)

    async def kill(self) -> None:
        self.signal(signal.SIGKILL)
        await happens(self.gone, _KILL_S)

    def last_line(self) -> str:
        lines = self.outputs[1].tail.strip().splitlines() if len(self.outputs) > 1 else []
        return lines[-1] if lines else "no output"

    def on_start(self, pid: int) -> None:
        pass

    def on_connect(self, channel: Channel) -> None:
        pass

    def on_message(self, channel: Channel, message: wire.Message, fds: list[int]) -> None:
        wire.close_all(fds)

    def on_exit(self, exit: wire.Exited) -> None:
        self.signal(signal.SIGKILL)  # whatever it left behind

    def on_gone(self) -> None:
        pass

    def _connect(self, channel: Channel) -> None:
        self.channels = [other for other in self.channels if not other.closed]
        if len(self.channels) >= _MAX_CHANNELS:
            channel.close()
            return
        self.channels.append(channel)
        self.line = self.line or channel
        channel.receiver = lambda message, fds: self.on_message(channel, message, fds)
        self.on_connect(channel)

    def _hear_keeper(self, message: wire.Message, fds: list[int]) -> None:
        if isinstance(message, wire.Spawned):
            self.pid = message.pid
            self.on_start(message.pid)
        elif isinstance(message, wire.Exited):
            self._exited(message)

    def _exited(self, exit: wire.Exited) -> None:
        for channel in self.channels:  # what it said before it died comes first
            channel.read()
        self.exit = exit
        self.on_exit(exit)

    def _end(self) -> None:
        if self.exit is None:
            # The keeper itself was killed. The kernel then kills its child, and that child's
            # process group is all that can still be reached.
            if self.pid is not None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
            self._exited(wire.Exited(-signal.SIGKILL, time.monotonic()))
        self._switchboard.forget(self._identity)
        for channel in self.channels:
            channel.close()
        self.gone.set()
        self.on_gone()


async def run_command(
    switchboard: Switchboard,
    command: str,
    env: Mapping[str, str],
    routes: Sequence[Route],
    timeout_s: float,
) -> str | None:
    """Runs an operator's command through the shell, and returns what went wrong."""
    process = Process(switchboard)
    try:
        await process.start(["/bin/sh", "-c", command], env, routes)
        if not await happens(process.gone, timeout_s):
            return f"took more than {timeout_s:.0f} s"
    except OSError as error:
        return f"cannot start: {error}"
    finally:
        process.signal(signal.SIGKILL)
    if process.exit is None or process.exit.code == 0:
        return None
    await in_thread(lambda: process.outputs[1].ended.wait(1), _KILL_S, "reading its output")
    return f"failed with status {process.exit.code} ({process.last_line()[:300]})"
