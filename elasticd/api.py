"""The daemon's two HTTP faces: the owner's control socket, and the read-only metrics port."""

import contextlib
import json
import socket
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from elasticd import orders
from elasticd.agent.engine import Engine
from elasticd.journal import Entry
from elasticd.text import printable


def control_app(
    engine: Engine, status: Callable[[], Awaitable[dict[str, Any]]], entries: Iterable[Entry]
) -> web.Application:
    async def get_status(_: web.Request) -> web.Response:
        return web.json_response(await status())

    async def post_question(request: web.Request) -> web.Response:
        return web.json_response(await engine.gather(request.path[1:], await _body(request)))

    async def post_order(request: web.Request) -> web.Response:
        try:
            done = await orders.carry_out(engine, request.match_info["verb"], await _body(request))
        except orders.Refused as refusal:
            raise web.HTTPConflict(text=printable(str(refusal))) from None
        return web.json_response(done)

    async def get_events(_: web.Request) -> web.Response:
        lines = "".join(json.dumps(entry) + "\n" for entry in entries)
        return web.Response(text=lines, content_type="application/x-ndjson")

    app = web.Application()
    app.add_routes([web.get("/status", get_status), web.get("/events", get_events)])
    app.add_routes(web.post(f"/{t}", post_question) for t in ("logs", "stacks", "saved_stacks"))
    app.add_routes([web.post("/orders/{verb}", post_order)])
    return app


async def _body(request: web.Request) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(await request.read() or "{}"), dict):
            return body
    raise web.HTTPBadRequest(text="the body must be a JSON object")


def metrics_app(registry: CollectorRegistry) -> web.Application:
    async def get_metrics(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(registry), headers={"Content-Type": content_type})

    app = web.Application()
    app.add_routes([web.get("/metrics", get_metrics)])
    return app


async def serve(app: web.Application, listener: socket.socket) -> web.AppRunner:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, keepalive_timeout=75)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    return runner
