from msgspec import Struct

from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.model.goodput import START_UP_S
from elasticd.agent.core.model.job import StopReason


class RecoveryTimer(Struct):
    generation_started_at: float
    backoff_until: float = 0.0  # the end of the pause before the next generation
    failed_at: float | None = None  # until the job is under way again
    last_fault: tuple[int, float] = (0, 0.0)  # generation and time

    def halt_after_fault(
        self, draft: Proposal, reason: str, at: float, how: StopReason = StopReason.FAULT
    ) -> None:
        if self.failed_at is None or draft.now > self.generation_started_at + START_UP_S:
            self.failed_at = at
        self.last_fault = (draft.job.generation, at)
        draft.halt_generation(reason, how)
