"""What the protocol needs of a store: one value for each job, with a compare-and-swap."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass

from elasticd.agent.aio import wait_for_event

POLL_INTERVAL_S = 0.25
WATCH_TIMEOUT_S = 5.0


class BackendError(Exception):
    """Names the store. A write that raises this may have happened all the same."""

    def __init__(self, reason: str, is_permanent: bool = False) -> None:
        super().__init__(reason)
        self.is_permanent = is_permanent  # trying again cannot help


@dataclass(frozen=True)
class VersionedValue:
    value: bytes | None
    version: str  # empty if there is no value
    lease_holder: str = ""


class RendezvousBackend(ABC):
    """Every call ends within a few seconds. `read` and `swap` are never called side by side."""

    name: str

    @abstractmethod
    async def read(self) -> VersionedValue: ...

    @abstractmethod
    async def compare_and_set(self, version: str, value: bytes) -> str | None:
        """Returns the new version, or None if the store no longer had that one."""

    async def wait_for_change(self) -> None:
        """Returns when there may be news since the last `read`."""
        await asyncio.sleep(POLL_INTERVAL_S)

    async def renew_lease(self, instance: str) -> None:  # noqa: B027 - only a deciding store has leases
        """Makes `instance` the attendant for a few seconds."""

    async def close(self) -> None:  # noqa: B027
        pass


class MemoryBackend(RendezvousBackend):
    """For a job of one node."""

    name = "memory"

    def __init__(self) -> None:
        self._value: bytes | None = None
        self._write_count = 0
        self._changed = asyncio.Event()

    async def read(self) -> VersionedValue:
        self._changed.clear()
        return VersionedValue(self._value, str(self._write_count or ""))

    async def compare_and_set(self, version: str, value: bytes) -> str | None:
        if version != str(self._write_count or ""):
            return None
        self._value = value
        self._write_count += 1
        self._changed.set()
        return str(self._write_count)

    async def wait_for_change(self) -> None:
        await wait_for_event(self._changed, WATCH_TIMEOUT_S)
