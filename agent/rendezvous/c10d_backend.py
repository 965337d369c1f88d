"""A client of torch's TCPStore.

torch's own client would load torch into the agent, and cannot be cancelled or given a short
deadline. The requests used here have kept their numbers and form since the handshake was added.
"""

import asyncio
import os
import struct
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import xxhash

from elasticd.agent import net
from elasticd.agent.rendezvous.backend import BackendError, RendezvousBackend, VersionedValue
from elasticd.agent.spec import Endpoint
from elasticd.agent.transport.codec import MAX_MESSAGE_BYTES

T = TypeVar("T")

_VALIDATE, _SET, _COMPARE_SET, _GET, _CHECK = (bytes([number]) for number in (0, 1, 2, 3, 5))
_MAGIC = struct.pack("=I", 0x3C85F7CE)
_SIZE = struct.Struct("=Q")
_READY = b"\0"
_TIMEOUT_S = 3.0
# The server looks up each new caller's name, and serves nobody meanwhile. With a slow DNS, callers
# who hung up and dialled again at each timeout would keep it from ever catching up.
_DISCONNECT_AFTER_S = 30.0
_OVERSIZED = b"oversized"


def _length_prefixed(data: bytes) -> bytes:
    return _SIZE.pack(len(data)) + data


class C10dBackend(RendezvousBackend):
    def __init__(self, endpoint: Endpoint, job_id: str) -> None:
        self.name = f"the c10d store at {net.join_address(*endpoint)}"
        self._endpoint = endpoint
        self._key = _length_prefixed(
            b"/elasticd/" + os.fsencode(job_id)
        )  # torch's client adds the slash
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._exchange: asyncio.Task[Any] | None = None
        self._last_value = b""  # the store compares values, so a version stands for this one

    async def read(self) -> VersionedValue:
        value = await self._call(self._read)
        self._last_value = value or b""
        return VersionedValue(value, _version_of(value))

    async def compare_and_set(self, version: str, value: bytes) -> str | None:
        if version and version != _version_of(self._last_value):
            return None
        if not await self._call(
            lambda: self._compare_and_set(self._last_value if version else b"", value)
        ):
            return None
        self._last_value = value
        return _version_of(value)

    async def close(self) -> None:
        if self._exchange:
            self._exchange.cancel()
        self._disconnect()

    def _disconnect(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None

    async def _read(self) -> bytes | None:
        if (
            await (await self._send_request(_CHECK + _SIZE.pack(1) + self._key)).readexactly(1)
            != _READY
        ):
            return None
        return await self._read_value(await self._send_request(_GET + self._key))

    async def _compare_and_set(self, old: bytes, new: bytes) -> bool:
        if old == _OVERSIZED:  # it was never read, so it cannot be compared
            await self._send_request(_SET + self._key + _length_prefixed(new))
            return await self._read() == new
        answer = await self._send_request(
            _COMPARE_SET + self._key + _length_prefixed(old) + _length_prefixed(new)
        )
        return await self._read_value(answer) == new

    async def _read_value(self, reader: asyncio.StreamReader) -> bytes:
        (size,) = _SIZE.unpack(await reader.readexactly(_SIZE.size))
        if size > MAX_MESSAGE_BYTES:
            self._disconnect()
            return _OVERSIZED
        return await reader.readexactly(size)

    async def _send_request(self, request: bytes) -> asyncio.StreamReader:
        if self._streams is None:
            self._streams = await net.connect(*self._endpoint, _TIMEOUT_S)
            request = _VALIDATE + _MAGIC + request
        reader, writer = self._streams
        writer.write(request)
        return reader

    async def _call(self, exchange: Callable[[], Awaitable[T]]) -> T:
        why = "no answer"
        if not (self._exchange and (await asyncio.wait([self._exchange], timeout=_TIMEOUT_S))[1]):
            self._exchange = task = asyncio.create_task(self._run_exchange(exchange))
            await asyncio.wait([task], timeout=_TIMEOUT_S)
            if task.done():
                if not isinstance(result := task.result(), Exception):
                    return result
                why = "it hung up" if isinstance(result, EOFError) else net.describe_error(result)
        raise BackendError(f"cannot reach {self.name} ({why})")

    async def _run_exchange(self, exchange: Callable[[], Awaitable[T]]) -> T | Exception:
        async def outcome(work: Callable[[], Awaitable[T | Exception]]) -> T | Exception:
            try:
                return await work()
            except (OSError, EOFError, asyncio.TimeoutError) as error:
                self._disconnect()
                return error

        # Also within, since `wait_for` leaves an error lying that comes while it is cancelled.
        return await outcome(lambda: asyncio.wait_for(outcome(exchange), _DISCONNECT_AFTER_S))


def _version_of(value: bytes | None) -> str:
    return "" if value is None else xxhash.xxh3_128_hexdigest(value)
