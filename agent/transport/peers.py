"""Carries messages between agents over TCP. It may drop any: the core says everything again."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from elasticd.agent import net
from elasticd.agent.aio import TaskSet
from elasticd.agent.core.messages import PeerMessage
from elasticd.agent.transport import codec
from elasticd.agent.transport.connection import CONNECTION_ERRORS, PeerConnection

_MAX_QUEUED_MESSAGES = 16
_MAX_PENDING_HANDSHAKES = 4096
_CONNECT_ATTEMPTS = 3
_BULK = "bulk"  # in place of an address, from a caller that wants a line of its own


class PeerTransport:
    def __init__(
        self,
        address: str,
        seal: codec.MessageSigner,
        timeout_s: float,
        on_message: Callable[[PeerMessage], None],
        on_refused: Callable[[str], None],
    ) -> None:
        self._address = address
        self._signer = seal
        self._timeout_s = timeout_s
        self._on_message = on_message
        self._on_refused = on_refused
        self._connections: dict[str, PeerConnection] = {}
        self._connecting: dict[str, deque[bytes]] = {}
        self._pending_handshakes = 0
        self._last_encoded: tuple[PeerMessage | None, bytes] = (
            None,
            b"",
        )  # a broadcast is encoded once
        self._tasks = TaskSet()
        self._server: asyncio.Server | None = None
        self._is_closed = False
        self.sent_count = 0
        self.on_bulk_connection: Callable[[PeerConnection], Awaitable[None]] | None = None

    async def serve(self, listener: socket.socket) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._spawn(self._accept(reader, writer))

        self._server = await asyncio.start_server(
            accept, sock=listener, backlog=_MAX_PENDING_HANDSHAKES
        )

    def send(self, address: str, message: PeerMessage) -> None:
        if self._last_encoded[0] is not message:
            self._last_encoded = (message, codec.encode(message))
        self.sent_count += 1
        if line := self._connections.get(address):
            line.send(self._last_encoded[1])
        else:
            self._start_connecting(address).append(self._last_encoded[1])

    async def open_bulk_connection(self, address: str) -> PeerConnection:
        """A line to that agent's `on_bulk`, so that no beat waits behind a snapshot."""
        reader, writer = await net.connect(*net.split_address(address), self._timeout_s)
        return (await self._handshake(reader, writer, _BULK))[0]

    async def close(self) -> None:
        self._is_closed = True
        if self._server:
            self._server.close()
        await self._tasks.cancel()

    def _start_connecting(self, address: str) -> deque[bytes]:
        if address not in self._connecting:
            self._connecting[address] = deque(maxlen=_MAX_QUEUED_MESSAGES)
            self._spawn(self._connect(address))
        return self._connecting[address]

    async def _connect(self, address: str) -> None:
        line = None
        for _ in range(_CONNECT_ATTEMPTS):  # an agent that is dying may accept one last call
            try:
                streams = await net.connect(*net.split_address(address), min(2.0, self._timeout_s))
                line, _ = await self._handshake(*streams, self._address)
            except (ConnectionResetError, BrokenPipeError, EOFError):
                continue
            except ConnectionRefusedError:
                self._on_refused(address)
            except CONNECTION_ERRORS:
                pass
            break
        waiting = self._connecting.pop(address)
        if line:
            for data in waiting:
                line.send(data)
            await self._receive_loop(line, address)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._pending_handshakes >= _MAX_PENDING_HANDSHAKES:
            writer.close()
            return
        self._pending_handshakes += 1
        try:
            line, address = await self._handshake(reader, writer, self._address)
        except CONNECTION_ERRORS:
            return
        finally:
            self._pending_handshakes -= 1
        if address != _BULK:
            await self._receive_loop(line, address)
            return
        with contextlib.closing(writer), contextlib.suppress(*CONNECTION_ERRORS):
            if self.on_bulk_connection:
                await self.on_bulk_connection(line)

    async def _handshake(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, caller: str
    ) -> tuple[PeerConnection, str]:
        try:
            # Or, after a partition, TCP would retry on the old connection at ever longer intervals.
            timeout_ms = min(int(self._timeout_s * 1000), 2**31 - 1)
            sock = writer.get_extra_info("socket")
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            line = PeerConnection(reader, writer, self._signer)
            return line, await asyncio.wait_for(line.handshake(caller), self._timeout_s)
        except BaseException:
            writer.close()
            raise

    async def _receive_loop(self, line: PeerConnection, address: str) -> None:
        self._connections[address] = line
        hung_up = False
        try:
            while not self._is_closed:
                self._on_message(codec.decode(await line.receive(codec.MAX_MESSAGE_BYTES)))
        except CONNECTION_ERRORS as error:
            hung_up = isinstance(error, EOFError | ConnectionError)
        finally:
            line.writer.close()
            in_use = self._connections.get(address) is line
            if in_use:
                del self._connections[address]
        if in_use and hung_up:
            with contextlib.suppress(ValueError):
                net.split_address(address)
                self._start_connecting(address)  # a refusal then shows that it has exited

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        if self._is_closed:
            work.close()
        else:
            self._tasks.spawn(work)
