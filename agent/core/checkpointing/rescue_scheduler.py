"""Schedules a rescue: a save of the newest snapshot outside the job's checkpoint directory.

A rescue runs independently of the regular saves, because those may be failing or stuck.
"""

from collections import deque
from collections.abc import Iterator, Mapping

from elasticd.agent.core.checkpointing.inventory import SnapshotInventory
from elasticd.agent.core.checkpointing.save_scheduler import WRITER_LEFT
from elasticd.agent.core.model.snapshots import (
    RescueRequest,
    RescueResult,
    SaveRequest,
    SnapshotKey,
    SnapshotReport,
)

_KEEP_ALL = 10**9  # retention must not delete anything in a directory that an operator names


class RescueScheduler:
    def __init__(self, request_ids: Iterator[int]) -> None:
        self._request_ids = request_ids
        self._request: RescueRequest | None = None
        # A node resends its request until it sees the result.
        self._seen_requests: deque[RescueRequest] = deque(maxlen=16)
        self._writers: set[str] = set()
        self.save_request: SaveRequest | None = None
        self.result: RescueResult | None = None

    def submit(self, request: RescueRequest) -> bool:
        """Accepts the request and returns True, unless it is a repeat or another is in progress."""
        if request in self._seen_requests or (self._request and not self.result):
            return False
        self._seen_requests.append(request)
        self._request = request
        self.save_request = None
        self.result = None
        return True

    def update(
        self,
        inventory: SnapshotInventory,
        reports: Mapping[str, SnapshotReport],
        newest: SnapshotKey | None,
        is_training: bool,
    ) -> None:
        request = self._request
        if request is None or self.result:
            return
        if self.save_request:
            self._check_save(request, self.save_request, reports)
        elif newest and (newest.step >= request.min_step or not is_training):
            self._writers, substitutes = inventory.choose_writers(newest)
            self.save_request = SaveRequest(
                next(self._request_ids), newest, request.staging_dir, _KEEP_ALL, substitutes
            )
        elif not is_training:
            self.result = RescueResult(request, None, "the job has no complete snapshot in memory")

    def _check_save(
        self, request: RescueRequest, save: SaveRequest, reports: Mapping[str, SnapshotReport]
    ) -> None:
        latest = [reports[name].rescue_result for name in self._writers if name in reports]
        results = [result for result in latest if result and result.request_id == save.request_id]
        if len(results) < len(latest):
            return
        self.save_request = None
        if any(result.did_commit for result in results):
            self.result = RescueResult(request, save.key)
            return
        errors = (result.error for result in results if result.error)
        self.result = RescueResult(request, None, next(errors, WRITER_LEFT))
