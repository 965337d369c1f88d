"""One generation's workers on this node: watch them, find out how they ended, and stop them."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, replace

from elasticd.agent.core import events
from elasticd.agent.core.actions import Action, SignalWorkers
from elasticd.agent.core.blame import Worker, failure_of, root_cause
from elasticd.agent.core.goodput import START_UP_S
from elasticd.agent.core.messages import Failure, Phase

# From the first failure to the verdict, at the most.
SETTLE_S = 5.0
# From SIGKILL to giving a process up for stuck. Releasing a GPU's memory can take a while.
KILL_S = 30.0
# News of progress may be so much older than it seems.
_LAG_S = 1.0


@dataclass(frozen=True)
class Attempt:
    generation: int
    workers: tuple[Worker, ...]
    began_at: float
    cold_reason: str | None = None
    resumed_from: int | None = None
    step: int | None = None
    restored_from: str | None = None
    saved_step: int | None = None
    communicated: bool = False
    stepped: bool = False
    settle_by: float | None = None
    failure: Failure | None = None
    # Once the workers are being stopped: the last signal, and how long they have to obey it.
    signal: int | None = None
    obey_by: float | None = None
    kept: frozenset[int] = frozenset()  # the ranks that are to unwind instead
    stopped_at: float = 0.0
    stuck: bool = False
    done: bool = False

    @property
    def warm(self) -> bool:
        return self.cold_reason is None

    @property
    def started(self) -> bool:
        return all(worker.pid is not None for worker in self.workers)

    @property
    def phase(self) -> Phase:
        if self.failure or self.done:
            return Phase.FAILED if self.failure else Phase.DONE
        if self.signal is not None:
            return Phase.STOPPED
        if self.settle_by is not None:
            failures = filter(None, map(failure_of, self.workers))
            if not all(failure.lost_peer for failure in failures):
                return Phase.FAILING
        return Phase.RUNNING if self.started else Phase.STARTING

    @property
    def gone(self) -> bool:
        """One that has unwound is as good as gone."""
        return all(w.gone or (w.unwound and w.rank in self.kept) for w in self.workers)

    @property
    def deadline(self) -> float | None:
        if self.gone or self.stuck:
            return None
        if self.obey_by is None:
            return self.settle_by
        is_stopping = any(not (w.gone or w.rank in self.kept) for w in self.workers)
        return min([at for at, _ in _unwinding(self)] + [self.obey_by] * is_stopping)

    def is_under_way(self, now: float, reports_steps: bool) -> bool:
        if reports_steps:
            return self.stepped
        return self.stepped or self.communicated or now - self.began_at >= START_UP_S


def begin(generation: int, ranks: range, now: float) -> Attempt:
    return Attempt(generation, tuple(Worker(rank) for rank in ranks), now)


def step(attempt: Attempt, event: events.Event, now: float) -> tuple[Attempt, list[Action]]:
    attempt = _observe(attempt, event)
    if isinstance(event, events.WorkerStepped | events.WorkerCommunicated):
        # A worker that goes on has caught the error, or has only quoted it.
        for worker in attempt.workers:
            if worker.rank == event.rank and worker.logged and now > worker.logged.at + _LAG_S:
                attempt = _update(attempt, worker.rank, logged=None)
    if attempt.signal is None:
        return _judge(attempt, now), []
    if attempt.deadline is None or now < attempt.deadline:
        return attempt, []
    late = {
        worker.rank: f"it had not unwound after {worker.unwind_s:g} s"
        for at, worker in _unwinding(attempt)
        if now >= at
    }
    if attempt.signal == signal.SIGKILL and not late:
        return replace(attempt, stuck=True), []
    return stop(attempt, signal.SIGKILL, KILL_S, now, dict.fromkeys(attempt.kept) | late)


def stop(
    attempt: Attempt, number: int, grace_s: float, now: float, reasons: Mapping[int, str | None]
) -> tuple[Attempt, list[Action]]:
    """From here on, an exit is our own doing and is nobody's fault. A rank whose reason to go is
    None unwinds instead. A further call can only keep fewer, or go on to SIGKILL."""
    kept = frozenset(rank for rank, reason in reasons.items() if reason is None)
    if attempt.signal is not None:
        kept &= attempt.kept
        number = signal.SIGKILL if signal.SIGKILL in (number, attempt.signal) else attempt.signal
        if (number, kept) == (attempt.signal, attempt.kept):
            return attempt, []
    if any(worker.unwind_s for worker in attempt.workers):
        for worker in attempt.workers:
            if attempt.signal is None or worker.rank in attempt.kept:
                attempt = _update(attempt, worker.rank, objection=reasons.get(worker.rank))
    stopped_at = now if attempt.signal is None else attempt.stopped_at
    obey_by = now + (KILL_S if number == signal.SIGKILL else grace_s)
    attempt = replace(attempt, signal=number, obey_by=obey_by, kept=kept, stopped_at=stopped_at)
    return attempt, [SignalWorkers(number, kept)]


def _unwinding(attempt: Attempt) -> list[tuple[float, Worker]]:
    """Each with its deadline."""
    kept = (w for w in attempt.workers if w.rank in attempt.kept and not (w.unwound or w.gone))
    return [(attempt.stopped_at + (worker.unwind_s or 0), worker) for worker in kept]


def _observe(attempt: Attempt, event: events.Event) -> Attempt:
    match event:
        case events.Launched(cold_reason):
            return replace(attempt, cold_reason=cold_reason)
        case events.WorkerCommunicated(completed=True):
            return replace(attempt, communicated=True)
        case events.WorkerResumed(_, done, tier):
            attempt = replace(attempt, resumed_from=done, restored_from=tier)
            return replace(attempt, step=max(done, attempt.step or 0))
        case events.WorkerStepped(rank, done):
            attempt = replace(attempt, stepped=True, step=max(done, attempt.step or 0))
            return _update(attempt, rank, gave_up=None)  # the script caught it and went on
        case events.WorkerSaved(_, done):
            return replace(attempt, saved_step=done)
        case events.WorkerStarted(rank, pid):
            return _update(attempt, rank, pid=pid)
        case events.WorkerRaised(rank):
            return _update(attempt, rank, raised=event)
        case events.WorkerLogged(rank):
            if not any(worker.rank == rank and worker.logged for worker in attempt.workers):
                return _update(attempt, rank, logged=event)
        case events.WorkerEntered(rank, unwind_s) if attempt.signal is None:
            return _update(attempt, rank, unwind_s=unwind_s, objection=None)
        case events.WorkerUnwound(rank):
            return _update(attempt, rank, unwound=True)
        case events.WorkerUnfit(rank, reason) if attempt.signal is None or rank in attempt.kept:
            if not any(worker.rank == rank and worker.objection for worker in attempt.workers):
                return _update(attempt, rank, objection=reason)
        case events.WorkerGaveUp(rank):
            return _update(attempt, rank, gave_up=event)
        case events.WorkerExited(rank):
            return _update(attempt, rank, exited=event)
        case events.WorkerGone(rank):
            return _update(attempt, rank, gone=True)
    return attempt


def _update(attempt: Attempt, rank: int, **changes: object) -> Attempt:
    workers = (replace(w, **changes) if w.rank == rank else w for w in attempt.workers)  # type: ignore[arg-type]
    return replace(attempt, workers=tuple(workers))


def _judge(attempt: Attempt, now: float) -> Attempt:
    if attempt.failure:
        return attempt
    if not any(failure_of(worker) for worker in attempt.workers):
        done = all(worker.exited for worker in attempt.workers)
        return replace(attempt, settle_by=None, done=done)
    settle_by = now + SETTLE_S if attempt.settle_by is None else attempt.settle_by
    failure = root_cause(attempt.workers, out_of_time=now >= settle_by)
    return replace(attempt, settle_by=None if failure else settle_by, failure=failure)
