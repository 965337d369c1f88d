"""Starts the checkpoint writer process, and passes it the shards to write.

The writer runs in the job's interpreter but is the agent's child, so a save needs no worker. If
there is a fork server, the writer is forked from it, which saves the time and memory of imports.
"""

import asyncio
import signal

from elasticd.agent.aio import PendingRequests, wait_for_event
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
    def __init__(self, ipc_server: IpcServer) -> None:
        super().__init__(ipc_server)
        self.ready_or_exited = asyncio.Event()
        self.primary_channel: IpcChannel | None = None
        self.requests = PendingRequests[ShardWritten]()

    def on_connect(self, channel: IpcChannel) -> None:
        channel.send(worker_messages.RankAssignment("", 0, {}))  # the writer has no rank

    def on_message(self, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]) -> None:
        if isinstance(message, WriterReady):
            self.primary_channel = channel
            self.ready_or_exited.set()
        elif isinstance(message, ShardWritten):
            self.requests.resolve(message.request_id, message)

    def on_gone(self) -> None:
        self.ready_or_exited.set()
        self.requests.abandon_all()

    def crash_result(self) -> ShardWritten:
        return _failure(f"the checkpoint writer died ({self.last_stderr_line()})")


class WriterClient:
    def __init__(
        self, spec: JobSpec, ipc_server: IpcServer, logs: LogRouter, fork_server: ForkServer
    ) -> None:
        self._spec = spec
        self._ipc_server = ipc_server
        self._logs = logs
        self._fork_server = fork_server
        # A Checkpointer replaces these with the arguments for its own release of the library.
        self.args = ["-m", "elasticd.trainer.checkpoint.storage.writer_process"]
        self._process: _WriterProcess | None = None
        self._start_lock = asyncio.Lock()

    async def write(self, fd: int, size: int, directory: str, keep: int) -> ShardWritten:
        """Writes one shard. Failures, including those of the process, are in the result."""
        try:
            process = await self._ensure_started()
        except OSError as error:
            return _failure(f"the checkpoint writer cannot start: {error}")
        channel = process.primary_channel
        if channel is None or process.gone.is_set():
            process.signal_tree(signal.SIGKILL)
            return process.crash_result()

        def send(request_id: int) -> None:
            channel.send(WriteShard(request_id, size, directory, keep), [fd])

        if result := await process.requests.request(send, _WRITE_TIMEOUT_S):
            return result
        if process.gone.is_set():
            return process.crash_result()
        self._process = None
        await process.kill()
        return _failure(f"writing a shard took more than {_WRITE_TIMEOUT_S / 60:.0f} minutes")

    async def close(self) -> None:
        if self._process:
            await self._process.kill()

    async def _ensure_started(self) -> _WriterProcess:
        async with self._start_lock:
            process = self._process
            if process is None or process.exit_info:
                launcher = await self._fork_server.get_launcher()
                self._process = process = _WriterProcess(self._ipc_server)
                argv = [self._spec.entrypoint.python, "-u", environment.BOOT_SCRIPT, *self.args]
                env = environment.job_variables(self._spec) | {"CUDA_VISIBLE_DEVICES": ""}
                await process.start(argv, env, self._logs.helper_routes("writer"), launcher)
                await wait_for_event(process.ready_or_exited, _START_TIMEOUT_S)
            return process


def _failure(error: str) -> ShardWritten:
    return ShardWritten(request_id=0, error=error)
