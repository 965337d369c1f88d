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

from elasticd.agent.aio import run_in_thread, wait_for_event
from elasticd.agent.logs.pump import OutputPump, OutputRoute
from elasticd.agent.process.environment import BOOT_SCRIPT
from elasticd.agent.process.ipc_server import IpcChannel, IpcServer
from elasticd.agent.runtime.ipc import framing, helper_messages

# Given a keeper's end of its connection, brings that keeper to life.
ReaperLauncher = Callable[[int], Awaitable[None]]

_EXEC_TIMEOUT_S = 120.0
_KILL_TIMEOUT_S = 5.0
_MAX_CHANNELS = 64


async def _launch_by_exec(keeper_fd: int) -> None:
    argv = [sys.executable, "-I", "-S", BOOT_SCRIPT, "--keep", str(keeper_fd)]
    keeper = await run_in_thread(
        lambda: subprocess.Popen(
            argv, pass_fds=[keeper_fd], stdout=subprocess.DEVNULL, start_new_session=True
        ),
        _EXEC_TIMEOUT_S,
        "starting a process",
    )
    threading.Thread(target=keeper.wait, name="reaper", daemon=True).start()


class ManagedProcess:
    """Subclasses learn what happens through the `on_` methods. `on_gone` always comes, and last."""

    def __init__(self, switchboard: IpcServer) -> None:
        self.pid: int | None = None
        self.exit_info: helper_messages.ProcessExited | None = None
        self.gone = asyncio.Event()
        self.outputs: list[OutputPump] = []
        self.primary_channel: IpcChannel | None = (
            None  # its first connection, even once that has closed
        )
        self.channels: list[IpcChannel] = []
        self._ipc_server = switchboard
        self._ipc_variables = switchboard.register(self._add_channel)
        ours, self._reaper_socket = socket.socketpair()
        self._reaper = IpcChannel(ours, self._handle_reaper_message)
        self._reaper.on_close = self._handle_reaper_closed

    async def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        routes: Sequence[OutputRoute],
        fork: ReaperLauncher | None = None,
    ) -> None:
        with self._reaper_socket:
            try:
                for route in routes:
                    self.outputs.append(OutputPump(route))
                spawn = helper_messages.SpawnProcess(list(argv), {**env, **self._ipc_variables})
                self._reaper.send(spawn, [output.write_fd for output in self.outputs])
            finally:
                framing.close_fds([output.write_fd for output in self.outputs])
            await (fork or _launch_by_exec)(self._reaper_socket.fileno())

    def signal_tree(self, number: int) -> None:
        """Reaches the whole tree."""
        self._reaper.send(helper_messages.SignalTree(number))

    def kill_root(self) -> None:
        self._reaper.send(helper_messages.KillRoot())

    def send(self, message: framing.IpcMessage, fds: Sequence[int] = ()) -> None:
        assert self.primary_channel is not None
        self.primary_channel.send(message, fds)

    async def kill(self) -> None:
        self.signal_tree(signal.SIGKILL)
        await wait_for_event(self.gone, _KILL_TIMEOUT_S)

    def last_stderr_line(self) -> str:
        lines = self.outputs[1].tail.strip().splitlines() if len(self.outputs) > 1 else []
        return lines[-1] if lines else "no output"

    def on_start(self, pid: int) -> None:
        pass

    def on_connect(self, channel: IpcChannel) -> None:
        pass

    def on_message(self, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]) -> None:
        framing.close_fds(fds)

    def on_exit(self, exit: helper_messages.ProcessExited) -> None:
        self.signal_tree(signal.SIGKILL)  # whatever it left behind

    def on_gone(self) -> None:
        pass

    def _add_channel(self, channel: IpcChannel) -> None:
        self.channels = [other for other in self.channels if not other.is_closed]
        if len(self.channels) >= _MAX_CHANNELS:
            channel.close()
            return
        self.channels.append(channel)
        self.primary_channel = self.primary_channel or channel
        channel.on_message = lambda message, fds: self.on_message(channel, message, fds)
        self.on_connect(channel)

    def _handle_reaper_message(self, message: framing.IpcMessage, fds: list[int]) -> None:
        if isinstance(message, helper_messages.ProcessSpawned):
            self.pid = message.pid
            self.on_start(message.pid)
        elif isinstance(message, helper_messages.ProcessExited):
            self._handle_exit(message)

    def _handle_exit(self, exit: helper_messages.ProcessExited) -> None:
        for channel in self.channels:  # what it said before it died comes first
            channel.read_messages()
        self.exit_info = exit
        self.on_exit(exit)

    def _handle_reaper_closed(self) -> None:
        if self.exit_info is None:
            # The keeper itself was killed. The kernel then kills its child, and that child's
            # process group is all that can still be reached.
            if self.pid is not None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
            self._handle_exit(helper_messages.ProcessExited(-signal.SIGKILL, time.monotonic()))
        self._ipc_server.unregister(self._ipc_variables)
        for channel in self.channels:
            channel.close()
        self.gone.set()
        self.on_gone()


async def run_command(
    switchboard: IpcServer,
    command: str,
    env: Mapping[str, str],
    routes: Sequence[OutputRoute],
    timeout_s: float,
) -> str | None:
    """Runs an operator's command through the shell, and returns what went wrong."""
    process = ManagedProcess(switchboard)
    try:
        await process.start(["/bin/sh", "-c", command], env, routes)
        if not await wait_for_event(process.gone, timeout_s):
            return f"took more than {timeout_s:.0f} s"
    except OSError as error:
        return f"cannot start: {error}"
    finally:
        process.signal_tree(signal.SIGKILL)
    if process.exit_info is None or process.exit_info.code == 0:
        return None
    await run_in_thread(
        lambda: process.outputs[1].eof.wait(1), _KILL_TIMEOUT_S, "reading its output"
    )
    return f"failed with status {process.exit_info.code} ({process.last_stderr_line()[:300]})"
