"""Runs the core's requests to one store, and reports back in the order that things happened."""

import asyncio
import contextlib
from collections.abc import Callable

from elasticd.agent.aio import TaskSet
from elasticd.agent.core import events
from elasticd.agent.core.actions import CompareAndSet
from elasticd.agent.rendezvous.backend import (
    POLL_INTERVAL_S,
    BackendError,
    RendezvousBackend,
    VersionedValue,
)
from elasticd.agent.rendezvous.value_codec import BackendValueCodec
from elasticd.agent.transport.codec import MalformedError


class BackendWatcher:
    def __init__(
        self,
        index: int,
        store: RendezvousBackend,
        values: BackendValueCodec,
        emit: Callable[[events.Event], None],
    ) -> None:
        self._index = index
        self._backend = store
        self._codec = values
        self._emit = emit
        self._lock = asyncio.Lock()
        self._is_enabled = False
        self._watch_task: asyncio.Task[None] | None = None
        self._lease_task: asyncio.Task[None] | None = None
        self._tasks = TaskSet()
        self._last_read: tuple[VersionedValue, events.BackendRead] | None = None
        self.operation_count = 0

    def set_watching(self, on: bool) -> None:
        self._is_enabled = on
        if on and self._watch_task and not self._watch_task.done():
            self._tasks.spawn(self._read())  # the watch may be in the middle of a long wait
        elif on:
            self._watch_task = self._tasks.spawn(self._watch_loop())

    def compare_and_set(self, order: CompareAndSet) -> None:
        self._tasks.spawn(self._compare_and_set(order))

    def renew_lease(self, instance: str) -> None:
        if self._lease_task is None or self._lease_task.done():
            self._lease_task = self._tasks.spawn(self._renew_lease(instance))

    async def close(self) -> None:
        self._is_enabled = False
        await self._tasks.cancel()
        await self._backend.close()

    async def _watch_loop(self) -> None:
        while self._is_enabled:
            reached = await self._read()
            await (
                self._backend.wait_for_change()
                if reached and self._is_enabled
                else asyncio.sleep(POLL_INTERVAL_S)
            )

    async def _read(self) -> bool:
        async with self._lock:
            self.operation_count += 1
            try:
                self._emit(await self._decode(await self._backend.read()))
            except BackendError as error:
                self._emit(events.BackendFailed(self._index, str(error), error.is_permanent))
                return False
            return True

    async def _compare_and_set(self, order: CompareAndSet) -> None:
        async with self._lock:
            self.operation_count += 1
            version = None
            try:
                version = await self._backend.compare_and_set(
                    order.expected_version, self._codec.encode(order.announcement)
                )
            except BackendError as error:
                self._emit(events.BackendFailed(self._index, str(error), error.is_permanent))
                await asyncio.sleep(POLL_INTERVAL_S)  # a store may take reads and no writes
            self._emit(events.CompareAndSetDone(self._index, version))
        if version is None:
            await self._read()

    async def _renew_lease(self, instance: str) -> None:
        with contextlib.suppress(BackendError):  # the reads will say so
            self.operation_count += 1
            await self._backend.renew_lease(instance)

    async def _decode(self, reading: VersionedValue) -> events.BackendRead:
        if self._last_read is None or self._last_read[0] != reading:
            notice, problem = None, ""
            try:
                notice = None if reading.value is None else await self._codec.decode(reading.value)
            except MalformedError as error:
                problem = f"{self._backend.name} holds {error}"
            seen = events.BackendRead(
                self._index, reading.version, notice, problem, reading.lease_holder
            )
            self._last_read = (reading, seen)
        return self._last_read[1]
