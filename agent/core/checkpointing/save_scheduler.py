"""As the leader: which snapshot goes to disk, and when. No rank ever waits for that."""

import math
from collections.abc import Iterator, Mapping, Sequence

from elasticd.agent.core.checkpointing.inventory import SnapshotInventory
from elasticd.agent.core.model.snapshots import (
    CheckpointerInfo,
    SaveFailure,
    SaveRequest,
    SnapshotKey,
    SnapshotReport,
)

_FIRST_INTERVAL_S, _MIN_INTERVAL_S, _MAX_INTERVAL_S = 60.0, 30.0, 1800.0
_DEFAULT_MTBF_S = 24 * 3600.0  # between faults, until the job has shown its own
_MAX_RETRY_S = 60.0


def auto_save_interval_s(cost_s: float | None, watched_s: float, faults: int) -> float:
    """Young's interval, which balances the cost of saving against that of lost work."""
    if cost_s is None:
        return _FIRST_INTERVAL_S
    life_s = watched_s / faults if faults else max(watched_s, _DEFAULT_MTBF_S)
    best_s = min(_MAX_INTERVAL_S, math.sqrt(2 * cost_s * life_s))
    return max(_MIN_INTERVAL_S, 2 * cost_s, best_s)


class SaveScheduler:
    def __init__(self, tokens: Iterator[int], now: float) -> None:
        self._request_ids = tokens
        self.request: SaveRequest | None = None
        self.last_failure: SaveFailure | None = None
        self.durable_step: int | None = None
        self.last_duration_s: float | None = None
        self.requested_at = now
        self.retry_at = -math.inf
        self.consecutive_failures = 0
        self._checkpointer: CheckpointerInfo | None = None
        self._writers: set[str] = set()
        self._required_step: int | None = None  # this step or a later one has to get to disk

    def needs_no_save(self, key: SnapshotKey) -> bool:
        """Is there nothing to be gained by saving it?"""
        if self._checkpointer is None or key.directory != self._checkpointer.directory:
            return True
        return self.durable_step is not None and key.step <= self.durable_step

    def require_step(self, step: int) -> None:
        self._required_step = max(step, self._required_step or 0)

    def reset_required_step(self, step: int) -> None:
        """No later step is to be expected, even if one was called for."""
        self._required_step = step

    def apply_reports(
        self, series: CheckpointerInfo, stocks: Mapping[str, SnapshotReport], now: float
    ) -> None:
        before, self._checkpointer = self._checkpointer, series
        if before is None or before.directory != series.directory:
            self.durable_step, self.last_failure, self._required_step, self.requested_at = (
                None,
                None,
                None,
                now,
            )
        if series != before and series.start_step is not None and series.staging_dir:
            self.durable_step, self.retry_at = series.disk_step, now
        # What went through an earlier staging folder is in `disk_step`, if it has stood the check.
        for staging, step in filter(None, (stock.last_commit for stock in stocks.values())):
            if staging == series.staging_dir and step > (self.durable_step or 0):
                self.durable_step = step
        if self.request:
            self._check_request(self.request, stocks, now)
        for key, reason in filter(None, (stock.rejected_shard for stock in stocks.values())):
            if series.owns(key) and key.final:
                self.last_failure = SaveFailure(key, reason, 1, is_permanent=True)

    def schedule(
        self, census: SnapshotInventory, whole: Sequence[SnapshotKey], room: int, now: float
    ) -> list[SnapshotKey]:
        """Orders the next save. Returns the snapshots that wait for theirs, `room` at the most."""
        series = self._checkpointer
        waiting = [key for key in whole if not self.needs_no_save(key)]
        if series is None or not waiting:
            return []
        queue = list({key.step: key for key in waiting if key in census.due_for_save}.values())
        self.require_step(max((key.step for key in queue), default=0))
        if self.request:
            queue = [key for key in queue if key.step > self.request.key.step]
        # Retention would delete all but the last few at once. After a failure, one has to do.
        queue = queue[-1:] if self.consecutive_failures else queue[-series.keep :]
        is_owed = (self.durable_step or 0) < (self._required_step or 0) <= waiting[-1].step
        if self.request is None and (queue or is_owed) and now >= self.retry_at:
            self._start_save(series, queue.pop(0) if queue else waiting[-1], census, now)
            room -= 1
        return queue[max(0, len(queue) - room) :]

    def _start_save(
        self, series: CheckpointerInfo, key: SnapshotKey, census: SnapshotInventory, now: float
    ) -> None:
        if series.staging_dir is None:
            self._record_failure(
                key, series.staging_error or f"{series.directory} does not answer", now
            )
            return
        self._writers, stand_ins = census.choose_writers(key)
        self.requested_at = now
        self.request = SaveRequest(
            next(self._request_ids), key, series.staging_dir, series.keep, stand_ins
        )

    def _check_request(
        self, order: SaveRequest, stocks: Mapping[str, SnapshotReport], now: float
    ) -> None:
        if self.needs_no_save(order.key):
            self.request, self.last_failure, self.consecutive_failures = None, None, 0
            self.last_duration_s = now - self.requested_at
            return
        outcomes = [stocks[name].save_result for name in self._writers if name in stocks]
        if all(outcome and outcome.request_id == order.request_id for outcome in outcomes):
            self.request = None
            self.require_step(order.key.step)
            failed = next((outcome for outcome in outcomes if outcome and outcome.error), None)
            reason = failed.error if failed else "a node left before it had written"
            if self._checkpointer and self._checkpointer.staging_dir == order.staging_dir:
                self._record_failure(
                    order.key, reason, now, is_missing=bool(failed and failed.is_directory_missing)
                )

    def _record_failure(
        self, key: SnapshotKey, reason: str, now: float, is_missing: bool = False
    ) -> None:
        self.consecutive_failures += 1
        tries = (
            self.last_failure.attempts + 1
            if self.last_failure and self.last_failure.key == key
            else 1
        )
        self.last_failure = SaveFailure(key, reason, tries, is_directory_missing=is_missing)
        self.retry_at = now + min(_MAX_RETRY_S, 2.0 ** min(self.consecutive_failures - 1, 16))
