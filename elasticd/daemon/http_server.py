"""HTTP servers with a bounded number of connections, for the control socket and the metrics."""

import asyncio
import logging
import socket
from collections.abc import Callable

from aiohttp import web
from prometheus_client import CollectorRegistry

from elasticd.agent import net
from elasticd.agent.core.supervisor.departure import HURRY_SIGNALS
from elasticd.agent.elastic_agent import ElasticAgent
from elasticd.config.model import DaemonConfig
from elasticd.daemon import api
from elasticd.daemon.last_scrape import ScrapeTracker, needs_last_scrape
from elasticd.errors import UsageError

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
_HEALTH_CHECK_VARIABLE = "TORCHELASTIC_HEALTH_CHECK_PORT"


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
    """Serves --metrics-addr, which a config reload can move, and torchrun's health check port."""

    def __init__(self, registry: CollectorRegistry, get_agent: Callable[[], ElasticAgent]) -> None:
        self._registry = registry
        self._get_agent = get_agent
        self._scrapes = ScrapeTracker()
        self._server: HttpServer | None = None
        self._health_check_server: HttpServer | None = None

    def listen(self, config: DaemonConfig) -> int | None:
        """Returns the metrics port, or None if metrics are off or the default port is taken."""
        port = self._serve_metrics(config)
        if listener := _open_health_check_socket(config, port):
            app = api.create_health_check_app(self._get_agent)
            self._health_check_server = HttpServer(app, listener)
        return port

    def on_stop_signal(self, number: int) -> None:
        """Gives up the last scrape, unless the signal only begins or repeats a request to stop.

        Must be called before the agent handles the signal.
        """
        view = self._get_agent().view()
        if view.result or (view.leave_result and number in HURRY_SIGNALS):
            self._scrapes.cancel_wait()

    async def wait_for_last_scrape(self) -> None:
        """Waits until Prometheus has seen how the job ended. Returns at once if nothing scrapes."""
        if self._server and needs_last_scrape(self._get_agent().view()):
            await self._scrapes.wait()

    def rebind(self, old: DaemonConfig, new: DaemonConfig) -> None:
        """Moves to the new address. If that raises UsageError, the old address stays in use."""
        if new.metrics_addr == old.metrics_addr:
            return
        old_addr, new_addr = old.metrics_addr, new.metrics_addr
        is_same_port = old_addr and new_addr and old_addr[1] == new_addr[1]
        if is_same_port and self._server:  # the old socket would conflict with the new one
            self._server.stop_listening()
        try:
            self._serve_metrics(new)
        except UsageError:
            if is_same_port:
                self._serve_metrics(old)
            raise

    async def close(self) -> None:
        servers = (self._server, self._health_check_server)
        await asyncio.gather(*(server.close() for server in servers if server))

    def _serve_metrics(self, config: DaemonConfig) -> int | None:
        listener = _open_metrics_socket(config)
        if self._server:
            self._server.stop_listening()
        app = api.create_metrics_app(self._registry, self._get_agent, self._scrapes)
        self._server = HttpServer(app, listener) if listener else None
        return listener.getsockname()[1] if listener else None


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


def _open_health_check_socket(
    config: DaemonConfig, metrics_port: int | None
) -> socket.socket | None:
    """Listens on all interfaces, since the probe comes from outside and learns only liveness.

    A port that cannot be served is only a warning, because torchrun would run the job.
    """
    text = config.job.env.get(_HEALTH_CHECK_VARIABLE, "").strip()
    if text in ("", "0") or (config.metrics_required and text == str(metrics_port)):
        return None
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    try:
        return socket.create_server(("", int(text)), family=family, dualstack_ipv6=has_ipv6)
    except (ValueError, OverflowError):
        cause = "it is not a port number"
    except OSError as error:
        cause = net.describe_error(error)
    log.warning(
        "cannot serve health checks on port %r (%s): set %s to another port",
        text,
        cause,
        _HEALTH_CHECK_VARIABLE,
    )
    return None
