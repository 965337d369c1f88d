"""Times a recovery, from the fault until the job makes progress again."""

from msgspec import Struct

from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.model.goodput import START_UP_S
from elasticd.agent.core.model.job import StopReason


class RecoveryTimer(Struct):
    generation_started_at: float
    backoff_until: float = 0.0  # the next generation must not start before this
    failed_at: float | None = None  # the start of the recovery in progress
    last_fault: tuple[int, float] = (0, 0.0)  # generation and time

    def halt_after_fault(
        self, proposal: Proposal, reason: str, at: float, stop_reason: StopReason = StopReason.FAULT
    ) -> None:
        """Halts the generation. A fault during its start-up extends the recovery in progress."""
        if self.failed_at is None or self.is_past_start_up(proposal.now):
            self.failed_at = at
        self.last_fault = (proposal.job.generation, at)
        proposal.halt_generation(reason, stop_reason)

    def is_past_start_up(self, now: float) -> bool:
        return now > self.generation_started_at + START_UP_S

    def finish_recovery(self, proposal: Proposal) -> None:
        """Logs how long the recovery took, if one was in progress."""
        if self.failed_at is None:
            return
        proposal.log_event(
            {
                "type": "recovered",
                "seconds": round(proposal.now - self.failed_at, 4),
                "step": proposal.job.resumed_from,
                "tier": proposal.job.restored_from,
            }
        )
        self.failed_at = None
