"""The port for Prometheus, which a reload can move."""

import logging
import socket
from collections.abc import Callable

from aiohttp import web

from elasticd.agent.cluster import network
from elasticd.config import Config
from elasticd.errors import UsageError
from elasticd.http_server import Server

log = logging.getLogger(__name__)


class MetricsPort:
    def __init__(self, make_app: Callable[[], web.Application]) -> None:
        self._make_app = make_app
        self._server: Server | None = None

    def open(self, config: Config) -> int | None:
        """Returns the port's number."""
        listener = _listen(config)
        if self._server:
            self._server.stop_listening()
        self._server = Server(self._make_app(), listener) if listener else None
        return listener.getsockname()[1] if listener else None

    def move(self, old: Config, new: Config) -> None:
        """Raises UsageError, and then nothing has changed."""
        if new.metrics_addr == old.metrics_addr:
            return
        ports = {config.metrics_addr and config.metrics_addr[1] for config in (old, new)}
        if len(ports) == 1 and self._server:  # the old socket would be in the way
            self._server.stop_listening()
        try:
            self.open(new)
        except UsageError:
            if len(ports) == 1:
                self.open(old)
            raise

    async def close(self) -> None:
        if self._server:
            await self._server.close()


def _listen(config: Config) -> socket.socket | None:
    if config.metrics_addr is None:
        return None
    host, port = config.metrics_addr
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = network.cause(error)
        problem = f"cannot serve metrics on {host}:{port} ({cause}): choose another --metrics-addr"
        if config.metrics_required:
            raise UsageError(problem) from None
        log.warning("%s", problem)
        return None
