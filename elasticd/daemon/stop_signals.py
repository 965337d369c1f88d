"""Turns stop signals into the agent's events: a request to stop, and the platform's deadline."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Collection, Iterator

from elasticd.agent.aio import unix_time
from elasticd.agent.core.events import StopDeadline
from elasticd.launchers.base import Launcher

log = logging.getLogger(__name__)

# `--grace-period` applies after this time without the platform's answer, and until that arrives.
_ANSWER_WAIT_S = 1.0
_ANSWER_TIMEOUT_S = 120.0


@contextlib.contextmanager
def handling_signals(numbers: Collection[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Handles the signals on the event loop, and ignores them after the block.

    The process then exits, and a repeated signal must not replace its exit status.
    """
    loop = asyncio.get_running_loop()
    for number in numbers:
        loop.add_signal_handler(number, handler, number)
    try:
        yield
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)


class DeadlineTracker:
    """Finds the deadline that each stop signal implies, and reports the earliest."""

    def __init__(self, launcher: Launcher, on_deadline: Callable[[StopDeadline], None]) -> None:
        self._launcher = launcher
        self._on_deadline = on_deadline
        self._earliest: StopDeadline | None = None
        # Both are by signal number, and hold the signals that the platform has not answered yet.
        self._queries: dict[int, asyncio.Task[None]] = {}
        self._provisional: dict[int, StopDeadline] = {}

    def on_signal(self, number: int, grace_period_s: float | None) -> None:
        """Returns at once, since the platform may be slow to answer."""
        if number not in self._queries:
            self._queries[number] = asyncio.create_task(
                self._find_deadline(number, unix_time(), grace_period_s)
            )

    async def _find_deadline(
        self, number: int, signaled_at: float, grace_period_s: float | None
    ) -> None:
        answer = asyncio.create_task(self._ask_platform(number))
        await asyncio.wait([answer], timeout=_ANSWER_WAIT_S)
        if not answer.done() and grace_period_s is not None:
            self._provisional[number] = StopDeadline.create(signaled_at, grace_period_s)
            self._report()
        time_left_s = await answer
        del self._queries[number]
        self._provisional.pop(number, None)
        if time_left_s is None:
            time_left_s = grace_period_s
        if time_left_s is None:
            return
        deadline = StopDeadline.create(signaled_at, max(0, time_left_s))
        if self._earliest is None or deadline.exit_by < self._earliest.exit_by:
            self._earliest = deadline
        self._report()

    async def _ask_platform(self, number: int) -> float | None:
        try:
            return await asyncio.wait_for(self._launcher.time_left_s(number), _ANSWER_TIMEOUT_S)
        except Exception as error:  # the stop must go on, whatever has failed
            log.warning("cannot learn how long this stop may take: %r", error)
            return None

    def _report(self) -> None:
        known = filter(None, [self._earliest, *self._provisional.values()])
        self._on_deadline(min(known, key=lambda deadline: deadline.exit_by))
