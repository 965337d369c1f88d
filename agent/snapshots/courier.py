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

from pydantic import TypeAdapter

from elasticd.agent.cluster import codec
from elasticd.agent.cluster.client import Client
from elasticd.agent.cluster.line import FAILURES, Line
from elasticd.agent.core.record import Peer
from elasticd.agent.core.stock import Key
from elasticd.agent.offload import in_thread
from elasticd.agent.snapshots import blocks
from elasticd.agent.snapshots.vault import SLOW_S, Part, Slot, Vault

Ranges = Sequence[Sequence[int]]  # start and length

_SILENCE_S = 20.0
_TRANSFER_S = 24 * 3600.0  # the rate limit decides, as long as bytes keep coming
_PIECE_BYTES = 1 << 20
_MAX_LINES = 512
_YES, _NO = b"+", b"-"


@dataclass(frozen=True)
class _Request:
    caller: Peer
    key: Key
    rank: int
    put: Part | None = None
    ranges: tuple[tuple[int, int], ...] = ()  # to get


_REQUEST = TypeAdapter(_Request)


class Courier:
    def __init__(self, client: Client, vault: Vault) -> None:
        self._client = client
        self._vault = vault
        self._lines = asyncio.Semaphore(_MAX_LINES)
        client.peers.on_bulk = self._serve

    async def put(self, peer: Peer, slot: Slot, part: Part, rate: float) -> None:
        """Raises OSError, as does `get`."""
        request = _Request(self._client.me, part.key, part.rank, put=part)
        with self._vault.using(slot):
            async with self._call(peer) as line:
                line.send(json.dumps(request, default=codec.plain).encode())
                refusal = await asyncio.wait_for(line.receive(4096), SLOW_S)
                if refusal == _YES:
                    return  # it has that part already
                if refusal:
                    raise OSError(refusal.decode(errors="replace"))

                def send(sock: socket.socket) -> None:
                    _send(sock, slot.fd, [(0, blocks.sealed_size(part.size))], rate)
                    sock.settimeout(SLOW_S)
                    if sock.recv(1) != _YES:
                        raise OSError("it did not arrive whole")

                await _transfer(line.detach(_SILENCE_S), send)

    async def get(self, peer: Peer, key: Key, rank: int, ranges: Ranges, fd: int) -> None:
        """Puts each range where it lies in the original."""

        def receive(sock: socket.socket) -> None:
            if sock.recv(1) != _YES:
                raise OSError("it does not have that part")
            _receive(sock, fd, ranges)

        request = _Request(self._client.me, key, rank, ranges=tuple((a, b) for a, b in ranges))
        async with self._call(peer) as line:
            sock = line.detach(_SILENCE_S)
            line.send(json.dumps(request, default=codec.plain).encode())
            await _transfer(sock, receive)

    @contextlib.asynccontextmanager
    async def _call(self, peer: Peer) -> AsyncIterator[Line]:
        try:
            line = await self._client.peers.open_bulk(peer.address)
            with contextlib.closing(line.writer):
                yield line
        except FAILURES as error:
            raise OSError(f"{peer.name}: {error or type(error).__name__}") from None

    async def _serve(self, line: Line) -> None:
        data = await asyncio.wait_for(line.receive(codec.MAX_BYTES), _SILENCE_S)
        request, record = _REQUEST.validate_json(data), self._client.node.record
        if not (record and record.member(request.caller)):
            line.send(b"the sender is not a member of the job")
            return
        await asyncio.wait_for(self._lines.acquire(), _SILENCE_S)
        try:
            await (self._take(line, request.put) if request.put else self._give(line, request))
        finally:
            self._lines.release()

    async def _take(self, line: Line, part: Part) -> None:
        vault = self._vault
        if vault.find(part.key, part.rank):
            line.send(_YES)
            return
        try:
            if not (part.size > 0 and 0 <= part.rank < part.key.world_size):
                raise OSError("there can be no such part")
            slot = await vault.slot_for_replica(part.size)
        except OSError as error:
            line.send(str(error).encode())
            return

        def receive(sock: socket.socket) -> None:
            _receive(sock, slot.fd, [(0, blocks.sealed_size(part.size))])
            if not blocks.is_intact(slot.fd, part.size):
                raise OSError("a wrong checksum")

        with vault.using(slot), line.detach(_SILENCE_S) as sock:
            line.send(b"")
            await _transfer(sock.dup(), receive)
            if not vault.find(part.key, part.rank):
                slot.hold(part)
            sock.send(_YES)

    async def _give(self, line: Line, request: _Request) -> None:
        slot = self._vault.find(request.key, request.rank)
        end = blocks.sealed_size(slot.part.size) if slot and slot.part else 0
        if slot is None or not all(0 <= at <= at + length <= end for at, length in request.ranges):
            line.writer.write(_NO)
            return

        def send(sock: socket.socket) -> None:
            sock.sendall(_YES)
            _send(sock, slot.fd, request.ranges, float("inf"))

        with self._vault.using(slot):
            await _transfer(line.detach(_SILENCE_S), send)


async def _transfer(sock: socket.socket, work: Callable[[socket.socket], None]) -> None:
    """Takes the socket over. If this is cancelled, it ends the thread before the slot is reused."""

    def run() -> None:
        with sock:
            work(sock)

    thread = asyncio.ensure_future(in_thread(run, _TRANSFER_S, "carrying a snapshot"))
    try:
        await asyncio.shield(thread)
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(*FAILURES):
            await asyncio.wait_for(thread, 1)
        raise


def _send(sock: socket.socket, fd: int, ranges: Ranges, rate: float) -> None:
    began, sent = time.monotonic(), 0
    piece = int(max(4096, min(4 * _PIECE_BYTES, rate / 10)))
    with open(fd, "rb", buffering=0, closefd=False) as file:
        for start, length in ranges:
            for at in range(start, start + length, piece):
                time.sleep(max(0, began + sent / rate - time.monotonic()))
                sent += sock.sendfile(file, at, min(piece, start + length - at))


def _receive(sock: socket.socket, fd: int, ranges: Ranges) -> None:
    buffer = memoryview(bytearray(_PIECE_BYTES))
    for at, length in ranges:
        end = at + length
        while at < end:
            if not (count := sock.recv_into(buffer[: end - at])):
                raise OSError("the line was closed")
            at += os.pwrite(fd, buffer[:count], at)
