"""As the leader: saves the newest snapshot outside the job's checkpoint directory.

This runs beside the regular saves, since those may be failing or stuck.
"""

from collections import deque
from collections.abc import Iterator, Mapping

from elasticd.agent.core.checkpointing.inventory import SnapshotInventory
from elasticd.agent.core.model.snapshots import (
    RescueRequest,
    RescueResult,
    SaveRequest,
    SnapshotKey,
    SnapshotReport,
)

_KEEP_ALL = 10**9  # retention must not delete anything in a directory that an operator names


class RescueScheduler:
    def __init__(self, tokens: Iterator[int]) -> None:
        self._request_ids = tokens
        self._request: RescueRequest | None = None
        self._seen_requests: deque[RescueRequest] = deque(maxlen=16)  # requests are repeated
        self._writers: set[str] = set()
        self.save_request: SaveRequest | None = None
        self.result: RescueResult | None = None

    def submit(self, request: RescueRequest) -> bool:
        """Returns whether the request was accepted. It must be new, and no other in progress."""
        if request in self._seen_requests or (self._request and not self.result):
            return False
        self._seen_requests.append(request)
        self._request, self.save_request, self.result = request, None, None
        return True

    def update(
        self,
        census: SnapshotInventory,
        stocks: Mapping[str, SnapshotReport],
        newest: SnapshotKey | None,
        is_training: bool,
    ) -> None:
        request = self._request
        if request is None or self.result:
            return
        if self.save_request:
            self._check_save(request, self.save_request, stocks)
        elif newest and (newest.step >= request.min_step or not is_training):
            self._writers, stand_ins = census.choose_writers(newest)
            self.save_request = SaveRequest(
                next(self._request_ids), newest, request.staging_dir, _KEEP_ALL, stand_ins
            )
        elif not is_training:
            self.result = RescueResult(request, None, "the job has no complete snapshot in memory")

    def _check_save(
        self, request: RescueRequest, order: SaveRequest, stocks: Mapping[str, SnapshotReport]
    ) -> None:
        reported = [stocks[name].rescue_result for name in self._writers if name in stocks]
        outcomes = [
            outcome for outcome in reported if outcome and outcome.request_id == order.request_id
        ]
        if len(outcomes) < len(reported):
            return
        self.save_request = None
        if any(outcome.did_commit for outcome in outcomes):
            self.result = RescueResult(request, order.key)
            return
        errors = (outcome.error for outcome in outcomes if outcome.error)
        self.result = RescueResult(request, None, next(errors, "a node left before it had written"))
