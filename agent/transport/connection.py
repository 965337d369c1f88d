"""One authenticated TCP connection between two agents.

Each side first sends a nonce. Every frame is then signed together with both nonces and its sequence
number, so that it cannot be forged or replayed. The first frame holds the sender's address.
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
_UINT32 = struct.Struct("!I")
_MAX_ADDRESS_BYTES = 512


class PeerConnection:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        signer: codec.MessageSigner,
    ) -> None:
        self._reader = reader
        self.writer = writer
        self._signer = signer
        self._local_nonce = secrets.token_bytes(_NONCE_BYTES)
        self._remote_nonce = b""
        self._frames_sent = 0
        self._frames_received = 0

    async def handshake(self, address: str) -> str:
        """Exchanges nonces and addresses. Returns the address of the other side."""
        self.writer.write(_PROTOCOL_HEADER + self._local_nonce)
        opening = await self._reader.readexactly(len(_PROTOCOL_HEADER) + _NONCE_BYTES)
        self._remote_nonce = opening.removeprefix(_PROTOCOL_HEADER)
        if len(self._remote_nonce) != _NONCE_BYTES or self._remote_nonce == self._local_nonce:
            raise ValueError("the other side is not an elasticd agent")
        self.send(address.encode())
        return (await self.receive(_MAX_ADDRESS_BYTES)).decode()

    def send(self, data: bytes) -> None:
        """Sends one frame, unless it is too large or the connection is closed or backed up."""
        transport = self.writer.transport
        if transport.is_closing():
            return
        if max(len(data), transport.get_write_buffer_size()) > codec.MAX_MESSAGE_BYTES:
            return
        context = self._local_nonce + self._remote_nonce + _UINT32.pack(self._frames_sent)
        self._frames_sent = (self._frames_sent + 1) % 2**32
        self.writer.write(_UINT32.pack(len(data)) + self._signer.sign(context, data) + data)

    async def receive(self, max_bytes: int) -> bytes:
        header = await self._reader.readexactly(_UINT32.size + codec.SIGNATURE_BYTES)
        (length,) = _UINT32.unpack_from(header)
        if length > max_bytes:
            raise ValueError(f"a frame of {length} bytes exceeds the limit of {max_bytes} bytes")
        data = await self._reader.readexactly(length)
        context = self._remote_nonce + self._local_nonce + _UINT32.pack(self._frames_received)
        self._frames_received = (self._frames_received + 1) % 2**32
        if not hmac.compare_digest(header[_UINT32.size :], self._signer.sign(context, data)):
            raise ValueError("a frame has the wrong signature")
        return data

    def detach(self, timeout_s: float) -> socket.socket:
        """Stops reading, and returns a blocking duplicate of the socket for use in a thread.

        The peer must not have sent anything since the last frame, because data that asyncio has
        already buffered is lost.
        """
        transport = self.writer.transport
        assert isinstance(transport, asyncio.Transport)
        transport.pause_reading()
        sock: socket.socket = self.writer.get_extra_info("socket").dup()
        sock.settimeout(timeout_s)
        return sock
