"""Small asyncio helpers: deadlines, blocking calls, background tasks and request/reply matching."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import AsyncIterable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_UNIX_OFFSET_S = time.time() - time.monotonic()


def unix_time(monotonic: float | None = None) -> float:
    """Converts a `time.monotonic` reading (by default, the current one) to Unix seconds.

    Unlike `time.time`, the result does not jump when the wall clock is set.
    """
    return _UNIX_OFFSET_S + (time.monotonic() if monotonic is None else monotonic)


async def run_in_thread(function: Callable[[], T], timeout_s: float, what: str) -> T:
    """Runs a blocking function in a new thread, and raises TimeoutError if it takes too long.

    `what` describes the work, for the thread's name and the error. The thread is a daemon, unlike
    those of an executor, so a call that never returns does not keep the process from exiting.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=what, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(future), timeout_s)
    except asyncio.TimeoutError:
        raise TimeoutError(f"{what} took more than {timeout_s:.0f} s") from None


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> bool:
    """Waits until the event is set or the time is up, and returns whether it is set."""
    if not event.is_set():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(event.wait(), timeout_s)
    return event.is_set()


async def read_limited(blocks: AsyncIterable[bytes], max_bytes: int) -> bytes:
    """Joins the blocks of a response. Raises ValueError as soon as they exceed `max_bytes`."""
    body = bytearray()
    async for block in blocks:
        body += block
        if len(body) > max_bytes:
            raise ValueError("the response is too large")
    return bytes(body)


class PendingRequests(Generic[T]):
    """Matches replies to requests by id. Ids start at 1, so 0 can mean that nobody waits."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._replies: dict[int, asyncio.Future[T | None]] = {}

    async def request(self, send: Callable[[int], object], timeout_s: float) -> T | None:
        """Calls `send` with a new id, and returns the reply.

        Returns None if the time runs out or `abandon_all` is called first.
        """
        request_id = next(self._ids)
        reply = self._replies[request_id] = asyncio.get_running_loop().create_future()
        try:
            send(request_id)
            await asyncio.wait([reply], timeout=timeout_s)
        finally:
            self._replies.pop(request_id, None)
        return reply.result() if reply.done() else None

    def resolve(self, request_id: int, reply: T) -> None:
        """Delivers a reply. A late, repeated or unknown one is ignored."""
        if waiting := self._replies.pop(request_id, None):
            waiting.set_result(reply)

    def abandon_all(self) -> None:
        """Ends every wait without a reply, as when the other process has exited."""
        while self._replies:
            _, waiting = self._replies.popitem()
            waiting.set_result(None)


class TaskSet(set[asyncio.Task[Any]]):
    """Holds running tasks, to which the event loop itself keeps only weak references."""

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self.add(task)
        task.add_done_callback(self.discard)
        return task

    async def cancel(self) -> None:
        """Cancels every task, and waits until all have ended."""
        for task in self:
            task.cancel()
        await asyncio.gather(*self, return_exceptions=True)
