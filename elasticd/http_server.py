"""Serves an application to a bounded number of connections."""

import asyncio
import socket

from aiohttp import web

MAX_CONNECTIONS = 64


class Server:
    """When it is full, the oldest connection goes: slow clients cannot lock a quick one out."""

    def __init__(self, app: web.Application, listener: socket.socket) -> None:
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, lingering_time=0)
        self._listener = listener
        self._open: dict[asyncio.Transport, None] = {}  # the oldest first
        self._accepting = asyncio.create_task(self._accept())

    def stop_listening(self) -> None:
        self._accepting.cancel()
        if self._listener.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()

    async def close(self) -> None:
        self.stop_listening()
        await self._runner.cleanup()

    async def _accept(self) -> None:
        await self._runner.setup()
        loop, protocol = asyncio.get_running_loop(), self._runner.server
        assert protocol is not None
        self._listener.setblocking(False)
        while True:
            try:
                sock, _ = await loop.sock_accept(self._listener)
                transport, _ = await loop.connect_accepted_socket(protocol, sock)
            except OSError:
                await asyncio.sleep(0.1)  # out of descriptors, most likely
                continue
            self._open = {one: None for one in (*self._open, transport) if not one.is_closing()}
            if len(self._open) > MAX_CONNECTIONS:
                next(iter(self._open)).abort()
