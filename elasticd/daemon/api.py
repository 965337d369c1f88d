"""The daemon's two HTTP applications: the private control socket and the read-only metrics port."""

import contextlib
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from elasticd.agent.core.journal_events import JournalEntry
from elasticd.agent.core.status_document import StatusDocument
from elasticd.agent.elastic_agent import ElasticAgent
from elasticd.daemon import commands
from elasticd.state.goodput_history import StepTimePoint
from elasticd.text import escape_controls

_MAX_BODY_BYTES = 1 << 20
_MAX_SCRAPE_TIME_SHARE = 0.05  # of the event loop's time, for all clients together
_OPEN_METRICS = "application/openmetrics-text"
_QUERY_TOPICS = ("logs", "stacks", "saved_stacks")

# Takes a command's name and options, and returns the reply for `elasticctl`.
CommandHandler = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]


class DaemonApi(Protocol):
    """What the control socket reads from the daemon."""

    agent: ElasticAgent

    async def status(self) -> StatusDocument: ...
    def events(self) -> list[JournalEntry]: ...
    def step_times(self) -> Sequence[StepTimePoint]: ...


class _CachedScrape(NamedTuple):
    expires_at: float
    body: bytes
    content_type: str


def create_control_app(daemon: DaemonApi, execute_command: CommandHandler) -> web.Application:
    async def get_status(_: web.Request) -> web.Response:
        return web.json_response(await daemon.status())

    async def get_events(_: web.Request) -> web.Response:
        lines = "".join(json.dumps(entry) + "\n" for entry in daemon.events())
        return web.Response(text=lines, content_type="application/x-ndjson")

    async def get_history(_: web.Request) -> web.Response:
        return web.json_response(daemon.step_times())

    async def post_query(request: web.Request) -> web.Response:
        topic = request.path.removeprefix("/")
        query = await _read_json_body(request)
        return web.json_response(await daemon.agent.query_all_nodes(topic, query))

    async def post_command(request: web.Request) -> web.Response:
        options = await _read_json_body(request)
        try:
            reply = await execute_command(request.match_info["command"], options)
        except commands.CommandRejected as error:
            raise web.HTTPConflict(text=escape_controls(str(error))) from None
        return web.json_response(reply)

    app = web.Application(client_max_size=_MAX_BODY_BYTES)
    app.add_routes(
        [
            web.get("/status", get_status),
            web.get("/events", get_events),
            web.get("/history", get_history),
            web.post("/orders/{command}", post_command),
            *(web.post(f"/{topic}", post_query) for topic in _QUERY_TOPICS),
        ]
    )
    return app


async def _read_json_body(request: web.Request) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        body = json.loads(await request.read() or "{}")
        if isinstance(body, dict):
            return body
    raise web.HTTPBadRequest(text="the request body must be a JSON object")


def create_metrics_app(
    registry: CollectorRegistry,
    is_alive: Callable[[], bool],
    not_ready_reason: Callable[[], str | None],
) -> web.Application:
    scrapes: dict[str, _CachedScrape] = {}  # by exposition format

    async def get_metrics(request: web.Request) -> web.Response:
        accepted = _OPEN_METRICS if _OPEN_METRICS in request.headers.get("Accept", "") else ""
        scrape = scrapes.get(accepted)
        began = time.monotonic()
        if scrape is None or began > scrape.expires_at:
            encode, content_type = choose_encoder(accepted)
            body = encode(registry)
            # The longer a scrape takes, the longer its result is reused.
            reuse_s = (time.monotonic() - began) / _MAX_SCRAPE_TIME_SHARE
            scrape = scrapes[accepted] = _CachedScrape(began + reuse_s, body, content_type)
        return web.Response(body=scrape.body, headers={"Content-Type": scrape.content_type})

    async def get_health(request: web.Request) -> web.Response:
        problem = None
        if not is_alive():
            problem = "the control loop has stalled"
        elif request.path == "/readyz":
            problem = not_ready_reason()
        if problem:
            return web.Response(text=f"{escape_controls(problem)}\n", status=503)
        return web.Response(text="ok\n")

    async def close_connection(_: web.Request, response: web.StreamResponse) -> None:
        # With keep-alive, one client could keep the loop busy with pipelined requests.
        response.force_close()

    app = web.Application(client_max_size=1)
    app.add_routes([web.get("/metrics", get_metrics)])
    app.add_routes(web.get(path, get_health) for path in ("/healthz", "/readyz"))
    app.on_response_prepare.append(close_connection)
    return app
