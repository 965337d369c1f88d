"""HTTP servers with a bounded number of connections, for the control socket and the metrics."""

import asyncio
import logging
import socket
from collections.abc import Callable

from aiohttp import web

from elasticd.agent import net
from elasticd.config.model import DaemonConfig
from elasticd.errors import UsageError

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64


class HttpServer:
    """Drops its oldest connection when it is full, so that slow clients cannot lock others out."""

    def __init__(self, app: web.Application, listener: socket.socket) -> None:
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, lingering_time=0)
        self._listener = listener
        self._connections: list[asyncio.Transport] = []  # oldest first
        self._accept_task = asyncio.create_task(self._accept_loop())

    def stop_listening(self) -> None:
        self._accept_task.cancel()
        if self._listener.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()

    async def close(self) -> None:
        self.stop_listening()
        await self._runner.cleanup()

    async def _accept_loop(self) -> None:
        await self._runner.setup()
        loop, protocol = asyncio.get_running_loop(), self._runner.server
        assert protocol is not None
        self._listener.setblocking(False)
        while True:
            try:
                sock, _ = await loop.sock_accept(self._listener)
                transport, _ = await loop.connect_accepted_socket(protocol, sock)
            except OSError:
                await asyncio.sleep(0.1)  # most likely out of file descriptors
                continue
            self._connections = [c for c in (*self._connections, transport) if not c.is_closing()]
            if len(self._connections) > MAX_CONNECTIONS:
                self._connections[0].abort()


class MetricsServer:
    """The server on --metrics-addr, which a config reload can move to another address."""

    def __init__(self, make_app: Callable[[], web.Application]) -> None:
        self._make_app = make_app
        self._server: HttpServer | None = None

    def listen(self, config: DaemonConfig) -> int | None:
        """Returns the port, or None if metrics are off or the default port is taken."""
        listener = _open_metrics_socket(config)
        if self._server:
            self._server.stop_listening()
        self._server = HttpServer(self._make_app(), listener) if listener else None
        return listener.getsockname()[1] if listener else None

    def rebind(self, old: DaemonConfig, new: DaemonConfig) -> None:
        """Moves to the new address. If that raises UsageError, the old address stays in use."""
        if new.metrics_addr == old.metrics_addr:
            return
        old_addr, new_addr = old.metrics_addr, new.metrics_addr
        is_same_port = old_addr and new_addr and old_addr[1] == new_addr[1]
        if is_same_port and self._server:  # the old socket would conflict with the new one
            self._server.stop_listening()
        try:
            self.listen(new)
        except UsageError:
            if is_same_port:
                self.listen(old)
            raise

    async def close(self) -> None:
        if self._server:
            await self._server.close()


def _open_metrics_socket(config: DaemonConfig) -> socket.socket | None:
    if config.metrics_addr is None:
        return None
    host, port = config.metrics_addr
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = net.describe_error(error)
        setting = config.names["metrics_addr"]
        problem = f"cannot serve metrics on {host}:{port} ({cause}): choose another {setting}"
        if config.metrics_required:
            raise UsageError(problem) from None
        log.warning("%s", problem)
        return None
