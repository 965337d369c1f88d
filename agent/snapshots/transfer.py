"""Transfers snapshot bytes between agents: entire shards as replicas, and ranges for a restore.

Each transfer opens its own connection with a signed request. A thread then sends the raw bytes.
This module never interprets them, and their receiver verifies them against their checksums.
"""

import asyncio
import contextlib
import json
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence

import msgspec
from msgspec import Struct

from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.model.cluster_state import Peer
from elasticd.agent.core.model.snapshots import SnapshotKey
from elasticd.agent.rendezvous.client import RendezvousClient
from elasticd.agent.snapshots import checksums
from elasticd.agent.snapshots.buffer_pool import IO_TIMEOUT_S, Buffer, BufferPool, SnapshotShard
from elasticd.agent.transport import codec
from elasticd.agent.transport.connection import CONNECTION_ERRORS, PeerConnection

Ranges = Sequence[Sequence[int]]  # each is a start and a length

_IDLE_TIMEOUT_S = 20.0
_TRANSFER_TIMEOUT_S = 24 * 3600.0  # long, because the rate limit may be low
_CHUNK_BYTES = 1 << 20
_MAX_CONNECTIONS = 512
_MAX_REPLY_BYTES = 4096
_YES, _NO = b"+", b"-"


class _TransferRequest(Struct, frozen=True):
    caller: Peer
    key: SnapshotKey
    rank: int
    put: SnapshotShard | None = None  # the replica that the caller wants to send
    ranges: tuple[tuple[int, int], ...] = ()  # otherwise, the ranges that it wants to receive

    def encode(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self)).encode()


class SnapshotTransfer:
    def __init__(self, client: RendezvousClient, buffer_pool: BufferPool) -> None:
        self._client = client
        self._buffer_pool = buffer_pool
        self._connection_limit = asyncio.Semaphore(_MAX_CONNECTIONS)

    async def send_replica(
        self, peer: Peer, buffer: Buffer, shard: SnapshotShard, rate: float
    ) -> None:
        """Copies a shard to the peer at `rate` bytes a second. Raises OSError on failure."""

        def send(sock: socket.socket) -> None:
            _send_ranges(sock, buffer.fd, [(0, checksums.size_with_checksums(shard.size))], rate)
            sock.settimeout(IO_TIMEOUT_S)
            if sock.recv(1) != _YES:
                raise OSError("the replica did not arrive intact")

        request = _TransferRequest(self._client.me, shard.key, shard.rank, put=shard)
        with self._buffer_pool.reference(buffer):
            async with self._connect(peer) as connection:
                connection.send(request.encode())
                # The reply is empty to accept the replica, `_YES` if the peer has it, or an error.
                reply = await asyncio.wait_for(connection.receive(_MAX_REPLY_BYTES), IO_TIMEOUT_S)
                if reply == _YES:
                    return
                if reply:
                    raise OSError(reply.decode(errors="replace"))
                await _run_in_thread(connection.detach(_IDLE_TIMEOUT_S), send)

    async def fetch_ranges(
        self, peer: Peer, key: SnapshotKey, rank: int, ranges: Ranges, fd: int
    ) -> None:
        """Copies ranges of a peer's shard to the same offsets in `fd`. May raise OSError."""

        def receive(sock: socket.socket) -> None:
            if sock.recv(1) != _YES:
                raise OSError("the node does not hold that shard")
            _receive_ranges(sock, fd, ranges)

        pairs = tuple((start, length) for start, length in ranges)
        request = _TransferRequest(self._client.me, key, rank, ranges=pairs)
        async with self._connect(peer) as connection:
            sock = connection.detach(_IDLE_TIMEOUT_S)
            connection.send(request.encode())
            await _run_in_thread(sock, receive)

    async def handle_connection(self, connection: PeerConnection) -> None:
        """Serves one transfer that a peer has opened."""
        data = await asyncio.wait_for(connection.receive(codec.MAX_MESSAGE_BYTES), _IDLE_TIMEOUT_S)
        request = msgspec.convert(json.loads(data), _TransferRequest)
        cluster = self._client.cluster_state
        if not (cluster and cluster.find_member(request.caller)):
            connection.send(b"the sender is not a member of the job")
            return
        await asyncio.wait_for(self._connection_limit.acquire(), _IDLE_TIMEOUT_S)
        try:
            if request.put:
                await self._receive_replica(connection, request.put)
            else:
                await self._serve_ranges(connection, request)
        finally:
            self._connection_limit.release()

    @contextlib.asynccontextmanager
    async def _connect(self, peer: Peer) -> AsyncIterator[PeerConnection]:
        try:
            connection = await self._client.transport.open_bulk_connection(peer.address)
            with contextlib.closing(connection.writer):
                yield connection
        except CONNECTION_ERRORS as error:
            raise OSError(f"{peer.name}: {str(error) or type(error).__name__}") from None

    async def _receive_replica(self, connection: PeerConnection, shard: SnapshotShard) -> None:
        pool = self._buffer_pool
        if pool.find(shard.key, shard.rank):
            connection.send(_YES)
            return
        try:
            if not (shard.size > 0 and 0 <= shard.rank < shard.key.world_size):
                raise OSError(f"a shard cannot have rank {shard.rank} and {shard.size} bytes")
            buffer = await pool.get_replica_buffer(shard.size)
        except OSError as error:
            connection.send(str(error).encode())
            return

        def receive(sock: socket.socket) -> None:
            _receive_ranges(sock, buffer.fd, [(0, checksums.size_with_checksums(shard.size))])
            if not checksums.is_intact(buffer.fd, shard.size):
                raise OSError("the replica has a wrong checksum")

        with pool.reference(buffer), connection.detach(_IDLE_TIMEOUT_S) as sock:
            connection.send(b"")
            await _run_in_thread(sock.dup(), receive)
            if not pool.find(shard.key, shard.rank):
                buffer.set_shard(shard)
            sock.send(_YES)

    async def _serve_ranges(self, connection: PeerConnection, request: _TransferRequest) -> None:
        buffer = self._buffer_pool.find(request.key, request.rank)
        end = checksums.size_with_checksums(buffer.shard.size) if buffer and buffer.shard else 0
        are_in_bounds = all(0 <= start <= start + length <= end for start, length in request.ranges)
        if buffer is None or not are_in_bounds:
            connection.writer.write(_NO)
            return

        def send(sock: socket.socket) -> None:
            sock.sendall(_YES)
            _send_ranges(sock, buffer.fd, request.ranges, math.inf)

        with self._buffer_pool.reference(buffer):
            await _run_in_thread(connection.detach(_IDLE_TIMEOUT_S), send)


async def _run_in_thread(sock: socket.socket, work: Callable[[socket.socket], None]) -> None:
    """Runs `work` in a thread, and closes the socket afterward.

    If the task is canceled, the socket is shut down, so that the thread ends before its buffer is
    reused.
    """

    def run() -> None:
        with sock:
            work(sock)

    thread = asyncio.ensure_future(run_in_thread(run, _TRANSFER_TIMEOUT_S, "a snapshot transfer"))
    try:
        await asyncio.shield(thread)
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(*CONNECTION_ERRORS):
            await asyncio.wait_for(thread, 1)
        raise


def _send_ranges(sock: socket.socket, fd: int, ranges: Ranges, rate: float) -> None:
    began = time.monotonic()
    sent = 0
    chunk_bytes = int(max(4096, min(4 * _CHUNK_BYTES, rate / 10)))  # about 0.1 s at this rate
    with open(fd, "rb", buffering=0, closefd=False) as file:
        for start, length in ranges:
            end = start + length
            for offset in range(start, end, chunk_bytes):
                time.sleep(max(0, began + sent / rate - time.monotonic()))
                sent += sock.sendfile(file, offset, min(chunk_bytes, end - offset))


def _receive_ranges(sock: socket.socket, fd: int, ranges: Ranges) -> None:
    chunk = memoryview(bytearray(_CHUNK_BYTES))
    for offset, length in ranges:
        end = offset + length
        while offset < end:
            count = sock.recv_into(chunk[: end - offset])
            if not count:
                raise OSError("the connection was closed during the transfer")
            offset += os.pwrite(fd, chunk[:count], offset)
