"""Passes snapshots on to the helper that writes them to disk.

The helper runs in the job's interpreter but is the agent's child, so a save needs no worker.
It is forked from the template where there is one, which saves it the imports and their memory.
"""

import asyncio
import itertools
import signal

from elasticd.agent.aio import wait_for_event
from elasticd.agent.logs.router import LogRouter
from elasticd.agent.process import environment
from elasticd.agent.process.forkserver import ForkServer
from elasticd.agent.process.ipc_server import IpcChannel, IpcServer
from elasticd.agent.process.process import ManagedProcess
from elasticd.agent.runtime.ipc import framing, worker_messages
from elasticd.agent.runtime.ipc.snapshot_messages import ShardWritten, WriterReady, WriteShard
from elasticd.agent.spec import JobSpec

_START_TIMEOUT_S = 600.0
_WRITE_TIMEOUT_S = 3600.0


class _WriterProcess(ManagedProcess):
    def __init__(self, switchboard: IpcServer) -> None:
        super().__init__(switchboard)
        self.ready_or_exited = asyncio.Event()  # it is ready, or gone
        self.primary_channel: IpcChannel | None = None
        self.pending_writes: dict[int, asyncio.Future[ShardWritten]] = {}

    def on_connect(self, channel: IpcChannel) -> None:
        channel.send(worker_messages.RankAssignment("", 0, {}))

    def on_message(self, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]) -> None:
        if isinstance(message, WriterReady):
            self.primary_channel = channel
            self.ready_or_exited.set()
        elif isinstance(message, ShardWritten) and message.request_id in self.pending_writes:
            self.pending_writes.pop(message.request_id).set_result(message)

    def on_gone(self) -> None:
        self.ready_or_exited.set()
        while self.pending_writes:
            ticket, answer = self.pending_writes.popitem()
            answer.set_result(self.crash_result(ticket))

    def crash_result(self, ticket: int) -> ShardWritten:
        return ShardWritten(ticket, error=f"the checkpoint writer died ({self.last_stderr_line()})")


class WriterClient:
    def __init__(
        self, spec: JobSpec, switchboard: IpcServer, logs: LogRouter, template: ForkServer
    ) -> None:
        self._spec = spec
        self._ipc_server = switchboard
        self._logs = logs
        self._fork_server = template
        self.args = [
            "-m",
            "elasticd.trainer.checkpoint.storage.writer_process",
        ]  # a worker may know better
        self._process: _WriterProcess | None = None
        self._start_lock = asyncio.Lock()
        self._request_ids = itertools.count()

    async def write(self, fd: int, size: int, directory: str, keep: int) -> ShardWritten:
        ticket = next(self._request_ids)
        try:
            helper = await self._ensure_started()
        except OSError as error:
            return ShardWritten(ticket, error=f"the checkpoint writer cannot start: {error}")
        if helper.primary_channel is None or helper.gone.is_set():
            helper.signal_tree(signal.SIGKILL)
            return helper.crash_result(ticket)
        answer = helper.pending_writes[ticket] = asyncio.Future[ShardWritten]()
        helper.primary_channel.send(WriteShard(ticket, size, directory, keep), [fd])
        await asyncio.wait([answer], timeout=_WRITE_TIMEOUT_S)
        if answer.done():
            return answer.result()
        self._process = None
        await helper.kill()
        return ShardWritten(
            ticket, error=f"writing took more than {_WRITE_TIMEOUT_S / 60:.0f} minutes"
        )

    async def close(self) -> None:
        if self._process:
            await self._process.kill()

    async def _ensure_started(self) -> _WriterProcess:
        async with self._start_lock:
            helper = self._process
            if helper is None or helper.exit_info:
                fork = await self._fork_server.get_launcher()
                self._process = helper = _WriterProcess(self._ipc_server)
                argv = [self._spec.entrypoint.python, "-u", environment.BOOT_SCRIPT, *self.args]
                env = environment.job_variables(self._spec) | {"CUDA_VISIBLE_DEVICES": ""}
                routes = self._logs.helper_routes("writer")
                await helper.start(argv, env, routes, fork)
                await wait_for_event(helper.ready_or_exited, _START_TIMEOUT_S)
            return helper
