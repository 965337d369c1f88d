"""As the leader: saves the newest snapshot outside the job's checkpoint directory.

This runs beside the regular saves, since those may be failing or stuck.
"""

from collections import deque
from collections.abc import Iterator, Mapping

from elasticd.agent.core.stock import Census, Key, RescueRequest, RescueResult, Save, Stock

_KEEP_ALL = 10**9  # retention must not delete anything in a directory that an operator names


class RescueScheduler:
    def __init__(self, tokens: Iterator[int]) -> None:
        self._tokens = tokens
        self._request: RescueRequest | None = None
        self._seen: deque[RescueRequest] = deque(maxlen=16)  # requests are repeated
        self._writers: set[str] = set()
        self.order: Save | None = None
        self.result: RescueResult | None = None

    def submit(self, request: RescueRequest) -> bool:
        """Returns whether the request was accepted. It must be new, and no other in progress."""
        if request in self._seen or (self._request and not self.result):
            return False
        self._seen.append(request)
        self._request, self.order, self.result = request, None, None
        return True

    def review(
        self, census: Census, stocks: Mapping[str, Stock], newest: Key | None, is_training: bool
    ) -> None:
        request = self._request
        if request is None or self.result:
            return
        if self.order:
            self._follow_order(request, self.order, stocks)
        elif newest and (newest.step >= request.min_step or not is_training):
            self._writers, stand_ins = census.writers(newest)
            self.order = Save(next(self._tokens), newest, request.staging, _KEEP_ALL, stand_ins)
        elif not is_training:
            self.result = RescueResult(request, None, "the job has no complete snapshot in memory")

    def _follow_order(
        self, request: RescueRequest, order: Save, stocks: Mapping[str, Stock]
    ) -> None:
        reported = [stocks[name].rescued for name in self._writers if name in stocks]
        outcomes = [outcome for outcome in reported if outcome and outcome.token == order.token]
        if len(outcomes) < len(reported):
            return
        self.order = None
        if any(outcome.committed for outcome in outcomes):
            self.result = RescueResult(request, order.key)
            return
        errors = (outcome.error for outcome in outcomes if outcome.error)
        self.result = RescueResult(request, None, next(errors, "a node left before it had written"))
