"""The c10d rendezvous backend: a minimal client for torch's TCPStore.

torch's own client would load torch into the agent, and cannot be cancelled or given a short
deadline. The requests used here have not changed since torch added the validation handshake.
"""

import asyncio
import os
import struct
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import xxhash

from elasticd.agent import net
from elasticd.agent.rendezvous.backends.base import BackendError, RendezvousBackend, VersionedValue
from elasticd.agent.spec import Endpoint
from elasticd.agent.transport.codec import MAX_MESSAGE_BYTES

T = TypeVar("T")

# TCPStore's request types.
_VALIDATE = b"\x00"
_SET = b"\x01"
_COMPARE_SET = b"\x02"
_GET = b"\x03"
_CHECK = b"\x05"

_MAGIC = struct.pack("=I", 0x3C85F7CE)
_SIZE = struct.Struct("=Q")
_KEY_EXISTS = b"\0"
_TIMEOUT_S = 3.0
# A request that times out keeps its connection for this long. The server does a reverse DNS lookup
# for each new connection, and serves nobody meanwhile. With a slow DNS, clients that reconnected
# after every timeout would keep it from ever catching up.
_DISCONNECT_AFTER_S = 30.0
# Returned instead of a value that is too large to read.
_OVERSIZED = b"oversized"


class C10dBackend(RendezvousBackend):
    def __init__(self, endpoint: Endpoint, job_id: str) -> None:
        self.name = f"the c10d store at {net.join_address(*endpoint)}"
        self._endpoint = endpoint
        # torch's client puts a slash before every key too.
        self._key = _length_prefixed(b"/elasticd/" + os.fsencode(job_id))
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._exchange: asyncio.Task[Any] | None = None
        # TCPStore compares values and has no versions. A version is the hash of this value.
        self._last_value = b""

    async def get_state(self) -> VersionedValue:
        value = await self._call(self._get)
        self._last_value = value or b""
        return VersionedValue(value, _version_of(value))

    async def set_state(self, value: bytes, expected_version: str) -> str | None:
        if expected_version and expected_version != _version_of(self._last_value):
            return None
        expected_value = self._last_value if expected_version else b""
        if not await self._call(lambda: self._compare_and_set(expected_value, value)):
            return None
        self._last_value = value
        return _version_of(value)

    async def close(self) -> None:
        if self._exchange:
            self._exchange.cancel()
        self._disconnect()

    def _disconnect(self) -> None:
        if self._streams:
            _, writer = self._streams
            writer.close()
        self._streams = None

    async def _get(self) -> bytes | None:
        reader = await self._send_request(_CHECK + _SIZE.pack(1) + self._key)
        if await reader.readexactly(1) != _KEY_EXISTS:
            return None
        reader = await self._send_request(_GET + self._key)
        return await self._read_value(reader)

    async def _compare_and_set(self, old: bytes, new: bytes) -> bool:
        if old == _OVERSIZED:  # the stored value was never read, so it cannot be compared
            await self._send_request(_SET + self._key + _length_prefixed(new))
            return await self._get() == new
        request = _COMPARE_SET + self._key + _length_prefixed(old) + _length_prefixed(new)
        reader = await self._send_request(request)
        return await self._read_value(reader) == new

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
        """Runs one exchange after the previous one. A timeout leaves the exchange running."""
        if self._exchange:
            await self._wait_for(self._exchange)
        self._exchange = task = asyncio.create_task(self._run_exchange(exchange))
        await self._wait_for(task)
        result = task.result()
        if not isinstance(result, Exception):
            return result
        cause = "connection closed" if isinstance(result, EOFError) else net.describe_error(result)
        raise BackendError(
            f"cannot reach {self.name} ({cause})",
            is_refused=isinstance(result, ConnectionRefusedError),
        )

    async def _wait_for(self, task: asyncio.Task[Any]) -> None:
        await asyncio.wait([task], timeout=_TIMEOUT_S)
        if not task.done():
            raise BackendError(f"cannot reach {self.name} (no answer)")

    async def _run_exchange(self, exchange: Callable[[], Awaitable[T]]) -> T | Exception:
        """Returns errors instead of raising them, because the caller may have stopped waiting."""

        async def catch(work: Callable[[], Awaitable[T | Exception]]) -> T | Exception:
            try:
                return await work()
            except (OSError, EOFError, asyncio.TimeoutError) as error:
                self._disconnect()
                return error

        # The inner `catch` is for an error raised while `wait_for` is being cancelled. Nothing
        # would retrieve that error, and asyncio would print its traceback.
        return await catch(lambda: asyncio.wait_for(catch(exchange), _DISCONNECT_AFTER_S))


def _length_prefixed(data: bytes) -> bytes:
    return _SIZE.pack(len(data)) + data


def _version_of(value: bytes | None) -> str:
    return "" if value is None else xxhash.xxh3_128_hexdigest(value)
