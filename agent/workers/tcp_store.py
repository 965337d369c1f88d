"""The TCPStores that this node serves: a fresh one for each generation that it is first in, and
the c10d rendezvous endpoint if that is here. Every node keeps a store host warm for the purpose.

The agent opens the listening sockets itself. A rank that dials early then waits in the backlog,
where a refused one would back off for half a second.
"""

import asyncio
import os
import socket
from collections.abc import Callable

from elasticd.agent import net
from elasticd.agent.aio import wait_for_event
from elasticd.agent.logs.router import LogRouter
from elasticd.agent.process.environment import helper_argv
from elasticd.agent.process.ipc_server import IpcChannel, IpcServer
from elasticd.agent.process.process import ManagedProcess
from elasticd.agent.runtime.ipc import framing, helper_messages

_READY_TIMEOUT_S = 300.0


class _TCPStoreProcess(ManagedProcess):
    def __init__(self, switchboard: IpcServer, on_failure: Callable[[str], None]) -> None:
        super().__init__(switchboard)
        self.ready = asyncio.Event()
        self.listeners: dict[str, socket.socket] = {}  # by purpose
        self._on_failure = on_failure
        self._pending_requests = 0

    def serve(self, purpose: str, listener: socket.socket) -> None:
        if (old := self.listeners.get(purpose)) and old is not listener:
            old.close()
        self.listeners[purpose] = listener
        self.ready.clear()
        if self.channels:
            self._send_request(purpose)

    def on_connect(self, channel: IpcChannel) -> None:
        for purpose in self.listeners:
            self._send_request(purpose)

    def on_message(self, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]) -> None:
        self._pending_requests -= 1
        if not self._pending_requests:
            self.ready.set()

    def on_gone(self) -> None:
        self.ready.set()
        while self.listeners:
            self.listeners.popitem()[1].close()  # so that callers fail, rather than wait
        if self.exit_info and self.exit_info.code > 0:
            self._on_failure(f"the store host failed: {self.last_stderr_line()}")

    def _send_request(self, purpose: str) -> None:
        listener = self.listeners[purpose]
        self._pending_requests += 1
        self.send(
            helper_messages.ServeTCPStore(purpose, listener.getsockname()[1]), [listener.fileno()]
        )


class TCPStoreHost:
    def __init__(
        self, switchboard: IpcServer, logs: LogRouter, on_failure: Callable[[str], None]
    ) -> None:
        self._ipc_server = switchboard
        self._logs = logs
        self._on_failure = on_failure
        self._process: _TCPStoreProcess | None = None
        self._worker_listener: socket.socket | None = None

    @property
    def is_serving_endpoint(self) -> bool:
        return self._process is not None and "rendezvous" in self._process.listeners

    def open_port(self, host: str, port: int) -> int:
        """Opens the port of the next workers' store. A fixed one keeps its socket throughout."""
        old = self._worker_listener
        if not (port and old and old.fileno() >= 0):
            if old and not self._is_serving(old):
                old.close()
            self._worker_listener = old = net.listen(host, port)
        return int(old.getsockname()[1])

    async def serve_workers(self) -> None:
        """Replaces the workers' store with an empty one, at the port that was offered."""
        listener = self._worker_listener
        if listener is None or listener.fileno() < 0:
            raise OSError("the store host has died")
        reused = self._is_serving(listener)
        host = await self.ensure_started()
        host.serve("workers", listener)
        # Until the old store has let go of the socket, it could take the new workers' calls.
        if reused and host.channels and not await wait_for_event(host.ready, _READY_TIMEOUT_S):
            raise TimeoutError(f"the store host did not answer within {_READY_TIMEOUT_S:.0f} s")

    async def serve_endpoint(self, listener: socket.socket) -> None:
        (await self.ensure_started()).serve("rendezvous", listener)

    async def ensure_started(self) -> _TCPStoreProcess:
        host = self._process
        if host is None or host.gone.is_set():
            self._process = host = _TCPStoreProcess(self._ipc_server, self._on_failure)
            argv = helper_argv("elasticd.agent.workers.tcp_store_server")
            # A launch that is called off must not take the store host with it.
            await asyncio.shield(host.start(argv, os.environ, self._logs.helper_routes("store")))
        return host

    async def close(self) -> None:
        if self._process:
            await self._process.kill()
        if self._worker_listener:
            self._worker_listener.close()

    def _is_serving(self, listener: socket.socket) -> bool:
        return self._process is not None and listener in self._process.listeners.values()
