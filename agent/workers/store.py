"""The TCPStores that this node serves: a fresh one for each generation that it is first in, and
the c10d rendezvous endpoint if that is here. Every node keeps a store host warm for the purpose.

The agent opens the listening sockets itself. A rank that dials early then waits in the backlog,
where a refused one would back off for half a second.
"""

import asyncio
import os
import socket
from collections.abc import Callable

from elasticd.agent.channel import Channel, Switchboard
from elasticd.agent.cluster import network
from elasticd.agent.guest import wire
from elasticd.agent.offload import happens
from elasticd.agent.workers.environment import helper_argv
from elasticd.agent.workers.logs import Logs
from elasticd.agent.workers.process import Process

_READY_S = 300.0


class _Host(Process):
    def __init__(self, switchboard: Switchboard, on_failure: Callable[[str], None]) -> None:
        super().__init__(switchboard)
        self.ready = asyncio.Event()
        self.listeners: dict[str, socket.socket] = {}  # by purpose
        self._on_failure = on_failure
        self._unanswered = 0

    def host(self, purpose: str, listener: socket.socket) -> None:
        if (old := self.listeners.get(purpose)) and old is not listener:
            old.close()
        self.listeners[purpose] = listener
        self.ready.clear()
        if self.channels:
            self._order(purpose)

    def on_connect(self, channel: Channel) -> None:
        for purpose in self.listeners:
            self._order(purpose)

    def on_message(self, channel: Channel, message: wire.Message, fds: list[int]) -> None:
        self._unanswered -= 1
        if not self._unanswered:
            self.ready.set()

    def on_gone(self) -> None:
        self.ready.set()
        while self.listeners:
            self.listeners.popitem()[1].close()  # so that callers fail, rather than wait
        if self.exit and self.exit.code > 0:
            self._on_failure(f"the store host failed: {self.last_line()}")

    def _order(self, purpose: str) -> None:
        listener = self.listeners[purpose]
        self._unanswered += 1
        self.send(wire.HostStore(purpose, listener.getsockname()[1]), [listener.fileno()])


class Stores:
    def __init__(
        self, switchboard: Switchboard, logs: Logs, on_failure: Callable[[str], None]
    ) -> None:
        self._switchboard = switchboard
        self._logs = logs
        self._on_failure = on_failure
        self._host: _Host | None = None
        self._offered: socket.socket | None = None

    @property
    def serves_endpoint(self) -> bool:
        return self._host is not None and "rendezvous" in self._host.listeners

    def offer(self, host: str, port: int) -> int:
        """Opens the port of the next workers' store. A fixed one keeps its socket throughout."""
        old = self._offered
        if not (port and old and old.fileno() >= 0):
            if old and not self._is_serving(old):
                old.close()
            self._offered = old = network.listen(host, port)
        return int(old.getsockname()[1])

    async def serve_workers(self) -> None:
        """Replaces the workers' store with an empty one, at the port that was offered."""
        listener = self._offered
        if listener is None or listener.fileno() < 0:
            raise OSError("the store host has died")
        reused = self._is_serving(listener)
        host = await self.warm_up()
        host.host("workers", listener)
        # Until the old store has let go of the socket, it could take the new workers' calls.
        if reused and host.channels and not await happens(host.ready, _READY_S):
            raise TimeoutError(f"the store host did not answer within {_READY_S:.0f} s")

    async def serve_endpoint(self, listener: socket.socket) -> None:
        (await self.warm_up()).host("rendezvous", listener)

    async def warm_up(self) -> _Host:
        host = self._host
        if host is None or host.gone.is_set():
            self._host = host = _Host(self._switchboard, self._on_failure)
            argv = helper_argv("elasticd.agent.workers.store_server")
            # A launch that is called off must not take the store host with it.
            await asyncio.shield(host.start(argv, os.environ, self._logs.helper_routes("store")))
        return host

    async def close(self) -> None:
        if self._host:
            await self._host.kill()
        if self._offered:
            self._offered.close()

    def _is_serving(self, listener: socket.socket) -> bool:
        return self._host is not None and listener in self._host.listeners.values()
