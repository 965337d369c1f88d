"""Cuts the agent's last waits short, so that it exits before its platform kills it."""

import asyncio
import math
from collections.abc import Awaitable
from typing import TypeVar

from elasticd.agent.aio import unix_time

T = TypeVar("T")

# Work that is not stuck finishes within this time, so it gets that even after the deadline.
_MIN_WAIT_S = 0.2


class ExitTimer:
    """The deadline is unknown at first, and may be set or moved while something waits."""

    def __init__(self) -> None:
        self._exit_by = math.inf
        self._changed = asyncio.Event()

    def set_deadline(self, exit_by: float) -> None:
        self._exit_by = exit_by
        self._changed.set()
        self._changed = asyncio.Event()

    def limit(self, timeout_s: float) -> float:
        """Returns the timeout, or the time until the deadline if that is shorter."""
        return min(timeout_s, max(0, self._exit_by - unix_time()) + _MIN_WAIT_S)

    async def run(self, work: Awaitable[T]) -> T | None:
        """Returns the work's result, or cancels the work at the deadline and returns None."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                changed = asyncio.create_task(self._changed.wait())
                exit_by = self._exit_by
                timeout_s = None if exit_by == math.inf else self.limit(math.inf)
                try:
                    await asyncio.wait(
                        [task, changed], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
                    )
                finally:
                    changed.cancel()
                if exit_by == self._exit_by <= unix_time() and not task.done():
                    return None
            return task.result()
        finally:
            task.cancel()
