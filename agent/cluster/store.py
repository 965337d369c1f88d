"""What the protocol needs of a store: one value for each job, with a compare-and-swap."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass

from elasticd.agent.offload import happens

POLL_S = 0.25
WAIT_S = 5.0


class StoreError(Exception):
    """Names the store. A write that raises this may have happened all the same."""

    def __init__(self, reason: str, final: bool = False) -> None:
        super().__init__(reason)
        self.final = final  # trying again cannot help


@dataclass(frozen=True)
class Reading:
    value: bytes | None
    version: str  # empty if there is no value
    attendant: str = ""


class Store(ABC):
    """Every call ends within a few seconds. `read` and `swap` are never called side by side."""

    name: str

    @abstractmethod
    async def read(self) -> Reading: ...

    @abstractmethod
    async def swap(self, version: str, value: bytes) -> str | None:
        """Returns the new version, or None if the store no longer had that one."""

    async def wait(self) -> None:
        """Returns when there may be news since the last `read`."""
        await asyncio.sleep(POLL_S)

    async def attend(self, instance: str) -> None:  # noqa: B027 - only a deciding store has leases
        """Makes `instance` the attendant for a few seconds."""

    async def close(self) -> None:  # noqa: B027
        pass


class MemoryStore(Store):
    """For a job of one node."""

    name = "memory"

    def __init__(self) -> None:
        self._value: bytes | None = None
        self._writes = 0
        self._changed = asyncio.Event()

    async def read(self) -> Reading:
        self._changed.clear()
        return Reading(self._value, str(self._writes or ""))

    async def swap(self, version: str, value: bytes) -> str | None:
        if version != str(self._writes or ""):
            return None
        self._value = value
        self._writes += 1
        self._changed.set()
        return str(self._writes)

    async def wait(self) -> None:
        await happens(self._changed, WAIT_S)
