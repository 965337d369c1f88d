"""A file on shared storage that says where a c10d job is, and how it ended.

Its swap is not atomic between hosts, and need not be: nothing is decided by it.
"""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import xxhash

from elasticd.agent import net
from elasticd.agent.aio import run_in_thread
from elasticd.agent.files import open_private
from elasticd.agent.rendezvous.backend import BackendError, RendezvousBackend, VersionedValue
from elasticd.agent.transport.codec import MAX_MESSAGE_BYTES

T = TypeVar("T")

_TIMEOUT_S = 3.0


class FileBackend(RendezvousBackend):
    def __init__(self, path: Path) -> None:
        self.name = f"the discovery file {path}"
        self._path = path
        self._is_thread_running = False

    async def read(self) -> VersionedValue:
        return await self._call(self._read)

    async def compare_and_set(self, version: str, value: bytes) -> str | None:
        def write() -> str | None:
            if self._read().version != version:
                return None
            self._path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = self._path.with_name(f".{self._path.name}.{secrets.token_hex(4)}")
            try:
                with open(unfinished, "xb", opener=open_private) as file:
                    file.write(value)
                unfinished.replace(self._path)
            finally:
                unfinished.unlink(missing_ok=True)
            return xxhash.xxh3_128_hexdigest(value)

        return await self._call(write)

    def _read(self) -> VersionedValue:
        try:
            with self._path.open("rb") as file:
                value = file.read(2 * MAX_MESSAGE_BYTES)
        except FileNotFoundError:
            value = b""
        return (
            VersionedValue(value, xxhash.xxh3_128_hexdigest(value))
            if value
            else VersionedValue(None, "")
        )

    async def _call(self, function: Callable[[], T]) -> T:
        def run() -> T:
            try:
                return function()
            finally:
                self._is_thread_running = False

        try:
            if self._is_thread_running:  # one stuck thread is enough
                raise TimeoutError
            self._is_thread_running = True
            return await run_in_thread(run, _TIMEOUT_S, "the discovery file")
        except OSError as error:
            raise BackendError(f"cannot use {self.name} ({net.describe_error(error)})") from None
