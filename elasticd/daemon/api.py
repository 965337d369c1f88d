"""The daemon's two HTTP faces: the owner's control socket, and the read-only metrics port."""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from elasticd.agent.elastic_agent import ElasticAgent
from elasticd.daemon import commands
from elasticd.state.journal import JournalEntry
from elasticd.text import escape_controls

_MAX_BODY_BYTES = 1 << 20
_MAX_SCRAPE_TIME_SHARE = 0.05  # of the loop's time, however many ask


class DaemonApi(Protocol):
    agent: ElasticAgent

    async def status(self) -> dict[str, Any]: ...
    async def execute_command(self, verb: str, details: dict[str, Any]) -> dict[str, Any]: ...
    def events(self) -> list[JournalEntry]: ...
    def step_times(self) -> Sequence[Any]: ...


def create_control_app(daemon: DaemonApi) -> web.Application:
    async def get_status(_: web.Request) -> web.Response:
        return web.json_response(await daemon.status())

    async def get_history(_: web.Request) -> web.Response:
        return web.json_response(daemon.step_times())

    async def post_question(request: web.Request) -> web.Response:
        question = await _read_json_body(request)
        return web.json_response(await daemon.agent.query_all_nodes(request.path[1:], question))

    async def post_order(request: web.Request) -> web.Response:
        try:
            done = await daemon.execute_command(
                request.match_info["verb"], await _read_json_body(request)
            )
        except commands.CommandRejected as refusal:
            raise web.HTTPConflict(text=escape_controls(str(refusal))) from None
        return web.json_response(done)

    async def get_events(_: web.Request) -> web.Response:
        lines = "".join(json.dumps(entry) + "\n" for entry in daemon.events())
        return web.Response(text=lines, content_type="application/x-ndjson")

    app = web.Application(client_max_size=_MAX_BODY_BYTES)
    app.add_routes([web.get("/status", get_status), web.get("/events", get_events)])
    app.add_routes(web.post(f"/{t}", post_question) for t in ("logs", "stacks", "saved_stacks"))
    app.add_routes([web.get("/history", get_history), web.post("/orders/{verb}", post_order)])
    return app


async def _read_json_body(request: web.Request) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(await request.read() or "{}"), dict):
            return body
    raise web.HTTPBadRequest(text="the body must be a JSON object")


def create_metrics_app(
    registry: CollectorRegistry, is_alive: Callable[[], bool], objection: Callable[[], str | None]
) -> web.Application:
    scrapes: dict[bool, tuple[float, bytes, str]] = {}  # good until, body and type

    async def get_metrics(request: web.Request) -> web.Response:
        is_open = "application/openmetrics-text" in request.headers.get("Accept", "")
        began = time.monotonic()
        if is_open not in scrapes or began > scrapes[is_open][0]:
            encode, kind = choose_encoder("application/openmetrics-text" if is_open else "")
            body = encode(registry)
            scrapes[is_open] = (
                began + (time.monotonic() - began) / _MAX_SCRAPE_TIME_SHARE,
                body,
                kind,
            )
        return web.Response(body=scrapes[is_open][1], headers={"Content-Type": scrapes[is_open][2]})

    async def get_health(request: web.Request) -> web.Response:
        problem = None if is_alive() else "the control loop has stalled"
        problem = problem or (objection() if request.path == "/readyz" else None)
        return web.Response(
            text=f"{escape_controls(problem or 'ok')}\n", status=503 if problem else 200
        )

    async def hang_up(_: web.Request, response: web.StreamResponse) -> None:
        response.force_close()  # or one client could keep the loop busy with a queue of requests

    app = web.Application(client_max_size=1)
    app.add_routes([web.get("/metrics", get_metrics)])
    app.add_routes(web.get(path, get_health) for path in ("/healthz", "/readyz"))
    app.on_response_prepare.append(hang_up)
    return app
