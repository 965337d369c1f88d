"""Carries messages between agents over TCP. It may drop any: the core says everything again.

Each side opens with a nonce. Every frame is then signed together with both nonces and its number,
so it can be neither forged nor replayed. The first frame is the sender's address.
"""

import asyncio
import contextlib
import hmac
import secrets
import socket
import struct
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from elasticd.agent.cluster import codec, network
from elasticd.agent.core.messages import Message

_GREETING = b"elasticd-peer-1\n"
_NONCE_BYTES = 16
_LENGTH = struct.Struct("!I")
_MAX_ADDRESS_BYTES = 512
_MAX_WAITING = 16
_MAX_STRANGERS = 4096
_REDIALS = 3
_FAILURES = (OSError, EOFError, ValueError, asyncio.TimeoutError)


class _Line:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seal: codec.Seal
    ) -> None:
        self._reader, self.writer, self._seal = reader, writer, seal
        self._ours, self._theirs = secrets.token_bytes(_NONCE_BYTES), b""
        self._sent = self._received = 0

    async def greet(self, address: str) -> str:
        self.writer.write(_GREETING + self._ours)
        opening = await self._reader.readexactly(len(_GREETING) + _NONCE_BYTES)
        self._theirs = opening.removeprefix(_GREETING)
        if len(self._theirs) != _NONCE_BYTES or self._theirs == self._ours:
            raise ValueError("not an agent")
        self.send(address.encode())
        return (await self.receive(_MAX_ADDRESS_BYTES)).decode()

    def send(self, data: bytes) -> None:
        transport = self.writer.transport
        if (
            transport.is_closing()
            or max(len(data), transport.get_write_buffer_size()) > codec.MAX_BYTES
        ):
            return
        signature = self._seal.sign(self._ours + self._theirs + _LENGTH.pack(self._sent), data)
        self._sent = (self._sent + 1) % 2**32
        self.writer.write(_LENGTH.pack(len(data)) + signature + data)

    async def receive(self, max_bytes: int) -> bytes:
        head = await self._reader.readexactly(_LENGTH.size + codec.SIGNATURE_BYTES)
        (length,) = _LENGTH.unpack_from(head)
        if length > max_bytes:
            raise ValueError("too long")
        data = await self._reader.readexactly(length)
        expected = self._seal.sign(self._theirs + self._ours + _LENGTH.pack(self._received), data)
        self._received = (self._received + 1) % 2**32
        if not hmac.compare_digest(head[_LENGTH.size :], expected):
            raise ValueError("a wrong signature")
        return data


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
        self._lines: dict[str, _Line] = {}
        self._dialling: dict[str, deque[bytes]] = {}
        self._strangers = 0
        self._last: tuple[Message | None, bytes] = (None, b"")  # a broadcast is encoded once
        self._tasks: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None
        self._closed = False
        self.sent = 0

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

    async def close(self) -> None:
        self._closed = True
        if self._server:
            self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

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
                line, _ = await self._greet(*streams)
            except (ConnectionResetError, BrokenPipeError, EOFError):
                continue
            except ConnectionRefusedError:
                self._on_refused(address)
            except _FAILURES:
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
            line, address = await self._greet(reader, writer)
        except _FAILURES:
            return
        finally:
            self._strangers -= 1
        await self._listen(line, address)

    async def _greet(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> tuple[_Line, str]:
        try:
            # Or, after a partition, TCP would retry on the old connection at ever longer intervals.
            timeout_ms = min(int(self._timeout_s * 1000), 2**31 - 1)
            sock = writer.get_extra_info("socket")
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            line = _Line(reader, writer, self._seal)
            return line, await asyncio.wait_for(line.greet(self._address), self._timeout_s)
        except BaseException:
            writer.close()
            raise

    async def _listen(self, line: _Line, address: str) -> None:
        self._lines[address] = line
        hung_up = False
        try:
            while not self._closed:
                self._on_message(codec.decode(await line.receive(codec.MAX_BYTES)))
        except _FAILURES as error:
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
            return
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
