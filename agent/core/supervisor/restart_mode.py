"""Which workers may keep their process across a restart. It is only ever a short cut."""

from msgspec import Struct

from elasticd.agent.core.diagnosis.root_cause import WorkerStatus, worker_failure
from elasticd.agent.core.messages import RestartModes, WorkerFailure
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.job import Job
from elasticd.agent.core.supervisor.worker_group import WorkerGroupStatus


def replacement_reasons(
    attempt: WorkerGroupStatus, job: Job | None, is_under_way: bool
) -> dict[int, str | None]:
    """By rank: why it has to go, or None. Without `job`, this node is out of it."""
    reason = None
    if job is None or job.pending_result or job.paused:
        reason = "the job had no more use for it"
    elif job.new_processes_after >= attempt.generation:
        reason = "a restart was ordered"
    elif not is_under_way:
        reason = "the generation had not got under way"
    culprits = job.culprits[1] if job and job.culprits[0] == attempt.generation else ()
    return {
        w.rank: _worker_replacement_reason(w, w.rank in culprits) or reason for w in attempt.workers
    }


def restart_modes(attempt: WorkerGroupStatus | None) -> RestartModes:
    if attempt is None or not any(
        w.interrupt_timeout_s or w.not_reusable_reason for w in attempt.workers
    ):
        return RestartModes()
    workers = list(enumerate(attempt.workers))
    kept = tuple(local for local, w in workers if w.rank in attempt.kept_ranks and not w.exited)
    why = "it had ended"
    return RestartModes(
        kept, tuple((n, w.not_reusable_reason or why) for n, w in workers if n not in kept)
    )


def _worker_replacement_reason(worker: WorkerStatus, is_culprit: bool) -> str | None:
    failure = worker_failure(worker)
    if is_culprit or (failure and not failure.lost_peer):
        return "it had the fault"
    if worker.not_reusable_reason or worker.interrupt_timeout_s is None:
        return worker.not_reusable_reason or "it was not in the function"
    return "it had ended" if worker.exited else None


MAX_WARM_FAILURES = 2
PRELOAD_MISMATCH = "a preloaded import"  # a signature: see the same name in `guest/wire.py`
_MAX_COLD_SIGNATURES = 16


class WarmStartHistory(Struct, frozen=True):
    cold_failure_signatures: tuple[str, ...] = ()  # signatures: these happen without a fork too
    warm_failures: int = 0  # warm starts in a row that failed in a way of their own
    should_retry_cold: bool = False

    @property
    def cold_reason(self) -> str | None:
        if self.warm_failures >= MAX_WARM_FAILURES:
            return f"{self.warm_failures} warm starts in a row failed before their first step"
        return "the warm start failed before its first step" if self.should_retry_cold else None


def record_start_failure(
    warmth: WarmStartHistory, failure: WorkerFailure, warm: bool, under_way: bool
) -> WarmStartHistory:
    """The failure is free if the result has `retry_cold`."""
    if not warm:
        seen = (*warmth.cold_failure_signatures[-_MAX_COLD_SIGNATURES:], failure.signature)
        return replace(warmth, cold_failure_signatures=seen, should_retry_cold=False)
    if failure.signature == PRELOAD_MISMATCH:  # the cold start teaches the template about it
        return replace(warmth, warm_failures=warmth.warm_failures + 1, should_retry_cold=True)
    if under_way:
        return replace(warmth, warm_failures=0)
    if failure.signature and failure.signature not in warmth.cold_failure_signatures:
        return replace(warmth, warm_failures=warmth.warm_failures + 1, should_retry_cold=True)
    return warmth
