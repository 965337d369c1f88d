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

from elasticd.agent.cluster import network
from elasticd.agent.cluster.codec import MAX_BYTES
from elasticd.agent.cluster.store import Reading, Store, StoreError
from elasticd.agent.spec import Endpoint

T = TypeVar("T")

_VALIDATE, _SET, _COMPARE_SET, _GET, _CHECK = (bytes([number]) for number in (0, 1, 2, 3, 5))
_MAGIC = struct.pack("=I", 0x3C85F7CE)
_SIZE = struct.Struct("=Q")
_READY = b"\0"
_TIMEOUT_S = 3.0
# The server looks up each new caller's name, and serves nobody meanwhile. With a slow DNS, callers
# who hung up and dialled again at each timeout would keep it from ever catching up.
_HANG_UP_S = 30.0
_OVERSIZED = b"oversized"


def _sized(data: bytes) -> bytes:
    return _SIZE.pack(len(data)) + data


class C10dStore(Store):
    def __init__(self, endpoint: Endpoint, job_id: str) -> None:
        self.name = f"the c10d store at {network.join(*endpoint)}"
        self._endpoint = endpoint
        self._key = _sized(b"/elasticd/" + os.fsencode(job_id))  # torch's client adds the slash
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._exchange: asyncio.Task[Any] | None = None
        self._known = b""  # the store compares values, so a version stands for this one

    async def read(self) -> Reading:
        value = await self._call(self._read)
        self._known = value or b""
        return Reading(value, _version(value))

    async def swap(self, version: str, value: bytes) -> str | None:
        if version and version != _version(self._known):
            return None
        if not await self._call(lambda: self._swap(self._known if version else b"", value)):
            return None
        self._known = value
        return _version(value)

    async def close(self) -> None:
        if self._exchange:
            self._exchange.cancel()
        self._hang_up()

    def _hang_up(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None

    async def _read(self) -> bytes | None:
        if await (await self._ask(_CHECK + _SIZE.pack(1) + self._key)).readexactly(1) != _READY:
            return None
        return await self._value(await self._ask(_GET + self._key))

    async def _swap(self, old: bytes, new: bytes) -> bool:
        if old == _OVERSIZED:  # it was never read, so it cannot be compared
            await self._ask(_SET + self._key + _sized(new))
            return await self._read() == new
        answer = await self._ask(_COMPARE_SET + self._key + _sized(old) + _sized(new))
        return await self._value(answer) == new

    async def _value(self, reader: asyncio.StreamReader) -> bytes:
        (size,) = _SIZE.unpack(await reader.readexactly(_SIZE.size))
        if size > MAX_BYTES:
            self._hang_up()
            return _OVERSIZED
        return await reader.readexactly(size)

    async def _ask(self, request: bytes) -> asyncio.StreamReader:
        if self._streams is None:
            self._streams = await network.dial(*self._endpoint, _TIMEOUT_S)
            request = _VALIDATE + _MAGIC + request
        reader, writer = self._streams
        writer.write(request)
        return reader

    async def _call(self, exchange: Callable[[], Awaitable[T]]) -> T:
        why = "no answer"
        if not (self._exchange and (await asyncio.wait([self._exchange], timeout=_TIMEOUT_S))[1]):
            self._exchange = task = asyncio.create_task(self._see_through(exchange))
            await asyncio.wait([task], timeout=_TIMEOUT_S)
            if task.done():
                if not isinstance(result := task.result(), Exception):
                    return result
                why = "it hung up" if isinstance(result, EOFError) else network.cause(result)
        raise StoreError(f"cannot reach {self.name} ({why})")

    async def _see_through(self, exchange: Callable[[], Awaitable[T]]) -> T | Exception:
        async def outcome(work: Callable[[], Awaitable[T | Exception]]) -> T | Exception:
            try:
                return await work()
            except (OSError, EOFError, asyncio.TimeoutError) as error:
                self._hang_up()
                return error

        # Also within, since `wait_for` leaves an error lying that comes while it is cancelled.
        return await outcome(lambda: asyncio.wait_for(outcome(exchange), _HANG_UP_S))


def _version(value: bytes | None) -> str:
    return "" if value is None else xxhash.xxh3_128_hexdigest(value)
