"""Keeps `elasticd run` alive until Prometheus has scraped how its job ended.

Without that scrape, a job that failed, one that succeeded and an agent that crashed look the same.
"""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence

from elasticd.agent.aio import wait_for_event
from elasticd.agent.core.model.job import EXIT_FAILED
from elasticd.agent.view import AgentView

log = logging.getLogger(__name__)

_DEFAULT_INTERVAL_S = 60.0  # Prometheus's default, assumed until a second scrape shows the real one
_LATE_SCRAPE_S = 5.0
_MAX_WAIT_S = 75.0
_MAX_SERVERS = 16
_KEPT_SCRAPES = 4


def has_given_up(view: AgentView) -> bool:
    """Returns whether the agent exits because it has waited too long for a leader."""
    if view.result is None or view.leave_result or _has_job_result(view):
        return False
    return view.result.exit_status == EXIT_FAILED


def needs_last_scrape(view: AgentView) -> bool:
    """Returns whether the agent exits with a result that the alerts need.

    A node that only leaves its job has none, and must exit at once: the other nodes may be waiting
    for its replacement.
    """
    return has_given_up(view) or (view.result is not None and _has_job_result(view))


def _has_job_result(view: AgentView) -> bool:
    return view.cluster_state is not None and view.cluster_state.job.result is not None


def _next_scrape_deadline(times: Sequence[float]) -> float:
    """Returns when a server that has scraped at these times would be overdue.

    The longest gap counts, because two servers behind one address make every second gap short.
    """
    gaps = (later - earlier for earlier, later in itertools.pairwise(times))
    return times[-1] + max(gaps, default=_DEFAULT_INTERVAL_S) + _LATE_SCRAPE_S


class ScrapeTracker:
    """Learns the interval of each Prometheus server, and waits for the next scrape of each."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._times: dict[str, deque[float]] = {}  # by address, with the latest scraper last
        self._changed = asyncio.Event()
        self._is_cancelled = False

    def record(self, address: str) -> None:
        times = self._times.pop(address, None) or deque(maxlen=_KEPT_SCRAPES)
        times.append(self._clock())
        self._times[address] = times
        if len(self._times) > _MAX_SERVERS:
            del self._times[next(iter(self._times))]
        self._changed.set()

    def cancel_wait(self) -> None:
        """Ends the wait, or prevents it if it has not begun."""
        self._is_cancelled = True
        self._changed.set()

    async def wait(self) -> None:
        """Returns once each server has scraped again or is overdue. Without one, that is now."""
        began = self._clock()
        if (remaining_s := self._remaining_s(began)) > 0:
            log.info(
                "waiting up to %.0f s for Prometheus to scrape the result; Ctrl-C skips this",
                remaining_s,
            )
        while remaining_s > 0:
            self._changed.clear()
            await wait_for_event(self._changed, remaining_s)
            remaining_s = self._remaining_s(began)

    def _remaining_s(self, began: float) -> float:
        awaited = [times for times in self._times.values() if times[-1] <= began]
        if self._is_cancelled or not awaited:
            return 0
        return min(began + _MAX_WAIT_S, max(map(_next_scrape_deadline, awaited))) - self._clock()
