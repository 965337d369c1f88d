"""Manages the store host, the helper process that serves this node's TCPStores.

The node serves a new store for the workers in each generation in which it has node rank 0, and one
for the c10d rendezvous if the endpoint's address is local.

The agent opens the listening sockets itself. A rank that connects early then waits in the backlog,
whereas one that is refused would back off for half a second.

The store host loads only torch's native extension, which torch does not support. If it ends before
it has served a store, a process that imports all of torch takes over its sockets.

A job with its own interpreter may have another torch. If that one is newer, the store host runs in
the job's interpreter. If it is too old to connect, rank 0 serves the workers' store itself, as it
does under that release's torchrun.
"""

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Mapping

from elasticd.agent import net
from elasticd.agent.aio import PendingRequests, TaskSet
from elasticd.agent.logs.router import LogRouter
from elasticd.agent.process.environment import helper_argv
from elasticd.agent.process.ipc_server import IpcChannel, IpcServer
from elasticd.agent.process.process import ManagedProcess
from elasticd.agent.runtime.ipc import framing, helper_messages
from elasticd.agent.spec import JobSpec, RendezvousSpec, WorkerStoreServer
from elasticd.agent.workers.tcp_store_server import IMPORT_ALL_OF_TORCH, USE_JOB_TORCH

_READY_TIMEOUT_S = 300.0
# The purposes for which a store is served.
_WORKERS = "workers"
_RENDEZVOUS = "rendezvous"


class _TCPStoreProcess(ManagedProcess):
    def __init__(
        self, ipc_server: IpcServer, on_gone: Callable[["_TCPStoreProcess"], None]
    ) -> None:
        super().__init__(ipc_server)
        self.listeners: dict[str, socket.socket] = {}  # by purpose
        self.requests = PendingRequests[helper_messages.TCPStoreReady]()
        self.has_served = False
        self._on_gone = on_gone

    def serve(self, purpose: str, listener: socket.socket, request_id: int = 0) -> None:
        """Asks for an empty store on the socket, now or as soon as the process has connected."""
        previous = self.listeners.get(purpose)
        if previous and previous is not listener:
            previous.close()
        self.listeners[purpose] = listener
        if self.channels:
            port = listener.getsockname()[1]
            self.send(helper_messages.ServeTCPStore(purpose, port, request_id), [listener.fileno()])

    def on_connect(self, channel: IpcChannel) -> None:
        for purpose, listener in self.listeners.items():
            self.serve(purpose, listener)

    def on_message(self, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]) -> None:
        if isinstance(message, helper_messages.TCPStoreReady):
            self.has_served = True
            self.requests.resolve(message.request_id, message)

    def on_gone(self) -> None:
        self.requests.abandon_all()
        self._on_gone(self)


class TCPStoreHost:
    def __init__(
        self,
        ipc_server: IpcServer,
        logs: LogRouter,
        on_failure: Callable[[str], None],
        job: JobSpec | None = None,
    ) -> None:
        self._job = job
        self._server = job.entrypoint.store_server if job else WorkerStoreServer.AGENT_TORCH
        self._ipc_server = ipc_server
        self._logs = logs
        self._on_failure = on_failure
        self._process: _TCPStoreProcess | None = None
        self._worker_listener: socket.socket | None = None
        self._imports_all_of_torch = False
        self._tasks = TaskSet()

    @property
    def is_serving_endpoint(self) -> bool:
        return self._process is not None and _RENDEZVOUS in self._process.listeners

    def open_port(self, host: str, port: int) -> int:
        """Listens for the next generation's store, and returns the port. Port 0 takes a free one.

        A fixed port keeps the same socket through all generations. If rank 0 serves the store, this
        only checks that the port is free.
        """
        if self._server is WorkerStoreServer.RANK_0:
            # An open socket would accept the ranks of faster nodes, and reset them when it closes.
            with net.listen(host, port) as probe:
                return int(probe.getsockname()[1])
        listener = self._worker_listener
        if not (port and listener and listener.fileno() >= 0):
            if listener and not self._is_serving(listener):
                listener.close()
            self._worker_listener = listener = net.listen(host, port)
        return int(listener.getsockname()[1])

    async def serve_workers(self) -> None:
        """Replaces the workers' store with an empty one, on the port from `open_port`."""
        if self._server is WorkerStoreServer.RANK_0:
            return
        listener = self._worker_listener
        if listener is None or listener.fileno() < 0:
            raise OSError("the TCPStore host has died")
        is_socket_reused = self._is_serving(listener)
        process = await self.ensure_started()
        if not (is_socket_reused and process.channels):
            process.serve(_WORKERS, listener)
            return
        # Wait until the old store has released the socket, or it could accept the new workers.
        reply = await process.requests.request(
            lambda request_id: process.serve(_WORKERS, listener, request_id), _READY_TIMEOUT_S
        )
        if reply is None and not process.gone.is_set():
            raise TimeoutError(f"the TCPStore host did not answer within {_READY_TIMEOUT_S:.0f} s")

    async def serve_endpoint(self, listener: socket.socket) -> None:
        process = await self.ensure_started()
        process.serve(_RENDEZVOUS, listener)

    async def start_ahead(self, rendezvous: RendezvousSpec) -> None:
        """Starts the process now if this node may get node rank 0, at launch or after a fault.

        Loading torch takes longer than a warm restart, so a later start would delay the restart.
        Only the static backend guarantees that a node keeps its node rank.
        """
        never_serves = rendezvous.settings.rdzv_backend == "static" and rendezvous.node_rank != 0
        if not never_serves and self._server is not WorkerStoreServer.RANK_0:
            await self.ensure_started()

    async def ensure_started(self) -> _TCPStoreProcess:
        if self._process is None or self._process.gone.is_set():
            self._process = _TCPStoreProcess(self._ipc_server, self._handle_gone)
            # Cancelling the launch of a generation must not cancel the start of the store host.
            await asyncio.shield(self._start(self._process))
        return self._process

    async def close(self) -> None:
        await self._tasks.cancel()
        if self._process:
            await self._process.kill()
        if self._worker_listener:
            self._worker_listener.close()

    async def _start(self, process: _TCPStoreProcess) -> None:
        argv = helper_argv("elasticd.agent.workers.tcp_store_server")
        env: Mapping[str, str] = os.environ
        if self._imports_all_of_torch:
            argv.append(IMPORT_ALL_OF_TORCH)
        elif self._job and self._server is WorkerStoreServer.JOB_TORCH:
            argv, env = [self._job.entrypoint.python, *argv[1:], USE_JOB_TORCH], self._job.env
        await process.start(argv, env, self._logs.helper_routes("store"))

    async def _start_replacement(self, process: _TCPStoreProcess) -> None:
        try:
            await self._start(process)
        except OSError as error:
            self._on_failure(f"the TCPStore host cannot start: {error}")

    def _handle_gone(self, process: _TCPStoreProcess) -> None:
        code = process.exit_info.code if process.exit_info else 0
        failed_to_start = not process.has_served and code not in (0, -signal.SIGKILL)
        if failed_to_start and not self._imports_all_of_torch:
            self._imports_all_of_torch = True
            self._process = _TCPStoreProcess(self._ipc_server, self._handle_gone)
            self._process.listeners, process.listeners = process.listeners, {}
            self._tasks.spawn(self._start_replacement(self._process))
            return
        # Close the sockets, so that clients fail instead of waiting in the backlog.
        for listener in process.listeners.values():
            listener.close()
        process.listeners.clear()
        if failed_to_start or code > 0:
            self._on_failure(f"the TCPStore host failed: {process.last_stderr_line()}")

    def _is_serving(self, listener: socket.socket) -> bool:
        return self._process is not None and listener in self._process.listeners.values()
