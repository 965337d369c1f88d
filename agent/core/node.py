"""The agent's state machine. Every decision is made in `step`.

    starting -> running -> succeeded
                 |   ^
                 v   |
               recovering -> failed          and from any of these, on request: stopped

A verdict or a restart is decided first, and carried out once the old workers are gone.
"""

import signal
from dataclasses import dataclass, field, replace

from elasticd.agent.core import attempt as attempts
from elasticd.agent.core import budget as budgets
from elasticd.agent.core import events, warmth
from elasticd.agent.core.actions import Action, Record, StartWorkers
from elasticd.agent.core.attempt import Attempt
from elasticd.agent.core.blame import Failure, signal_name
from elasticd.agent.core.job import EXIT_FAILED, EXIT_STOPPED, Job, JobState, Verdict
from elasticd.agent.core.warmth import Warmth


@dataclass(frozen=True)
class Policy:
    node: str
    workers: int
    max_restarts: int | None = None
    stop_grace_s: float = 30.0
    restart_grace_s: float = 3.0


@dataclass(frozen=True)
class Node:
    policy: Policy
    job: Job
    state: JobState = JobState.STARTING
    reason: str = "starting the workers"
    attempt: Attempt | None = None
    warmth: Warmth = field(default_factory=Warmth)
    start_at: float | None = 0.0  # when the next generation may start, if one is to
    failed_at: float | None = None  # until the job is under way again
    durable_step: int | None = None
    quarantine: str | None = None

    @property
    def finished(self) -> bool:
        return self.job.verdict is not None and self.state is self.job.verdict.state

    @property
    def deadline(self) -> float | None:
        """When the next `Tick` is due."""
        if self.attempt and not self.attempt.gone:
            return self.attempt.deadline
        return self.start_at


Step = tuple[Node, list[Action]]


def step(node: Node, event: events.Event, now: float) -> Step:
    if node.finished:
        return _note_checkpoint(node, event, now)  # the writer may outlast the workers
    actions: list[Action] = []
    for rule in (_watch, _note_checkpoint, _obey, _announce, _judge, _move_on):
        node, more = rule(node, event, now)
        actions += more
    return node, actions


def _watch(node: Node, event: events.Event, now: float) -> Step:
    if node.attempt is None:
        return node, []
    attempt, actions = attempts.step(node.attempt, event, now)
    return replace(node, attempt=attempt), actions


def _note_checkpoint(node: Node, event: events.Event, now: float) -> Step:
    if not isinstance(event, events.Committed | events.WorkerResumed):
        return node, []
    job = replace(node.job, budget=budgets.reach(node.job.budget, event.step))
    node = replace(node, job=job, durable_step=event.step or None)
    if isinstance(event, events.Committed):
        return node, [_record(node, "checkpoint", step=event.step)]
    return node, []


def _obey(node: Node, event: events.Event, now: float) -> Step:
    if isinstance(event, events.LaunchFailed) and not node.job.verdict:
        return _end(node, Verdict(JobState.FAILED, EXIT_FAILED, event.reason), now)
    if not isinstance(event, events.StopRequested):
        return node, []
    if node.job.verdict and node.attempt:  # asked again: no more patience
        attempt, actions = attempts.kill(node.attempt, now)
        return replace(node, attempt=attempt), actions
    verdict = Verdict(JobState.STOPPED, EXIT_STOPPED, f"stopped by {signal_name(event.signal)}")
    node = _decide(node, verdict)
    return _stop_workers(node, event.signal, node.policy.stop_grace_s, now)


def _announce(node: Node, event: events.Event, now: float) -> Step:
    attempt = node.attempt
    if attempt is None or attempt.signal is not None:
        return node, []
    actions: list[Action] = []
    if attempt.started and node.state is not JobState.RUNNING:
        why_cold = attempt.cold_reason if node.state is JobState.RECOVERING else None
        node = replace(node, state=JobState.RUNNING, reason="the workers are running")
        pids = [worker.pid for worker in attempt.workers]
        start = {"start": "warm" if attempt.warm else "cold", "cold_reason": why_cold}
        actions.append(_record(node, "generation", world_size=len(pids), pids=pids, **start))
    progress = isinstance(event, events.WorkerStepped | events.WorkerCommunicated)
    if progress and node.failed_at is not None and _under_way(node, attempt, now):
        seconds = round(now - node.failed_at, 4)
        actions.append(_record(node, "recovered", seconds=seconds, step=attempt.resumed_from))
        node = replace(node, failed_at=None)
    return node, actions


def _judge(node: Node, event: events.Event, now: float) -> Step:
    attempt = node.attempt
    if attempt is None:
        return node, []
    if attempt.stuck:
        return _quarantine(node, attempt)
    if attempt.signal is not None:
        return node, []
    if attempt.failure:
        return _recover(node, attempt, attempt.failure, now)
    if attempt.succeeded:
        return _end(node, Verdict(JobState.SUCCEEDED, 0, "every worker exited with status 0"), now)
    return node, []


def _move_on(node: Node, event: events.Event, now: float) -> Step:
    if node.attempt and not (node.attempt.gone or node.attempt.stuck):
        return node, []
    if verdict := node.job.verdict:
        node = replace(node, state=verdict.state)
        details = {"state": verdict.state.value, "exit_status": verdict.exit_status}
        return node, [_record(node, "job_ended", reason=verdict.reason, **details)]
    if node.start_at is None or now < node.start_at:
        return node, []
    job = replace(node.job, generation=node.job.generation + 1, restarts=node.job.restarts + 1)
    attempt = attempts.begin(job.generation, range(node.policy.workers), now)
    start = StartWorkers(job.generation, job.restarts, node.warmth.cold_reason)
    return replace(node, job=job, attempt=attempt, start_at=None), [start]


def _recover(node: Node, attempt: Attempt, failure: Failure, now: float) -> Step:
    under_way = _under_way(node, attempt, now)
    node = replace(node, warmth=warmth.after_failure(node.warmth, failure, attempt.warm, under_way))
    budget = node.job.budget
    verdict = None
    if failure.exit_status is not None:
        verdict = Verdict(JobState.FAILED, failure.exit_status, failure.summary)
    elif not node.warmth.retry_cold:
        budget = budgets.charge(budget, under_way, now)
        if why := budgets.exhausted(budget, node.policy.max_restarts):
            verdict = Verdict(JobState.FAILED, EXIT_FAILED, f"gave up: {why}")
    node = replace(node, job=replace(node.job, budget=budget))
    evidence = f"{failure.summary}\n{failure.detail}".strip()
    action = "fail" if verdict else "restart"
    incident = _incident(node, "crash", [failure.rank], action, evidence)
    if verdict:
        node, actions = _end(node, verdict, now)
        return node, [incident, *actions]
    node = replace(
        node,
        state=JobState.RECOVERING,
        reason=failure.summary,
        start_at=now + (0 if node.warmth.retry_cold else budgets.backoff_s(budget)),
        failed_at=failure.at if node.failed_at is None or under_way else node.failed_at,
    )
    node, actions = _stop_workers(node, signal.SIGTERM, node.policy.restart_grace_s, now)
    return node, [*actions, incident]


def _quarantine(node: Node, attempt: Attempt) -> Step:
    """New workers would only fight the stuck ones for their GPUs."""
    ranks = [worker.rank for worker in attempt.workers if not worker.gone]
    reason = (
        f"processes of rank {', '.join(map(str, ranks))} survived SIGKILL for "
        f"{attempts.KILL_S:.0f} s: look for a stuck driver or file system on {node.policy.node}"
    )
    node = _decide(replace(node, quarantine=reason), Verdict(JobState.FAILED, EXIT_FAILED, reason))
    return node, [_incident(node, "node_fault", ranks, "quarantine", reason)]


def _under_way(node: Node, attempt: Attempt, now: float) -> bool:
    return attempt.is_under_way(now, reports_steps=node.job.budget.safe_step is not None)


def _decide(node: Node, verdict: Verdict) -> Node:
    job = replace(node.job, verdict=verdict)
    return replace(node, job=job, reason=verdict.reason, start_at=None)


def _end(node: Node, verdict: Verdict, now: float) -> Step:
    return _stop_workers(_decide(node, verdict), signal.SIGTERM, node.policy.restart_grace_s, now)


def _stop_workers(node: Node, number: int, grace_s: float, now: float) -> Step:
    if node.attempt is None:
        return node, []
    attempt, actions = attempts.stop(node.attempt, number, grace_s, now)
    return replace(node, attempt=attempt), actions


def _incident(node: Node, cause: str, ranks: list[int], action: str, evidence: str) -> Record:
    culprit = {"node": node.policy.node, "ranks": ranks}
    return _record(node, "incident", cause=cause, **culprit, action=action, evidence=evidence)


def _record(node: Node, kind: str, /, **details: object) -> Record:
    return Record(kind, node.job.generation, details)
