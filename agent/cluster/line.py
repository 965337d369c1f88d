"""One TCP connection between two agents.

Each side opens with a nonce. Every frame is then signed together with both nonces and its number,
so it can be neither forged nor replayed. The first frame says who is calling.
"""

import asyncio
import hmac
import secrets
import socket
import struct

from elasticd.agent.cluster import codec

FAILURES = (OSError, EOFError, ValueError, asyncio.TimeoutError)
_GREETING = b"elasticd-peer-1\n"
_NONCE_BYTES = 16
_LENGTH = struct.Struct("!I")
_MAX_ADDRESS_BYTES = 512


class Line:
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

    def detach(self, timeout_s: float) -> socket.socket:
        """For bulk data, from a thread. Nothing may have come since the last frame."""
        transport = self.writer.transport
        assert isinstance(transport, asyncio.Transport)
        transport.pause_reading()
        sock: socket.socket = self.writer.get_extra_info("socket").dup()
        sock.settimeout(timeout_s)
        return sock
