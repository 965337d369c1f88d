"""Runs the core's requests to one rendezvous backend, and reports their results in order."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from elasticd.agent.aio import TaskSet
from elasticd.agent.core import events
from elasticd.agent.core.actions import CompareAndSet
from elasticd.agent.rendezvous.backends.base import (
    POLL_INTERVAL_S,
    BackendError,
    RendezvousBackend,
    VersionedValue,
)
from elasticd.agent.rendezvous.value_codec import BackendValueCodec
from elasticd.agent.transport.codec import MalformedError

_PERMANENT_RETRY_S = 2.0  # only an operator can fix such a failure


class BackendWatcher:
    def __init__(
        self,
        index: int,
        backend: RendezvousBackend,
        codec: BackendValueCodec,
        emit: Callable[[events.Event], None],
        on_answer: Callable[[RendezvousBackend], Awaitable[None]],
    ) -> None:
        """`on_answer` runs before each read is reported. It may raise BackendError."""
        self._index = index
        self._backend = backend
        self._codec = codec
        self._emit = emit
        self._on_answer = on_answer
        self._lock = asyncio.Lock()
        self._is_watching = False
        self._watch_task: asyncio.Task[None] | None = None
        self._lease_task: asyncio.Task[None] | None = None
        self._tasks = TaskSet()
        # The last value and its event, so that an unchanged value is not decoded again.
        self._last_read: tuple[VersionedValue, events.BackendRead] | None = None
        self.operation_count = 0

    def set_watching(self, enabled: bool) -> None:
        self._is_watching = enabled
        if not enabled:
            return
        if self._watch_task and not self._watch_task.done():
            self._tasks.spawn(self._read())  # the loop may be in the middle of a long wait
        else:
            self._watch_task = self._tasks.spawn(self._watch_loop())

    def compare_and_set(self, action: CompareAndSet) -> None:
        self._tasks.spawn(self._compare_and_set(action))

    def renew_lease(self, instance: str) -> None:
        if self._lease_task is None or self._lease_task.done():
            self._lease_task = self._tasks.spawn(self._renew_lease(instance))

    async def close(self) -> None:
        self._is_watching = False
        await self._tasks.cancel()
        await self._backend.close()

    async def _watch_loop(self) -> None:
        while self._is_watching:
            is_reachable = await self._read()
            if is_reachable and self._is_watching:
                await self._backend.wait_for_change()
            else:
                await asyncio.sleep(POLL_INTERVAL_S)

    async def _read(self) -> bool:
        """Reports the stored value to the core. Returns False if the backend failed."""
        async with self._lock:
            self.operation_count += 1
            try:
                stored = await self._backend.get_state()
                await self._on_answer(self._backend)
            except BackendError as error:
                self._report_failure(error)
                return False
            if self._last_read is None or self._last_read[0] != stored:
                self._last_read = (stored, await self._decode(stored))
            self._emit(self._last_read[1])
            return True

    async def _compare_and_set(self, action: CompareAndSet) -> None:
        async with self._lock:
            self.operation_count += 1
            value = self._codec.encode(action.announcement)
            try:
                version = await self._backend.set_state(value, action.expected_version)
            except BackendError as error:
                version = None
                self._report_failure(error)
                # A backend that accepts reads but fails writes would otherwise cause a busy loop.
                await asyncio.sleep(_PERMANENT_RETRY_S if error.is_permanent else POLL_INTERVAL_S)
            self._emit(events.CompareAndSetDone(self._index, version))
        if version is None:
            await self._read()

    async def _renew_lease(self, instance: str) -> None:
        with contextlib.suppress(BackendError):  # the next read reports a failing backend
            self.operation_count += 1
            await self._backend.renew_lease(instance)

    def _report_failure(self, error: BackendError) -> None:
        self._emit(events.BackendFailed(self._index, str(error), error.is_permanent))

    async def _decode(self, stored: VersionedValue) -> events.BackendRead:
        announcement = None
        problem = ""
        try:
            if stored.value is not None:
                announcement = await self._codec.decode(stored.value)
        except MalformedError as error:
            problem = f"{self._backend.name} holds {error}"
        return events.BackendRead(
            self._index, stored.version, announcement, problem, stored.lease_holder
        )
