"""Which workers may keep their process across a restart. It is only ever a short cut."""

from elasticd.agent.core.attempt import Attempt
from elasticd.agent.core.blame import Worker, failure_of
from elasticd.agent.core.messages import Paths
from elasticd.agent.core.record import Job


def wanted(attempt: Attempt, job: Job | None, is_under_way: bool) -> dict[int, str | None]:
    """By rank: why it has to go, or None. Without `job`, this node is out of it."""
    reason = None
    if job is None or job.ending or job.paused:
        reason = "the job had no more use for it"
    elif job.afresh_after >= attempt.generation:
        reason = "a restart was ordered"
    elif not is_under_way:
        reason = "the generation had not got under way"
    culprits = job.culprits[1] if job and job.culprits[0] == attempt.generation else ()
    return {w.rank: _own_reason(w, w.rank in culprits) or reason for w in attempt.workers}


def paths(attempt: Attempt | None) -> Paths:
    if attempt is None or not any(w.unwind_s or w.objection for w in attempt.workers):
        return Paths()
    workers = list(enumerate(attempt.workers))
    kept = tuple(local for local, w in workers if w.rank in attempt.kept and not w.exited)
    why = "it had ended"
    return Paths(kept, tuple((n, w.objection or why) for n, w in workers if n not in kept))


def _own_reason(worker: Worker, is_culprit: bool) -> str | None:
    failure = failure_of(worker)
    if is_culprit or (failure and not failure.lost_peer):
        return "it had the fault"
    if worker.objection or worker.unwind_s is None:
        return worker.objection or "it was not in the function"
    return "it had ended" if worker.exited else None
