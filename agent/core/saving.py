"""As the leader: which snapshot goes to disk, and when. No rank ever waits for that."""

import math
from collections.abc import Iterator, Mapping, Sequence

from elasticd.agent.core.stock import Census, Key, Save, Series, Setback, Stock

_FIRST_PERIOD_S, _MIN_PERIOD_S, _MAX_PERIOD_S = 60.0, 30.0, 1800.0
_USUAL_LIFE_S = 24 * 3600.0  # between faults, until the job has shown its own
_MAX_RETRY_S = 60.0


def period_s(cost_s: float | None, watched_s: float, faults: int) -> float:
    """Young's interval, which balances the cost of saving against that of lost work."""
    if cost_s is None:
        return _FIRST_PERIOD_S
    life_s = watched_s / faults if faults else max(watched_s, _USUAL_LIFE_S)
    best_s = min(_MAX_PERIOD_S, math.sqrt(2 * cost_s * life_s))
    return max(_MIN_PERIOD_S, 2 * cost_s, best_s)


class Saving:
    def __init__(self, tokens: Iterator[int], now: float) -> None:
        self._tokens = tokens
        self.order: Save | None = None
        self.setback: Setback | None = None
        self.durable_step: int | None = None
        self.cost_s: float | None = None
        self.ordered_at = now
        self.retry_at = -math.inf
        self.failures = 0
        self._series: Series | None = None
        self._writers: set[str] = set()
        self._owed: int | None = None  # this step or a later one has to get to disk

    def has(self, key: Key) -> bool:
        """Is there nothing to be gained by saving it?"""
        if self._series is None or key.directory != self._series.directory:
            return True
        return self.durable_step is not None and key.step <= self.durable_step

    def owe(self, step: int) -> None:
        self._owed = max(step, self._owed or 0)

    def settle_for(self, step: int) -> None:
        """No later step is to be expected, even if one was called for."""
        self._owed = step

    def follow(self, series: Series, stocks: Mapping[str, Stock], now: float) -> None:
        before, self._series = self._series, series
        if before is None or before.directory != series.directory:
            self.durable_step, self.setback, self._owed, self.ordered_at = None, None, None, now
        if series != before and series.start is not None and series.staging:
            self.durable_step, self.retry_at = series.disk_step, now
        # What went through an earlier staging folder is in `disk_step`, if it has stood the check.
        for staging, step in filter(None, (stock.committed for stock in stocks.values())):
            if staging == series.staging and step > (self.durable_step or 0):
                self.durable_step = step
        if self.order:
            self._follow_order(self.order, stocks, now)
        for key, reason in filter(None, (stock.refused for stock in stocks.values())):
            if series.has(key) and key.final:
                self.setback = Setback(key, reason, 1, final=True)

    def plan(self, census: Census, whole: Sequence[Key], room: int, now: float) -> list[Key]:
        """Orders the next save. Returns the snapshots that wait for theirs, `room` at the most."""
        series = self._series
        waiting = [key for key in whole if not self.has(key)]
        if series is None or not waiting:
            return []
        queue = list({key.step: key for key in waiting if key in census.due}.values())
        self.owe(max((key.step for key in queue), default=0))
        if self.order:
            queue = [key for key in queue if key.step > self.order.key.step]
        # Retention would delete all but the last few at once. After a failure, one has to do.
        queue = queue[-1:] if self.failures else queue[-series.keep :]
        is_owed = (self.durable_step or 0) < (self._owed or 0) <= waiting[-1].step
        if self.order is None and (queue or is_owed) and now >= self.retry_at:
            self._begin(series, queue.pop(0) if queue else waiting[-1], census, now)
            room -= 1
        return queue[max(0, len(queue) - room) :]

    def _begin(self, series: Series, key: Key, census: Census, now: float) -> None:
        if series.staging is None:
            self._fail(key, series.problem or f"{series.directory} does not answer", now)
            return
        self._writers, stand_ins = census.writers(key)
        self.ordered_at = now
        self.order = Save(next(self._tokens), key, series.staging, series.keep, stand_ins)

    def _follow_order(self, order: Save, stocks: Mapping[str, Stock], now: float) -> None:
        if self.has(order.key):
            self.order, self.setback, self.failures = None, None, 0
            self.cost_s = now - self.ordered_at
            return
        outcomes = [stocks[name].written for name in self._writers if name in stocks]
        if all(outcome and outcome.token == order.token for outcome in outcomes):
            self.order = None
            self.owe(order.key.step)
            failed = next((outcome for outcome in outcomes if outcome and outcome.error), None)
            reason = failed.error if failed else "a node left before it had written"
            if self._series and self._series.staging == order.staging:
                self._fail(order.key, reason, now, is_missing=bool(failed and failed.is_missing))

    def _fail(self, key: Key, reason: str, now: float, is_missing: bool = False) -> None:
        self.failures += 1
        tries = self.setback.tries + 1 if self.setback and self.setback.key == key else 1
        self.setback = Setback(key, reason, tries, is_missing=is_missing)
        self.retry_at = now + min(_MAX_RETRY_S, 2.0 ** min(self.failures - 1, 16))
