"""The store through which a generation's workers find each other: a fresh one every time.

The agent opens the listening socket itself, ahead of the workers. A rank that dials early then
waits in the backlog, where a refused one would back off for half a second.
"""

import asyncio
import os
import socket
import sys
from collections.abc import Callable

from elasticd.agent.channel import Channel, Switchboard
from elasticd.agent.guest import wire
from elasticd.agent.offload import happens
from elasticd.agent.workers.logs import Logs
from elasticd.agent.workers.process import Process

_READY_S = 300.0
_LOOPBACK = ("localhost", "127.0.0.1")
# `-m` would put the job's folder first on the path, where a torch.py or a random.py may lie.
_MAIN = (
    "import sys; sys.path[0] = sys.argv[1];"
    "from elasticd.agent.workers.store_server import main; main()"
)


def listen(address: str, port: int) -> socket.socket:
    """Listens on loopback alone if the workers dial that, and on every interface otherwise."""
    try:
        if address in _LOOPBACK:
            return socket.create_server(("127.0.0.1", port), backlog=65535)
        if socket.has_dualstack_ipv6():
            family = socket.AF_INET6
            return socket.create_server(
                ("", port), family=family, backlog=65535, dualstack_ipv6=True
            )
        return socket.create_server(("", port), backlog=65535)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise OSError(f"cannot listen on port {port} ({cause}): choose another") from None


class _Host(Process):
    def __init__(self, switchboard: Switchboard, on_stillborn: Callable[[str], None]) -> None:
        super().__init__(switchboard)
        self.ready = asyncio.Event()
        self.on_stillborn = on_stillborn
        self._listener: socket.socket | None = None
        self._unanswered = 0

    def host(self, listener: socket.socket) -> None:
        self.ready.clear()
        self._listener = listener
        if self.channels:
            self.on_connect(self.channels[0])

    def on_connect(self, channel: Channel) -> None:
        if self._listener:
            self._unanswered += 1
            channel.send(wire.HostStore(self._listener.getsockname()[1]), [self._listener.fileno()])

    def on_message(self, channel: Channel, message: wire.Message, fds: list[int]) -> None:
        self._unanswered -= 1
        if not self._unanswered:
            self.ready.set()

    def on_gone(self) -> None:
        self.ready.set()
        if self._listener:
            self._listener.close()  # so that the workers fail, rather than wait
        if self.exit and self.exit.code > 0:
            self.on_stillborn(f"the workers' store failed: {self.last_line()}")


class WorkerStore:
    def __init__(
        self, switchboard: Switchboard, logs: Logs, on_failure: Callable[[str], None]
    ) -> None:
        self._switchboard = switchboard
        self._logs = logs
        self._on_failure = on_failure
        self._host: _Host | None = None
        self._listener: socket.socket | None = None

    async def open(self, address: str, port: int) -> int:
        """Replaces the store, and returns its port. Port 0 asks for a new one."""
        old, host = self._listener, self._host
        # A fixed port keeps its socket, so that nobody else can take it in between.
        reused = old is not None and old.fileno() >= 0 and port != 0
        self._listener = listener = old if old and reused else listen(address, port)
        if old and not reused:
            old.close()
        if host is None or host.gone.is_set():
            self._host = host = _Host(self._switchboard, self._on_failure)
            package_parent = __file__.rsplit("/", __name__.count(".") + 1)[0]
            argv = [sys.executable, "-c", _MAIN, package_parent]
            await host.start(argv, os.environ, self._logs.helper_routes("store"))
        port = int(listener.getsockname()[1])
        host.host(listener)
        # Until the old store has let go of the socket, it could take the new workers' calls.
        if reused and host.channels and not await happens(host.ready, _READY_S):
            raise TimeoutError(f"the workers' store did not answer within {_READY_S:.0f} s")
        return port

    async def close(self) -> None:
        if self._host:
            await self._host.kill()
