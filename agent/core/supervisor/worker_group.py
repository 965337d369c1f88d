"""One generation's workers on this node: watch them, find out how they ended, and stop them."""

import signal
from collections.abc import Mapping

from msgspec import Struct

from elasticd.agent.core import events
from elasticd.agent.core.actions import Action, SignalWorkers
from elasticd.agent.core.diagnosis.root_cause import (
    ROOT_CAUSE_TIMEOUT_S,
    WorkerStatus,
    find_root_cause,
    worker_failure,
)
from elasticd.agent.core.messages import WorkerFailure, WorkerGroupState
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.goodput import START_UP_S

# From SIGKILL to giving a process up for stuck. Releasing a GPU's memory can take a while.
KILL_TIMEOUT_S = 30.0
# News of progress may be so much older than it seems.
_PROGRESS_LAG_S = 1.0


class WorkerGroupStatus(Struct, frozen=True):
    generation: int
    workers: tuple[WorkerStatus, ...]
    began_at: float
    cold_reason: str | None = None
    resumed_from: int | None = None
    step: int | None = None
    restored_from: str | None = None
    saved_step: int | None = None
    has_communicated: bool = False
    has_stepped: bool = False
    root_cause_deadline: float | None = None
    failure: WorkerFailure | None = None
    # Once the workers are being stopped: the last signal, and how long they have to obey it.
    stop_signal: int | None = None
    stop_deadline: float | None = None
    kept_ranks: frozenset[int] = frozenset()  # the ranks that are to unwind instead
    stopped_at: float = 0.0
    is_stuck: bool = False
    is_done: bool = False

    @property
    def is_warm(self) -> bool:
        return self.cold_reason is None

    @property
    def has_started(self) -> bool:
        return all(worker.pid is not None for worker in self.workers)

    @property
    def state(self) -> WorkerGroupState:
        if self.failure or self.is_done:
            return WorkerGroupState.FAILED if self.failure else WorkerGroupState.DONE
        if self.stop_signal is not None:
            return WorkerGroupState.STOPPED
        if self.root_cause_deadline is not None:
            failures = filter(None, map(worker_failure, self.workers))
            if not all(failure.lost_peer for failure in failures):
                return WorkerGroupState.FAILING
        return WorkerGroupState.RUNNING if self.has_started else WorkerGroupState.STARTING

    @property
    def is_gone(self) -> bool:
        """One that has unwound is as good as gone."""
        return all(
            w.is_gone or (w.is_interrupted and w.rank in self.kept_ranks) for w in self.workers
        )

    @property
    def deadline(self) -> float | None:
        if self.is_gone or self.is_stuck:
            return None
        if self.stop_deadline is None:
            return self.root_cause_deadline
        is_stopping = any(not (w.is_gone or w.rank in self.kept_ranks) for w in self.workers)
        return min(
            [at for at, _ in _interrupt_deadlines(self)] + [self.stop_deadline] * is_stopping
        )

    def is_under_way(self, now: float, reports_steps: bool) -> bool:
        if reports_steps:
            return self.has_stepped
        return self.has_stepped or self.has_communicated or now - self.began_at >= START_UP_S


def initial_status(generation: int, ranks: range, now: float) -> WorkerGroupStatus:
    return WorkerGroupStatus(generation, tuple(WorkerStatus(rank) for rank in ranks), now)


def handle_event(
    attempt: WorkerGroupStatus, event: events.Event, now: float
) -> tuple[WorkerGroupStatus, list[Action]]:
    attempt = _apply_event(attempt, event)
    if isinstance(event, events.WorkerStepped | events.WorkerCommunicated):
        # A worker that goes on has caught the error, or has only quoted it.
        for worker in attempt.workers:
            if (
                worker.rank == event.rank
                and worker.logged
                and now > worker.logged.at + _PROGRESS_LAG_S
            ):
                attempt = _update_worker(attempt, worker.rank, logged=None)
    if attempt.stop_signal is None:
        return _update_failure(attempt, now), []
    if attempt.deadline is None or now < attempt.deadline:
        return attempt, []
    late = {
        worker.rank: f"it had not unwound after {worker.interrupt_timeout_s:g} s"
        for at, worker in _interrupt_deadlines(attempt)
        if now >= at
    }
    if attempt.stop_signal == signal.SIGKILL and not late:
        return replace(attempt, is_stuck=True), []
    return stop_workers(
        attempt, signal.SIGKILL, KILL_TIMEOUT_S, now, dict.fromkeys(attempt.kept_ranks) | late
    )


def stop_workers(
    attempt: WorkerGroupStatus,
    number: int,
    grace_s: float,
    now: float,
    reasons: Mapping[int, str | None],
) -> tuple[WorkerGroupStatus, list[Action]]:
    """From here on, an exit is our own doing and is nobody's fault. A rank whose reason to go is
    None unwinds instead. A further call can only keep fewer, or go on to SIGKILL."""
    kept = frozenset(rank for rank, reason in reasons.items() if reason is None)
    if attempt.stop_signal is not None:
        kept &= attempt.kept_ranks
        number = (
            signal.SIGKILL
            if signal.SIGKILL in (number, attempt.stop_signal)
            else attempt.stop_signal
        )
        if (number, kept) == (attempt.stop_signal, attempt.kept_ranks):
            return attempt, []
    if any(worker.interrupt_timeout_s for worker in attempt.workers):
        for worker in attempt.workers:
            if attempt.stop_signal is None or worker.rank in attempt.kept_ranks:
                attempt = _update_worker(
                    attempt, worker.rank, not_reusable_reason=reasons.get(worker.rank)
                )
    stopped_at = now if attempt.stop_signal is None else attempt.stopped_at
    obey_by = now + (KILL_TIMEOUT_S if number == signal.SIGKILL else grace_s)
    attempt = replace(
        attempt, stop_signal=number, stop_deadline=obey_by, kept_ranks=kept, stopped_at=stopped_at
    )
    return attempt, [SignalWorkers(number, kept)]


def _interrupt_deadlines(attempt: WorkerGroupStatus) -> list[tuple[float, WorkerStatus]]:
    """Each with its deadline."""
    kept = (
        w
        for w in attempt.workers
        if w.rank in attempt.kept_ranks and not (w.is_interrupted or w.is_gone)
    )
    return [(attempt.stopped_at + (worker.interrupt_timeout_s or 0), worker) for worker in kept]


def _apply_event(attempt: WorkerGroupStatus, event: events.Event) -> WorkerGroupStatus:
    match event:
        case events.WorkersLaunched(cold_reason):
            return replace(attempt, cold_reason=cold_reason)
        case events.WorkerCommunicated(completed=True):
            return replace(attempt, has_communicated=True)
        case events.WorkerResumed(_, done, tier):
            attempt = replace(attempt, resumed_from=done, restored_from=tier)
            return replace(attempt, step=max(done, attempt.step or 0))
        case events.WorkerStepped(rank, done):
            attempt = replace(attempt, has_stepped=True, step=max(done, attempt.step or 0))
            return _update_worker(attempt, rank, gave_up=None)  # the script caught it and went on
        case events.WorkerSaved(_, done):
            return replace(attempt, saved_step=done)
        case events.WorkerStarted(rank, pid):
            return _update_worker(attempt, rank, pid=pid)
        case events.WorkerRaised(rank):
            return _update_worker(attempt, rank, raised=event)
        case events.WorkerLoggedNcclError(rank):
            if not any(worker.rank == rank and worker.logged for worker in attempt.workers):
                return _update_worker(attempt, rank, logged=event)
        case events.WorkerEnteredRestartable(rank, unwind_s) if attempt.stop_signal is None:
            return _update_worker(
                attempt, rank, interrupt_timeout_s=unwind_s, not_reusable_reason=None
            )
        case events.WorkerInterrupted(rank):
            return _update_worker(attempt, rank, is_interrupted=True)
        case events.WorkerNotReusable(rank, reason) if (
            attempt.stop_signal is None or rank in attempt.kept_ranks
        ):
            if not any(
                worker.rank == rank and worker.not_reusable_reason for worker in attempt.workers
            ):
                return _update_worker(attempt, rank, not_reusable_reason=reason)
        case events.WorkerGaveUp(rank):
            return _update_worker(attempt, rank, gave_up=event)
        case events.WorkerExited(rank):
            return _update_worker(attempt, rank, exited=event)
        case events.WorkerReaped(rank):
            return _update_worker(attempt, rank, is_gone=True)
    return attempt


def _update_worker(attempt: WorkerGroupStatus, rank: int, **changes: object) -> WorkerGroupStatus:
    workers = (replace(w, **changes) if w.rank == rank else w for w in attempt.workers)  # type: ignore[arg-type]
    return replace(attempt, workers=tuple(workers))


def _update_failure(attempt: WorkerGroupStatus, now: float) -> WorkerGroupStatus:
    if attempt.failure:
        return attempt
    if not any(worker_failure(worker) for worker in attempt.workers):
        done = all(worker.exited for worker in attempt.workers)
        return replace(attempt, root_cause_deadline=None, is_done=done)
    settle_by = (
        now + ROOT_CAUSE_TIMEOUT_S
        if attempt.root_cause_deadline is None
        else attempt.root_cause_deadline
    )
    failure = find_root_cause(attempt.workers, out_of_time=now >= settle_by)
    return replace(attempt, root_cause_deadline=None if failure else settle_by, failure=failure)
