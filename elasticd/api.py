"""The daemon's two HTTP faces: the owner's control socket, and the read-only metrics port."""

import json
import socket
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from elasticd.journal import Entry


def control_app(
    status: Callable[[], Awaitable[dict[str, Any]]],
    entries: Iterable[Entry],
    force: Callable[[], str | None],
) -> web.Application:
    async def get_status(_: web.Request) -> web.Response:
        return web.json_response(await status())

    async def post_force(_: web.Request) -> web.Response:
        objection = force()
        return web.Response(status=409, text=objection) if objection else web.Response()

    async def get_events(_: web.Request) -> web.Response:
        lines = "".join(json.dumps(entry) + "\n" for entry in entries)
        return web.Response(text=lines, content_type="application/x-ndjson")

    app = web.Application()
    app.add_routes([web.get("/status", get_status), web.get("/events", get_events)])
    app.add_routes([web.post("/force", post_force)])
    return app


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
