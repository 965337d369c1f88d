"""The daemon's two HTTP faces: the owner's control socket, and the read-only metrics port."""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from elasticd import orders
from elasticd.agent.engine import Engine
from elasticd.journal import Entry
from elasticd.text import printable

_MAX_BODY_BYTES = 1 << 20
_SCRAPING_SHARE = 0.05  # of the loop's time, however many ask


class Subject(Protocol):
    engine: Engine

    async def status(self) -> dict[str, Any]: ...
    async def order(self, verb: str, details: dict[str, Any]) -> dict[str, Any]: ...
    def events(self) -> list[Entry]: ...
    def history(self) -> Sequence[Any]: ...


def control_app(daemon: Subject) -> web.Application:
    async def get_status(_: web.Request) -> web.Response:
        return web.json_response(await daemon.status())

    async def get_history(_: web.Request) -> web.Response:
        return web.json_response(daemon.history())

    async def post_question(request: web.Request) -> web.Response:
        question = await _body(request)
        return web.json_response(await daemon.engine.gather(request.path[1:], question))

    async def post_order(request: web.Request) -> web.Response:
        try:
            done = await daemon.order(request.match_info["verb"], await _body(request))
        except orders.Refused as refusal:
            raise web.HTTPConflict(text=printable(str(refusal))) from None
        return web.json_response(done)

    async def get_events(_: web.Request) -> web.Response:
        lines = "".join(json.dumps(entry) + "\n" for entry in daemon.events())
        return web.Response(text=lines, content_type="application/x-ndjson")

    app = web.Application(client_max_size=_MAX_BODY_BYTES)
    app.add_routes([web.get("/status", get_status), web.get("/events", get_events)])
    app.add_routes(web.post(f"/{t}", post_question) for t in ("logs", "stacks", "saved_stacks"))
    app.add_routes([web.get("/history", get_history), web.post("/orders/{verb}", post_order)])
    return app


async def _body(request: web.Request) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(await request.read() or "{}"), dict):
            return body
    raise web.HTTPBadRequest(text="the body must be a JSON object")


def metrics_app(
    registry: CollectorRegistry, is_alive: Callable[[], bool], objection: Callable[[], str | None]
) -> web.Application:
    scrapes: dict[bool, tuple[float, bytes, str]] = {}  # good until, body and type

    async def get_metrics(request: web.Request) -> web.Response:
        is_open = "application/openmetrics-text" in request.headers.get("Accept", "")
        began = time.monotonic()
        if is_open not in scrapes or began > scrapes[is_open][0]:
            encode, kind = choose_encoder("application/openmetrics-text" if is_open else "")
            body = encode(registry)
            scrapes[is_open] = (began + (time.monotonic() - began) / _SCRAPING_SHARE, body, kind)
        return web.Response(body=scrapes[is_open][1], headers={"Content-Type": scrapes[is_open][2]})

    async def get_health(request: web.Request) -> web.Response:
        problem = None if is_alive() else "the control loop has stalled"
        problem = problem or (objection() if request.path == "/readyz" else None)
        return web.Response(text=f"{printable(problem or 'ok')}\n", status=503 if problem else 200)

    async def hang_up(_: web.Request, response: web.StreamResponse) -> None:
        response.force_close()  # or one client could keep the loop busy with a queue of requests

    app = web.Application(client_max_size=1)
    app.add_routes([web.get("/metrics", get_metrics)])
    app.add_routes(web.get(path, get_health) for path in ("/healthz", "/readyz"))
    app.on_response_prepare.append(hang_up)
    return app
