"""Passes snapshots on to the helper that writes them to disk.

The helper runs in the job's interpreter but is the agent's child, so a save needs no worker.
It is forked from the template where there is one, which saves it the imports and their memory.
"""

import asyncio
import itertools
import signal

from elasticd.agent.channel import Channel, Switchboard
from elasticd.agent.guest import wire
from elasticd.agent.offload import happens
from elasticd.agent.snapshots.messages import Write, WriterReady, Written
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers import environment
from elasticd.agent.workers.logs import Logs
from elasticd.agent.workers.process import Process
from elasticd.agent.workers.template import Template

_START_S = 600.0
_WRITE_S = 3600.0


class _Helper(Process):
    def __init__(self, switchboard: Switchboard) -> None:
        super().__init__(switchboard)
        self.settled = asyncio.Event()  # it is ready, or gone
        self.line: Channel | None = None
        self.answers: dict[int, asyncio.Future[Written]] = {}

    def on_connect(self, channel: Channel) -> None:
        channel.send(wire.Assign("", 0, {}))

    def on_message(self, channel: Channel, message: wire.Message, fds: list[int]) -> None:
        if isinstance(message, WriterReady):
            self.line = channel
            self.settled.set()
        elif isinstance(message, Written) and message.ticket in self.answers:
            self.answers.pop(message.ticket).set_result(message)

    def on_gone(self) -> None:
        self.settled.set()
        while self.answers:
            ticket, answer = self.answers.popitem()
            answer.set_result(self.death(ticket))

    def death(self, ticket: int) -> Written:
        return Written(ticket, error=f"the checkpoint writer died ({self.last_line()})")


class Writer:
    def __init__(
        self, spec: JobSpec, switchboard: Switchboard, logs: Logs, template: Template
    ) -> None:
        self._spec = spec
        self._switchboard = switchboard
        self._logs = logs
        self._template = template
        self.args = ["-m", "elasticd.trainer.checkpoint.helper"]  # a worker may know better
        self._helper: _Helper | None = None
        self._starting = asyncio.Lock()
        self._tickets = itertools.count()

    async def write(self, fd: int, size: int, folder: str, keep: int) -> Written:
        ticket = next(self._tickets)
        try:
            helper = await self._ready()
        except OSError as error:
            return Written(ticket, error=f"the checkpoint writer cannot start: {error}")
        if helper.line is None or helper.gone.is_set():
            helper.signal(signal.SIGKILL)
            return helper.death(ticket)
        answer = helper.answers[ticket] = asyncio.Future[Written]()
        helper.line.send(Write(ticket, size, folder, keep), [fd])
        await asyncio.wait([answer], timeout=_WRITE_S)
        if answer.done():
            return answer.result()
        self._helper = None
        await helper.kill()
        return Written(ticket, error=f"writing took more than {_WRITE_S / 60:.0f} minutes")

    async def close(self) -> None:
        if self._helper:
            await self._helper.kill()

    async def _ready(self) -> _Helper:
        async with self._starting:
            helper = self._helper
            if helper is None or helper.exit:
                fork = await self._template.launcher()
                self._helper = helper = _Helper(self._switchboard)
                argv = [self._spec.command.python, "-u", environment.BOOT, *self.args]
                env = environment.job_variables(self._spec) | {"CUDA_VISIBLE_DEVICES": ""}
                routes = self._logs.helper_routes("writer")
                await helper.start(argv, env, routes, fork)
                await happens(helper.settled, _START_S)
            return helper
