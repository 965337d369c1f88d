"""Passes snapshots on to the helper that writes them to disk.

The helper runs in the job's interpreter but is the agent's child, so a save goes on when the
worker that asked for it has died.
"""

import asyncio
import itertools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from elasticd.agent.channel import Channel, Switchboard
from elasticd.agent.guest import wire
from elasticd.agent.offload import happens
from elasticd.agent.workers.logs import Logs
from elasticd.agent.workers.process import Process

DRAIN_S = 540.0  # less than a worker waits for our answer
_MAX_SAVES = 256


@dataclass
class _Save:
    request: wire.Save
    asker: Channel
    fd: int | None  # until the helper has it


class _Helper(Process):
    def __init__(self, switchboard: Switchboard, writer: "Writer") -> None:
        super().__init__(switchboard)
        self._writer = writer

    def on_connect(self, channel: Channel) -> None:
        self._writer.hand_over()

    def on_message(self, channel: Channel, message: wire.Message, fds: list[int]) -> None:
        if isinstance(message, wire.Saved):
            self._writer.finish(message)

    def on_gone(self) -> None:
        self._writer.fail_all(f"the checkpoint writer died ({self.last_line()})")


class Writer:
    def __init__(
        self,
        env: Mapping[str, str],
        switchboard: Switchboard,
        logs: Logs,
        on_saved: Callable[[wire.Saved], None],
    ) -> None:
        self._env = {**env, "CUDA_VISIBLE_DEVICES": ""}
        self._switchboard = switchboard
        self._logs = logs
        self._on_saved = on_saved
        self._argv: list[str] = []
        self._helper: _Helper | None = None
        self._saves: dict[int, _Save] = {}
        self._tickets = itertools.count()
        self._idle = asyncio.Event()
        self._idle.set()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def busy(self) -> bool:
        return bool(self._saves)

    def prepare(self, argv: list[str], asker: Channel) -> None:
        """Starts the helper, and tells the asker when no save is left that it could restore."""
        self._argv = argv
        self._ensure_helper()
        self._keep(asyncio.create_task(self._tell_when_idle(asker)))

    def save(self, request: wire.Save, fd: int, asker: Channel) -> None:
        """Takes the descriptor over."""
        if len(self._saves) >= _MAX_SAVES or not self._argv:
            os.close(fd)
            asker.send(wire.Saved(request.ticket, request.step, False, "the writer is not ready"))
            return
        self._saves[next(self._tickets)] = _Save(request, asker, fd)
        self._idle.clear()
        self._ensure_helper()
        self.hand_over()

    def hand_over(self) -> None:
        if self._helper and self._helper.channels:
            for ticket, save in self._saves.items():
                if save.fd is not None:
                    self._helper.send(replace(save.request, ticket=ticket), [save.fd])
                    os.close(save.fd)
                    save.fd = None

    def finish(self, result: wire.Saved) -> None:
        save = self._saves.pop(result.ticket, None)
        if save is None:
            return
        if save.fd is not None:
            os.close(save.fd)
        self._on_saved(result)
        save.asker.send(replace(result, ticket=save.request.ticket))
        if not self._saves:
            self._idle.set()

    def fail_all(self, error: str) -> None:
        for ticket, save in list(self._saves.items()):
            self.finish(wire.Saved(ticket, save.request.step, False, error))

    async def drain(self) -> None:
        await happens(self._idle, DRAIN_S)

    async def close(self) -> None:
        if self._helper:
            await self._helper.kill()

    async def _tell_when_idle(self, asker: Channel) -> None:
        await self.drain()
        asker.send(wire.WriterIdle())

    def _ensure_helper(self) -> None:
        if self._helper is None or self._helper.gone.is_set():
            self._helper = _Helper(self._switchboard, self)
            self._keep(asyncio.create_task(self._start(self._helper)))

    async def _start(self, helper: _Helper) -> None:
        try:
            await helper.start(self._argv, self._env, self._logs.helper_routes("writer"))
        except OSError as error:
            self.fail_all(f"the checkpoint writer cannot start: {error}")

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
