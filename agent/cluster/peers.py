"""Carries messages between agents over TCP. It may drop any: the core says everything again."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from elasticd.agent.cluster import codec, network
from elasticd.agent.cluster.line import FAILURES, Line
from elasticd.agent.core.messages import Message
from elasticd.agent.offload import Tasks

_MAX_WAITING = 16
_MAX_STRANGERS = 4096
_REDIALS = 3
_BULK = "bulk"  # in place of an address, from a caller that wants a line of its own


class Peers:
    def __init__(
        self,
        address: str,
        seal: codec.Seal,
        timeout_s: float,
        on_message: Callable[[Message], None],
        on_refused: Callable[[str], None],
    ) -> None:
        self._address = address
        self._seal = seal
        self._timeout_s = timeout_s
        self._on_message = on_message
        self._on_refused = on_refused
        self._lines: dict[str, Line] = {}
        self._dialling: dict[str, deque[bytes]] = {}
        self._strangers = 0
        self._last: tuple[Message | None, bytes] = (None, b"")  # a broadcast is encoded once
        self._tasks = Tasks()
        self._server: asyncio.Server | None = None
        self._closed = False
        self.sent = 0
        self.on_bulk: Callable[[Line], Awaitable[None]] | None = None

    async def serve(self, listener: socket.socket) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._spawn(self._answer(reader, writer))

        self._server = await asyncio.start_server(accept, sock=listener, backlog=_MAX_STRANGERS)

    def send(self, address: str, message: Message) -> None:
        if self._last[0] is not message:
            self._last = (message, codec.encode(message))
        self.sent += 1
        if line := self._lines.get(address):
            line.send(self._last[1])
        else:
            self._call(address).append(self._last[1])

    async def open_bulk(self, address: str) -> Line:
        """A line to that agent's `on_bulk`, so that no beat waits behind a snapshot."""
        reader, writer = await network.dial(*network.split(address), self._timeout_s)
        return (await self._greet(reader, writer, _BULK))[0]

    async def close(self) -> None:
        self._closed = True
        if self._server:
            self._server.close()
        await self._tasks.cancel()

    def _call(self, address: str) -> deque[bytes]:
        if address not in self._dialling:
            self._dialling[address] = deque(maxlen=_MAX_WAITING)
            self._spawn(self._dial(address))
        return self._dialling[address]

    async def _dial(self, address: str) -> None:
        line = None
        for _ in range(_REDIALS):  # an agent that is dying may accept one last call
            try:
                streams = await network.dial(*network.split(address), min(2.0, self._timeout_s))
                line, _ = await self._greet(*streams, self._address)
            except (ConnectionResetError, BrokenPipeError, EOFError):
                continue
            except ConnectionRefusedError:
                self._on_refused(address)
            except FAILURES:
                pass
            break
        waiting = self._dialling.pop(address)
        if line:
            for data in waiting:
                line.send(data)
            await self._listen(line, address)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._strangers >= _MAX_STRANGERS:
            writer.close()
            return
        self._strangers += 1
        try:
            line, address = await self._greet(reader, writer, self._address)
        except FAILURES:
            return
        finally:
            self._strangers -= 1
        if address != _BULK:
            await self._listen(line, address)
            return
        with contextlib.closing(writer), contextlib.suppress(*FAILURES):
            if self.on_bulk:
                await self.on_bulk(line)

    async def _greet(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, caller: str
    ) -> tuple[Line, str]:
        try:
            # Or, after a partition, TCP would retry on the old connection at ever longer intervals.
            timeout_ms = min(int(self._timeout_s * 1000), 2**31 - 1)
            sock = writer.get_extra_info("socket")
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            line = Line(reader, writer, self._seal)
            return line, await asyncio.wait_for(line.greet(caller), self._timeout_s)
        except BaseException:
            writer.close()
            raise

    async def _listen(self, line: Line, address: str) -> None:
        self._lines[address] = line
        hung_up = False
        try:
            while not self._closed:
                self._on_message(codec.decode(await line.receive(codec.MAX_BYTES)))
        except FAILURES as error:
            hung_up = isinstance(error, EOFError | ConnectionError)
        finally:
            line.writer.close()
            in_use = self._lines.get(address) is line
            if in_use:
                del self._lines[address]
        if in_use and hung_up:
            with contextlib.suppress(ValueError):
                network.split(address)
                self._call(address)  # a refusal then shows that it has exited

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        if self._closed:
            work.close()
        else:
            self._tasks.spawn(work)
