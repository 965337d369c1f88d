"""Carries snapshots between agents: whole parts as replicas, and ranges for a restore.

A signed request opens a line of its own, and the bytes follow from a thread. They are never
interpreted here, and whoever uses them checks them against their checksums.
"""

import asyncio
import contextlib
import json
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

import msgspec

from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.model.cluster_state import Peer
from elasticd.agent.core.model.snapshots import SnapshotKey
from elasticd.agent.rendezvous.client import RendezvousClient
from elasticd.agent.snapshots import checksums
from elasticd.agent.snapshots.buffer_pool import IO_TIMEOUT_S, Buffer, BufferPool, SnapshotShard
from elasticd.agent.transport import codec
from elasticd.agent.transport.connection import CONNECTION_ERRORS, PeerConnection

Ranges = Sequence[Sequence[int]]  # start and length

_IDLE_TIMEOUT_S = 20.0
_TRANSFER_TIMEOUT_S = 24 * 3600.0  # the rate limit decides, as long as bytes keep coming
_CHUNK_BYTES = 1 << 20
_MAX_CONNECTIONS = 512
_YES, _NO = b"+", b"-"


@dataclass(frozen=True)
class _TransferRequest:
    caller: Peer
    key: SnapshotKey
    rank: int
    put: SnapshotShard | None = None
    ranges: tuple[tuple[int, int], ...] = ()  # to get


class SnapshotTransfer:
    def __init__(self, client: RendezvousClient, vault: BufferPool) -> None:
        self._client = client
        self._buffer_pool = vault
        self._connection_limit = asyncio.Semaphore(_MAX_CONNECTIONS)
        client.transport.on_bulk_connection = self._handle_connection

    async def send_replica(
        self, peer: Peer, slot: Buffer, part: SnapshotShard, rate: float
    ) -> None:
        """Raises OSError, as does `get`."""
        request = _TransferRequest(self._client.me, part.key, part.rank, put=part)
        with self._buffer_pool.reference(slot):
            async with self._connect(peer) as line:
                line.send(json.dumps(msgspec.to_builtins(request)).encode())
                refusal = await asyncio.wait_for(line.receive(4096), IO_TIMEOUT_S)
                if refusal == _YES:
                    return  # it has that part already
                if refusal:
                    raise OSError(refusal.decode(errors="replace"))

                def send(sock: socket.socket) -> None:
                    _send_ranges(
                        sock, slot.fd, [(0, checksums.size_with_checksums(part.size))], rate
                    )
                    sock.settimeout(IO_TIMEOUT_S)
                    if sock.recv(1) != _YES:
                        raise OSError("it did not arrive whole")

                await _run_in_thread(line.detach(_IDLE_TIMEOUT_S), send)

    async def fetch_ranges(
        self, peer: Peer, key: SnapshotKey, rank: int, ranges: Ranges, fd: int
    ) -> None:
        """Puts each range where it lies in the original."""

        def receive(sock: socket.socket) -> None:
            if sock.recv(1) != _YES:
                raise OSError("it does not have that part")
            _receive_ranges(sock, fd, ranges)

        request = _TransferRequest(
            self._client.me, key, rank, ranges=tuple((a, b) for a, b in ranges)
        )
        async with self._connect(peer) as line:
            sock = line.detach(_IDLE_TIMEOUT_S)
            line.send(json.dumps(msgspec.to_builtins(request)).encode())
            await _run_in_thread(sock, receive)

    @contextlib.asynccontextmanager
    async def _connect(self, peer: Peer) -> AsyncIterator[PeerConnection]:
        try:
            line = await self._client.transport.open_bulk_connection(peer.address)
            with contextlib.closing(line.writer):
                yield line
        except CONNECTION_ERRORS as error:
            raise OSError(f"{peer.name}: {error or type(error).__name__}") from None

    async def _handle_connection(self, line: PeerConnection) -> None:
        data = await asyncio.wait_for(line.receive(codec.MAX_MESSAGE_BYTES), _IDLE_TIMEOUT_S)
        request, record = (
            msgspec.convert(json.loads(data), _TransferRequest),
            self._client.node.cluster_state,
        )
        if not (record and record.find_member(request.caller)):
            line.send(b"the sender is not a member of the job")
            return
        await asyncio.wait_for(self._connection_limit.acquire(), _IDLE_TIMEOUT_S)
        try:
            await (
                self._receive_replica(line, request.put)
                if request.put
                else self._serve_ranges(line, request)
            )
        finally:
            self._connection_limit.release()

    async def _receive_replica(self, line: PeerConnection, part: SnapshotShard) -> None:
        vault = self._buffer_pool
        if vault.find(part.key, part.rank):
            line.send(_YES)
            return
        try:
            if not (part.size > 0 and 0 <= part.rank < part.key.world_size):
                raise OSError("there can be no such part")
            slot = await vault.get_replica_buffer(part.size)
        except OSError as error:
            line.send(str(error).encode())
            return

        def receive(sock: socket.socket) -> None:
            _receive_ranges(sock, slot.fd, [(0, checksums.size_with_checksums(part.size))])
            if not checksums.is_intact(slot.fd, part.size):
                raise OSError("a wrong checksum")

        with vault.reference(slot), line.detach(_IDLE_TIMEOUT_S) as sock:
            line.send(b"")
            await _run_in_thread(sock.dup(), receive)
            if not vault.find(part.key, part.rank):
                slot.set_shard(part)
            sock.send(_YES)

    async def _serve_ranges(self, line: PeerConnection, request: _TransferRequest) -> None:
        slot = self._buffer_pool.find(request.key, request.rank)
        end = checksums.size_with_checksums(slot.shard.size) if slot and slot.shard else 0
        if slot is None or not all(0 <= at <= at + length <= end for at, length in request.ranges):
            line.writer.write(_NO)
            return

        def send(sock: socket.socket) -> None:
            sock.sendall(_YES)
            _send_ranges(sock, slot.fd, request.ranges, float("inf"))

        with self._buffer_pool.reference(slot):
            await _run_in_thread(line.detach(_IDLE_TIMEOUT_S), send)


async def _run_in_thread(sock: socket.socket, work: Callable[[socket.socket], None]) -> None:
    """Takes the socket over. If this is cancelled, it ends the thread before the slot is reused."""

    def run() -> None:
        with sock:
            work(sock)

    thread = asyncio.ensure_future(run_in_thread(run, _TRANSFER_TIMEOUT_S, "carrying a snapshot"))
    try:
        await asyncio.shield(thread)
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(*CONNECTION_ERRORS):
            await asyncio.wait_for(thread, 1)
        raise


def _send_ranges(sock: socket.socket, fd: int, ranges: Ranges, rate: float) -> None:
    began, sent = time.monotonic(), 0
    piece = int(max(4096, min(4 * _CHUNK_BYTES, rate / 10)))
    with open(fd, "rb", buffering=0, closefd=False) as file:
        for start, length in ranges:
            for at in range(start, start + length, piece):
                time.sleep(max(0, began + sent / rate - time.monotonic()))
                sent += sock.sendfile(file, at, min(piece, start + length - at))


def _receive_ranges(sock: socket.socket, fd: int, ranges: Ranges) -> None:
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    for at, length in ranges:
        end = at + length
        while at < end:
            if not (count := sock.recv_into(buffer[: end - at])):
                raise OSError("the line was closed")
            at += os.pwrite(fd, buffer[:count], at)
