"""One TCP connection between two agents.

Each side opens with a nonce. Every frame is then signed together with both nonces and its number,
so it can be neither forged nor replayed. The first frame says who is calling.
"""

import asyncio
import hmac
import secrets
import socket
import struct

from elasticd.agent.transport import codec

CONNECTION_ERRORS = (OSError, EOFError, ValueError, asyncio.TimeoutError)
_PROTOCOL_HEADER = b"elasticd-peer-1\n"
_NONCE_BYTES = 16
_LENGTH = struct.Struct("!I")
_MAX_ADDRESS_BYTES = 512


class PeerConnection:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seal: codec.MessageSigner
    ) -> None:
        self._reader, self.writer, self._signer = reader, writer, seal
        self._local_nonce, self._remote_nonce = secrets.token_bytes(_NONCE_BYTES), b""
        self._frames_sent = self._frames_received = 0

    async def handshake(self, address: str) -> str:
        self.writer.write(_PROTOCOL_HEADER + self._local_nonce)
        opening = await self._reader.readexactly(len(_PROTOCOL_HEADER) + _NONCE_BYTES)
        self._remote_nonce = opening.removeprefix(_PROTOCOL_HEADER)
        if len(self._remote_nonce) != _NONCE_BYTES or self._remote_nonce == self._local_nonce:
            raise ValueError("not an agent")
        self.send(address.encode())
        return (await self.receive(_MAX_ADDRESS_BYTES)).decode()

    def send(self, data: bytes) -> None:
        transport = self.writer.transport
        if (
            transport.is_closing()
            or max(len(data), transport.get_write_buffer_size()) > codec.MAX_MESSAGE_BYTES
        ):
            return
        signature = self._signer.sign(
            self._local_nonce + self._remote_nonce + _LENGTH.pack(self._frames_sent), data
        )
        self._frames_sent = (self._frames_sent + 1) % 2**32
        self.writer.write(_LENGTH.pack(len(data)) + signature + data)

    async def receive(self, max_bytes: int) -> bytes:
        head = await self._reader.readexactly(_LENGTH.size + codec.SIGNATURE_BYTES)
        (length,) = _LENGTH.unpack_from(head)
        if length > max_bytes:
            raise ValueError("too long")
        data = await self._reader.readexactly(length)
        expected = self._signer.sign(
            self._remote_nonce + self._local_nonce + _LENGTH.pack(self._frames_received), data
        )
        self._frames_received = (self._frames_received + 1) % 2**32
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
