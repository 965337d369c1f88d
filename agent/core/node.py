"""One agent's decisions. It keeps its workers in line with the committed record, and reports.

A node stops its own workers as soon as one has failed. Everything else, from whose fault that was
to the next generation, is the leader's to say, even in a job of one node that leads itself.
"""

import math
import signal
from dataclasses import replace

from elasticd.agent.core import attempt as attempts
from elasticd.agent.core import events, goodput, keeping, warmth
from elasticd.agent.core.actions import Action, Examine, Memory, Prepare, StartWorkers
from elasticd.agent.core.attempt import Attempt
from elasticd.agent.core.blame import signal_name
from elasticd.agent.core.condition import Condition
from elasticd.agent.core.ending import Ending
from elasticd.agent.core.faults import Finding, Remedy
from elasticd.agent.core.knowledge import Knowledge, Policy
from elasticd.agent.core.membership import Membership
from elasticd.agent.core.messages import Paths, Phase, Report
from elasticd.agent.core.record import EXIT_FAILED, EXIT_STOPPED, Halt, JobState, Record, Verdict
from elasticd.agent.core.stock import Stock
from elasticd.agent.core.stopwatch import Stopwatch
from elasticd.agent.core.vigil import Vigil
from elasticd.agent.core.vitals import Vitals
from elasticd.agent.core.warmth import Warmth

_MAX_DETAIL = 8_000


class Node:
    def __init__(self, policy: Policy, memory: Memory, now: float) -> None:
        self.policy = policy
        self.known = Knowledge(policy, memory)
        self.membership = Membership(self.known, now)
        self.attempt: Attempt | None = None
        self.warmth = Warmth()
        self.condition = Condition(policy.health) if policy.health else None
        self.known.vitals = self._vitals
        self._vigil: Vigil | None = None
        self._stopwatch: Stopwatch | None = None
        self._progress_at: float | None = None
        self._examination = self._examined = 0
        self.leaving: Verdict | None = None  # this node's own end, while the job may go on
        self.verdict: Verdict | None = None
        self.finished = False
        self._seen = ("", 0)  # the run and generation that the report is about
        self._asked_for_port = False
        self._port: int | None = None
        self._warming = False
        self._excused = False
        self._paths = Paths()
        self._stock = Stock()
        self._can_resume = False
        self._script: events.ScriptRead | None = None
        self._held_signal: tuple[int, float] | None = None  # and until when
        self._hurried = False
        self._ending = Ending(self.known, self.membership, now)
        self._now = now

    @property
    def record(self) -> Record | None:
        return self.known.record

    @property
    def deadline(self) -> float:
        """When the next `Tick` is due."""
        attempt = self.attempt
        own = attempt.deadline if attempt else None
        look = self._vigil.due if self._vigil and attempt and not attempt.signal else math.inf
        grace = self._held_signal[1] if self._held_signal else math.inf
        return min(self.membership.role.due, look, grace, math.inf if own is None else own)

    @property
    def is_busy(self) -> bool:
        return self.attempt is not None and not self.attempt.gone

    @property
    def _is_saving(self) -> bool:
        return bool(self.is_busy and self._stopwatch and self._stopwatch.is_saving_for_a_stop)

    def step(self, event: events.Event, now: float) -> list[Action]:
        self._now = now
        if not self.finished:
            before = self.known.committed
            if self._vigil:
                self._vigil.wake(now)
            if isinstance(event, events.Tick | events.ClusterEvent):
                self.membership.handle(event, now)
            if not isinstance(event, events.ClusterEvent):
                self._observe(event)
            # Most messages are beats, which change nothing for this node's own workers.
            if not isinstance(event, events.Received) or before is not self.known.committed:
                self._follow()
                self.membership.tell(self._report(), now)
            self._conclude()
        actions, self.known.actions = self.known.actions, []
        return actions

    def _observe(self, event: events.Tick | events.LocalEvent) -> None:
        match event:
            case events.WorkerStepped() | events.WorkerCommunicated():
                self._progress_at = self._now
            case events.Examined(number):
                self._examined = number
            case events.Prepared(generation, port) if generation == self._seen[1]:
                self._port = port
            case events.ScriptRead(generation) if generation == self._seen[1]:
                self._script = event
            case events.Warming(busy):
                self._warming = busy
            case events.LaunchFailed(reason):
                self._leave(Verdict(JobState.FAILED, EXIT_FAILED, reason))
            case events.StopRequested() if self.leaving or self.verdict:
                self._hurried = True  # asked again: no more patience
                self._kill()
            case events.StopRequested(number):
                self._drain(number, f"stopped by {signal_name(number)}")
            case events.Found(finding) if self.policy.health:
                self._distrust(finding, self.policy.health.remedy(finding))
            case events.Stocked(stock):
                self._stock = stock
                self._can_resume = self._can_resume or stock.is_open
            case events.WorkerEntered() | events.WorkerResumed():
                self._can_resume = True
        if self._held_signal and self._is_saving:  # that phase has its own deadline
            self._held_signal = (self._held_signal[0], self._now + max(1, self.policy.stop_grace_s))
        if self._held_signal and self._now >= self._held_signal[1]:
            self._held_signal = None
            self._kill()
        if self.condition:
            was_checking = self.condition.is_checking
            self.condition.observe(event, self._seen[1], self._now)
            if was_checking and not self.condition.is_checking:
                self._explain(self.condition)
        if self._vigil and self.attempt and not self.attempt.signal:
            self.known.actions += self._vigil.step(event, self._now)
        if self._stopwatch:
            account = self.known.account
            self._stopwatch.observe(event, account.reached if account else None, self._now)
        if self.attempt:
            self._watch(self.attempt, event)

    def _distrust(self, finding: Finding, remedy: Remedy) -> None:
        """The leader may hear of it only once the job has halted for something else."""
        for local_rank, worker in enumerate(self.attempt.workers if self.attempt else ()):
            is_its = finding.gpu and finding.local_rank == local_rank
            if self.attempt and worker.unwind_s and is_its and remedy >= Remedy.RESTART:
                self._watch(self.attempt, events.WorkerUnfit(worker.rank, "its GPU had a fault"))

    def _explain(self, condition: Condition) -> None:
        if self.attempt and self.attempt.failure:
            failure = condition.explain(self.attempt.failure, self._now)
            self.attempt = replace(self.attempt, failure=failure)

    def _watch(self, before: Attempt, event: events.Event) -> None:
        self.attempt, actions = attempts.step(before, event, self._now)
        self.known.actions += actions
        attempt = self.attempt
        if attempt.failure and not before.failure:
            if not attempt.failure.lost_peer:
                under_way = attempt.is_under_way(self._now, self._reports_steps())
                if self._paths.kept and not under_way:  # it may be the short cut's doing
                    self._excused = bool(attempt.failure.signature)
                else:
                    self.warmth = warmth.after_failure(
                        self.warmth, attempt.failure, attempt.warm, under_way
                    )
                    self._excused = self.warmth.retry_cold
            if self.condition:
                self.known.actions += self.condition.check()
            self._stop(signal.SIGTERM, self.policy.restart_grace_s)
        elif attempt.done:
            self._stop(signal.SIGTERM, self.policy.restart_grace_s)  # whatever they left running
        if attempt.stuck and not before.stuck:
            # New workers would only fight the stuck ones for their GPUs.
            ranks = ", ".join(str(worker.rank) for worker in attempt.workers if not worker.gone)
            reason = (
                f"processes of rank {ranks} survived SIGKILL for {attempts.KILL_S:.0f} s: look for "
                f"a stuck driver or file system on {self.policy.me.name}"
            )
            self.leaving = Verdict(JobState.FAILED, EXIT_FAILED, reason)

    def _follow(self) -> None:
        record = self.record
        if record is None:
            return
        job, member = record.job, record.member(self.policy.me)
        is_mine = bool(member and member.active)
        is_new = self._seen != (job.run, job.generation)
        if self.condition and (member is None or member.quarantine):
            self.condition.doubt()
            self._port, self._asked_for_port = None, False
        if member and member.draining and not self.leaving:
            self._drain(signal.SIGTERM, member.draining)
        is_next = (job.run, job.generation - 1) == self._seen and job.live
        if is_mine and is_next and self._port is not None:
            if self.attempt and self.attempt.kept:  # only this record may have named the culprit
                self._stop(signal.SIGTERM, self.policy.restart_grace_s)
        elif is_new or not is_mine:
            # The job has gone on without these workers. They must not get to save anything.
            self._kill()
        elif not job.live and job.halt is Halt.HANG:
            self._kill(may_keep=True)
        elif not job.live:
            is_planned = job.halt is Halt.PLANNED
            grace_s = self.policy.stop_grace_s if is_planned else self.policy.restart_grace_s
            self._stop(self._held_signal[0] if self._held_signal else signal.SIGTERM, grace_s)
        elif job.examination != self._examination:
            self._examination = job.examination
            self.known.actions.append(Examine(job.examination))
        elif self.is_busy and self.membership.may_have_a_rival(self._now):
            self._stop(signal.SIGTERM, self.policy.restart_grace_s)
        if self.is_busy or self.leaving or self.verdict or job.verdict or job.ending:
            return
        if is_new:
            self._paths = keeping.paths(self.attempt)
            self._seen, self._port, self._asked_for_port = (job.run, job.generation), None, False
            self.attempt, self._vigil, self._stopwatch, self._excused = None, None, None, False
            self._examination = job.examination
            if member and member.seat is not None and is_mine and job.live:
                self._start(record, member.seat)
                return
        if self.condition and member and not member.quarantine:
            self.known.actions += self.condition.prove()
        if not self._asked_for_port and (self.condition is None or self.condition.is_fit):
            self._asked_for_port = True
            self.known.actions.append(Prepare(job.generation))

    def _start(self, record: Record, seat: int) -> None:
        job, ranks = record.job, record.settings.ranks_at(seat)
        self.attempt = attempts.begin(job.generation, ranks, self._now)
        self._stopwatch = Stopwatch(ranks[0], goodput.launching(job), self._now)
        if self.policy.health:
            self._vigil = Vigil(self.policy.health, ranks, self._now)
        place = (seat, job.size, job.master, self.warmth.cold_reason, job.resume, self._paths.kept)
        self.known.actions.append(StartWorkers(job.run, job.generation, job.restarts, *place))
        self.warmth = replace(self.warmth, retry_cold=False)

    def _report(self) -> Report:
        attempt, leaving = self.attempt, self.leaving
        report = Report(
            generation=self._seen[1],
            port=self._port,
            warming=self._warming,
            leaving=leaving.reason if leaving else None,
            hurried=self._hurried,
            broken=leaving is not None and leaving.state is JobState.FAILED,
            quarantine=self.known.quarantine,
            alarms=self.condition.alarms if self.condition else (),
            examined=self._examined,
            can_resume=self._can_resume,
            stock=self._stock,
        )
        if attempt is None:
            return report
        if self._script and self._script.generation == attempt.generation:
            report = replace(report, script_digest=self._script.digest)
        phase, failure = attempt.phase, attempt.failure
        if failure and self.condition and self.condition.is_checking:
            phase, failure = Phase.RUNNING if failure.lost_peer else Phase.FAILING, None
        return replace(
            report,
            phase=phase,
            failure=failure and replace(failure, detail=failure.detail[-_MAX_DETAIL:]),
            excused=self._excused,
            cold_reason=attempt.cold_reason,
            paths=self._paths,
            under_way=attempt.stepped or (attempt.communicated and not self._reports_steps()),
            resumed_from=attempt.resumed_from,
            restored_from=attempt.restored_from,
            saved_step=attempt.saved_step,
            is_saving=self._is_saving,
            busy=not attempt.gone,
        )

    def _vitals(self, now: float) -> Vitals:
        return Vitals(
            quiet_s=None if self._progress_at is None else now - self._progress_at,
            step=self.attempt.step if self.attempt else None,
            quiet=self._vigil.quiet(now) if self._vigil else (),
            paces=self._vigil.paces() if self._vigil else (),
            ailments=self.condition.ailments if self.condition else (),
            laps=self._stopwatch.laps(now) if self._stopwatch else None,
        )

    def _conclude(self) -> None:
        is_working = self.is_busy and not (self.attempt and self.attempt.stuck)
        if is_working:
            self._ending.idle_since = self._now
        self.verdict = self.verdict or self._ending.verdict(self.leaving, self._seen[1], self._now)
        if (self.verdict and is_working) or (self.attempt and self.attempt.kept):
            self._stop(signal.SIGTERM, self.policy.restart_grace_s)  # any that is no longer wanted
        if self.verdict and (not self.is_busy or (self.attempt and self.attempt.stuck)):
            self.finished = self._ending.take_leave(self.verdict, self._seen[1], self._now)

    def _drain(self, number: int, reason: str) -> None:
        """Workers that have steps to save get the signal once they have agreed on the last."""
        self.leaving = Verdict(JobState.STOPPED, EXIT_STOPPED, reason)
        # Another node may have completed a step that this node's ranks have yet to report.
        attempt = self.attempt
        if (
            self._stock.is_open
            and attempt
            and (attempt.stepped or attempt.resumed_from is not None)
        ):
            self._held_signal = (number, self._now + self.policy.stop_grace_s)
        else:
            self._stop(number, self.policy.stop_grace_s)

    def _leave(self, verdict: Verdict) -> None:
        self.leaving = self.leaving or verdict
        self._stop(signal.SIGTERM, self.policy.restart_grace_s)

    def _stop(self, number: int, grace_s: float, may_keep: bool = True) -> None:
        if attempt := self.attempt:
            stays = may_keep and not (self.leaving or self.verdict)
            job = self.record.job if self.record and stays else None
            under_way = attempt.is_under_way(self._now, self._reports_steps())
            reasons = keeping.wanted(attempt, job, under_way)
            self.attempt, actions = attempts.stop(attempt, number, grace_s, self._now, reasons)
            self.known.actions += actions

    def _kill(self, may_keep: bool = False) -> None:
        if self.is_busy or (self.attempt and self.attempt.kept and not may_keep):
            self._stop(signal.SIGKILL, attempts.KILL_S, may_keep)

    def _reports_steps(self) -> bool:
        resumed = self.attempt is not None and self.attempt.resumed_from is not None
        return resumed or bool(self.record and self.record.job.lessons.has_steps)
