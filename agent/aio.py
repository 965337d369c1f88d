"""Keeps whatever can block away from the event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_UNIX_OFFSET_S = time.time() - time.monotonic()


def unix_time(monotonic: float | None = None) -> float:
    """Unix seconds that do not step when the wall clock is set."""
    return _UNIX_OFFSET_S + (time.monotonic() if monotonic is None else monotonic)


async def run_in_thread(function: Callable[[], T], timeout_s: float, what: str) -> T:
    """Unlike an executor's, the thread is a daemon: one that is stuck does not block the exit."""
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
    if not event.is_set():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(event.wait(), timeout_s)
    return event.is_set()


class TaskSet(set[asyncio.Task[Any]]):
    """Those that are running. The loop itself does not keep a task alive."""

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task

    async def cancel(self) -> None:
        for task in self:
            task.cancel()
        await asyncio.gather(*self, return_exceptions=True)
