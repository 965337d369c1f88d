"""Runs the core's requests to one store, and reports back in the order that things happened."""

import asyncio
import contextlib
from collections.abc import Callable

from elasticd.agent.cluster.codec import Malformed
from elasticd.agent.cluster.store import POLL_S, Reading, Store, StoreError
from elasticd.agent.cluster.stored_value import StoredValue
from elasticd.agent.core import events
from elasticd.agent.core.actions import Swap
from elasticd.agent.offload import Tasks


class Watcher:
    def __init__(
        self,
        index: int,
        store: Store,
        values: StoredValue,
        emit: Callable[[events.Event], None],
    ) -> None:
        self._index = index
        self._store = store
        self._values = values
        self._emit = emit
        self._turn = asyncio.Lock()
        self._on = False
        self._watching: asyncio.Task[None] | None = None
        self._attending: asyncio.Task[None] | None = None
        self._tasks = Tasks()
        self._last: tuple[Reading, events.Seen] | None = None
        self.operations = 0

    def watch(self, on: bool) -> None:
        self._on = on
        if on and self._watching and not self._watching.done():
            self._tasks.spawn(self._read())  # the watch may be in the middle of a long wait
        elif on:
            self._watching = self._tasks.spawn(self._watch())

    def swap(self, order: Swap) -> None:
        self._tasks.spawn(self._swap(order))

    def attend(self, instance: str) -> None:
        if self._attending is None or self._attending.done():
            self._attending = self._tasks.spawn(self._attend(instance))

    async def close(self) -> None:
        self._on = False
        await self._tasks.cancel()
        await self._store.close()

    async def _watch(self) -> None:
        while self._on:
            reached = await self._read()
            await (self._store.wait() if reached and self._on else asyncio.sleep(POLL_S))

    async def _read(self) -> bool:
        async with self._turn:
            self.operations += 1
            try:
                self._emit(await self._interpret(await self._store.read()))
            except StoreError as error:
                self._emit(events.StoreFailed(self._index, str(error), error.final))
                return False
            return True

    async def _swap(self, order: Swap) -> None:
        async with self._turn:
            self.operations += 1
            version = None
            try:
                version = await self._store.swap(order.version, self._values.pack(order.notice))
            except StoreError as error:
                self._emit(events.StoreFailed(self._index, str(error), error.final))
                await asyncio.sleep(POLL_S)  # a store may take reads and no writes
            self._emit(events.Swapped(self._index, version))
        if version is None:
            await self._read()

    async def _attend(self, instance: str) -> None:
        with contextlib.suppress(StoreError):  # the reads will say so
            self.operations += 1
            await self._store.attend(instance)

    async def _interpret(self, reading: Reading) -> events.Seen:
        if self._last is None or self._last[0] != reading:
            notice, problem = None, ""
            try:
                notice = None if reading.value is None else await self._values.open(reading.value)
            except Malformed as error:
                problem = f"{self._store.name} holds {error}"
            seen = events.Seen(self._index, reading.version, notice, problem, reading.attendant)
            self._last = (reading, seen)
        return self._last[1]
