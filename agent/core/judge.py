"""The leader turns the symptoms on all nodes into one incident with one root cause."""

import math
from dataclasses import dataclass, replace

from elasticd.agent.core import budget as budgets
from elasticd.agent.core import custody, hangs
from elasticd.agent.core.attempt import SETTLE_S
from elasticd.agent.core.blame import left_early
from elasticd.agent.core.draft import Draft, Fault
from elasticd.agent.core.faults import SLOWING, Alarm, Finding, HealthPolicy, Quarantine, Remedy
from elasticd.agent.core.goodput import START_UP_S
from elasticd.agent.core.ledger import Ledger
from elasticd.agent.core.messages import Failure, Phase, Report
from elasticd.agent.core.record import EXIT_FAILED, Halt, JobState, Member, Verdict
from elasticd.agent.core.signs import Blame
from elasticd.agent.core.stragglers import Straggler, stragglers

# When a node dies or is told to stop, its workers may get the signal just before its agent does.
SIGNAL_RACE_S = 0.05
EXAMINE_S = 3.0
_SUSPECT_S = 10.0
_REPORT_AGAIN_S = 3600.0
_HARDWARE = (Blame.GPU, Blame.NODE, Blame.NETWORK)
_SIGNALS_OF_BAD_HARDWARE = ("SIGSEGV", "SIGBUS", "SIGILL")
_CAUSES = {Blame.GPU: "gpu_fault", Blame.NODE: "node_fault"}


@dataclass
class Timeline:
    formed_at: float
    start_at: float = 0.0  # the end of the pause before the next generation
    failed_at: float | None = None  # until the job is under way again
    last_fault: tuple[int, float] = (0, 0.0)  # generation and time

    def halt(self, draft: Draft, reason: str, at: float, how: Halt = Halt.FAULT) -> None:
        if self.failed_at is None or draft.now > self.formed_at + START_UP_S:
            self.failed_at = at
        self.last_fault = (draft.job.generation, at)
        draft.halt(reason, how)


def not_restarted(cause: str) -> Verdict:
    return Verdict(JobState.FAILED, EXIT_FAILED, f"{cause}; not restarted: {budgets.CANNOT_RESUME}")


class Judge:
    def __init__(self, policy: HealthPolicy, timeline: Timeline, ledger: Ledger) -> None:
        self._ledger = ledger
        self._policy = policy
        self._timeline = timeline
        self._suspicion: hangs.Suspicion | None = None
        self._warned = False
        self._examined_at: float | None = None
        self._paced_at = -math.inf
        self._reported_at: dict[tuple[str, int], float] = {}  # stragglers, by node and rank

    def hear_alarms(self, draft: Draft) -> None:
        for member, _, report in draft.reporting(draft.present):
            alarms = [alarm for alarm in report.alarms if alarm.number > member.alarms_heard]
            if alarms:
                draft.change(member.peer.name, alarms_heard=alarms[-1].number)
            for alarm in sorted(alarms, key=lambda alarm: -alarm.remedy):
                if not self._act_on(draft, draft.members[member.peer.name], report, alarm):
                    finding = alarm.finding
                    about = {"kind": finding.kind, "gpu": finding.gpu, "text": finding.text}
                    draft.note("finding", node=member.peer.name, **about)

    def sideline_the_cut_off(self, draft: Draft) -> None:
        """Once the job has failed, a port that is down is one that it may have needed."""
        if draft.job.live or draft.job.halt is Halt.PLANNED:
            return
        for member, contact, _ in draft.reporting([m for m in draft.present if m.active]):
            for ailment in filter(self._can_wait, contact.vitals.ailments):
                quarantine = Quarantine(ailment.text, soft=True, probation=True)
                if custody.confine(draft, member.peer.name, quarantine):
                    draft.note("quarantined", node=member.peer.name, reason=ailment.text)

    def find_crash(self, draft: Draft) -> None:
        """Hosts' clocks differ, so "first" is the order in which this one heard of it."""
        seated = draft.seated()
        troubled = [(c.troubled_at, m, r) for m, c, r in seated if c.troubled_at is not None]
        if not (troubled and draft.job.live):
            return
        at, member, report = min(
            troubled, key=lambda one: (bool(one[2].failure and one[2].failure.lost_peer), one[0])
        )
        failure = report.failure
        if failure is None:
            return
        if failure.lost_peer:
            ended = [one for one in seated if one[2].phase in (Phase.FAILED, Phase.DONE)]
            patience_s = SETTLE_S + draft.settings.node_timeout
            if len(ended) < draft.job.size and draft.wait(at, patience_s):
                return
            if done := next((one for one in ended if one[2].phase is Phase.DONE), None):
                member, _, report = done
                rank = draft.ranks_of(member)[0]
                failure = Failure(rank, failure.at, left_early(rank, failure), blame=Blame.USER)
        elif draft.job.size > 1 and not failure.signature and draft.wait(at, SIGNAL_RACE_S):
            return
        evidence = f"{failure.summary}\n{failure.detail}".strip()
        cause = _CAUSES.get(failure.blame or Blame.NONE, "crash")
        fault = Fault(cause, member.peer.name, [failure.rank], evidence, failure.blame)
        doubtful = any(name in failure.signature for name in _SIGNALS_OF_BAD_HARDWARE)
        # A download that finds no route, say, is no fault of the node's.
        is_hardware = failure.blame in ((Blame.GPU,) if failure.is_exception else _HARDWARE)
        self._convict(draft, fault, at, is_hardware, doubtful, report.excused, failure.exit_status)

    def find_weights_not_finite(self, draft: Draft) -> None:
        """Ends the job, since a restart from the last good snapshot would repeat the same steps."""
        for member, _, report in draft.seated():
            if draft.job.live and report.stock.not_finite:
                key, rank = report.stock.not_finite
                if key.generation == draft.job.generation:
                    evidence = (
                        f"rank {rank}'s weights are not finite at step {key.step}. The last good "
                        "step is kept. If such values are intended, pass check_finite=False"
                    )
                    fault = Fault("crash", member.peer.name, [rank], evidence, Blame.USER)
                    self._convict(draft, fault, draft.now, exit_status=EXIT_FAILED)

    def convict_of_quitting(self, draft: Draft, step: int, last_step: int) -> None:
        evidence = f"every worker exited with status 0 at step {step}, short of step {last_step}"
        self._convict(draft, Fault("crash", None, [], evidence, Blame.USER), draft.now)

    def find_hang(self, draft: Draft) -> None:
        job, seated, before = draft.job, draft.seated(), self._suspicion
        if not job.live or any(r.phase is Phase.FAILING for _, _, r in seated):
            self._suspicion, self._examined_at = None, None
            return
        fresh = [c for _, c, _ in seated if draft.now - c.heard_at < 4 * draft.settings.beat_s]
        quiet = {one.rank: one for contact in fresh for one in contact.vitals.quiet}
        if not job.lessons.has_progressed and any(c.vitals.quiet_s is not None for c in fresh):
            draft.update(lessons=replace(job.lessons, has_progressed=True))
        world = job.size * draft.settings.nproc_per_node
        self._suspicion = found = hangs.suspect(quiet, world, self._policy, draft.job.lessons)
        if before and (found is None or found.stalled_s < before.stalled_s / 2):
            self._acquit(draft, before, len(fresh) == job.size)
        if found is None:
            return
        if before and self._examined_at is not None and found.left_s > 0 and not found.excused:
            # Saving its flight record makes a rank look busy. Only progress clears it now.
            self._suspicion = found = replace(before, stalled_s=found.stalled_s)
        if found.left_s > 0:
            self._examined_at = None
            self._warn(draft, found)
        elif self._examined_at is None:  # nothing is killed before its stack is saved
            self._examined_at = draft.now
            draft.update(examination=job.examination + 1)
            draft.wait(draft.now, EXAMINE_S)
        elif all(report.examined == job.examination for _, _, report in seated) or not draft.wait(
            self._examined_at, EXAMINE_S
        ):
            self._convict_of_hang(draft, found)

    def find_straggler(self, draft: Draft) -> None:
        if (
            not draft.job.live
            or draft.job.winding_down
            or self._policy.stragglers == "off"
            or draft.now < self._paced_at + 0.4
        ):
            return
        self._paced_at = draft.now
        paces = (pace for _, contact, _ in draft.seated() for pace in contact.vitals.paces)
        for slow in stragglers(paces)[:8]:
            if draft.job.live and (member := draft.holder_of(slow.rank)):
                self._handle_straggler(draft, member, slow)

    def _can_wait(self, finding: Finding) -> bool:
        return finding.blame is Blame.NETWORK and self._policy.remedy(finding) is Remedy.SIDELINE

    def _act_on(self, draft: Draft, member: Member, report: Report, alarm: Alarm) -> bool:
        finding, name, job = alarm.finding, member.peer.name, draft.job
        ranks = draft.ranks_of(member)
        if finding.local_rank is not None:
            ranks = ranks[finding.local_rank : finding.local_rank + 1]
        evidence = finding.text
        if report.failure and report.generation == job.generation and job.live:
            evidence += f"\n{report.failure.summary}"
        cause = "gpu_fault" if finding.gpu else "node_fault"
        fault = Fault(cause, name, ranks, evidence, finding.blame, finding.gpu)
        trains = member.active and job.live
        if alarm.remedy is Remedy.RESTART and trains and alarm.generation == job.generation:
            self._convict(draft, fault, draft.now, is_hardware=finding.blame in _HARDWARE)
            return True
        if alarm.remedy < Remedy.SIDELINE or (member.quarantine and not member.quarantine.soft):
            return False
        if trains and self._can_wait(finding):
            return False
        may_restart = job.may_restart(draft.settings)
        if trains and alarm.remedy is Remedy.SIDELINE and not may_restart:
            return False  # the job is healthy, and stopping it would end it
        soft, may_pass = alarm.remedy is Remedy.SIDELINE, self._can_wait(finding)
        quarantine = Quarantine(finding.text, finding.gpu, soft, probation=may_pass)
        if not custody.confine(draft, name, quarantine):
            return False
        draft.incident(fault, "quarantine")
        if trains:
            self._timeline.halt(draft, f"{name}: {finding.text}", draft.now)
            draft.change(name, active=False)  # its workers may be stuck in the driver
        return True

    def _convict(
        self,
        draft: Draft,
        fault: Fault,
        at: float,
        is_hardware: bool = False,
        doubtful: bool = False,
        excused: bool = False,
        exit_status: int | None = None,
    ) -> None:
        """`doubtful` is for a fault that may be the node's, or just as well the rank's."""
        summary, action, verdict = fault.evidence.partition("\n")[0], "restart", None
        if draft.job.state is not JobState.RUNNING:
            draft.announce()
        free = excused or is_hardware
        if fault.node and (is_hardware or doubtful) and custody.strike(draft, fault.node):
            reason = f"blamed {custody.STRIKES} times in a day, last for: {summary}"
            rank = None if is_hardware else fault.ranks[0]
            free = custody.confine(draft, fault.node, Quarantine(reason, soft=True, rank=rank))
            action = "quarantine" if free else action
        if exit_status is not None:
            verdict = Verdict(JobState.FAILED, exit_status, summary)
        elif not draft.job.may_restart(draft.settings):
            verdict = not_restarted(summary)
        elif not free:
            under_way = draft.now > self._timeline.formed_at + START_UP_S or any(
                report.under_way for _, _, report in draft.seated()
            )
            budget, newest = draft.job.budget, self._ledger.directive.newest
            budget = budgets.reach(budget, newest.step, newest.directory) if newest else budget
            budget = budgets.charge(budget, under_way, draft.now)
            draft.update(budget=budget)
            self._timeline.start_at = draft.now + budgets.backoff_s(budget)
            is_script_error = fault.blame is Blame.USER
            if why := budgets.exhausted(budget, draft.settings.max_restarts, is_script_error):
                verdict = Verdict(JobState.FAILED, EXIT_FAILED, f"gave up: {why}")
        draft.incident(fault, "fail" if verdict else action)
        draft.update(culprits=(draft.job.generation, tuple(fault.ranks)))
        self._timeline.halt(draft, summary, at, Halt.HANG if fault.cause == "hang" else Halt.FAULT)
        if verdict:
            draft.end(verdict)

    def _convict_of_hang(self, draft: Draft, found: hangs.Suspicion) -> None:
        lessons = draft.job.lessons
        if not found.stopped:
            verdicts = 1 + (lessons.verdicts if lessons.place == found.place else 0)
            draft.update(lessons=replace(lessons, place=found.place, verdicts=verdicts))
        holders = [member for member in map(draft.holder_of, found.ranks) if member]
        names = list(dict.fromkeys(member.peer.name for member in holders))
        lines = [f"no progress for {found.stalled_s:.0f} s: {found.text}"]
        blame = Blame.NETWORK if found.network else None
        for member, contact, _ in draft.seated():
            for ailment in contact.vitals.ailments:
                if member.peer.name in names or ailment.blame is blame:
                    lines.append(f"on {member.peer.name}: {ailment.text}")
        fault = Fault("hang", names[0] if names else None, found.ranks, "\n".join(lines), blame)
        self._suspicion, self._examined_at, self._warned = None, None, False
        doubtful = len(names) == 1 and not found.stopped
        self._convict(draft, fault, draft.now - found.stalled_s, doubtful=doubtful)

    def _warn(self, draft: Draft, found: hangs.Suspicion) -> None:
        known_s = 1.5 * draft.job.lessons.longest_pause_s
        halfway_s = (found.stalled_s + found.left_s) / 2
        if found.stalled_s >= min(_SUSPECT_S, self._policy.hang_timeout_s, halfway_s):
            draft.update(suspect=found.text)
        if not self._warned and found.stalled_s >= max(self._policy.hang_timeout_s, known_s):
            self._warned = True
            about = {"ranks": found.ranks[:1024], "text": found.text, "starting": found.starting}
            draft.note("suspect", seconds=found.stalled_s, **about)

    def _acquit(self, draft: Draft, before: hangs.Suspicion, all_heard: bool) -> None:
        self._examined_at, self._warned = None, False
        draft.update(suspect=None)
        lessons = draft.job.lessons
        matters_s = max(lessons.longest_pause_s, self._policy.hang_timeout_s / hangs.PAUSES)
        came_back = any((c.vitals.quiet_s or 0) < before.stalled_s for _, c, _ in draft.seated())
        if all_heard and came_back and not before.excused and before.stalled_s > matters_s:
            draft.update(lessons=replace(lessons, longest_pause_s=math.ceil(before.stalled_s)))

    def _handle_straggler(self, draft: Draft, member: Member, slow: Straggler) -> None:
        name, local_rank = member.peer.name, slow.rank % draft.settings.nproc_per_node
        ailments = [
            ailment
            for _, contact, _ in draft.reporting([member])
            for ailment in contact.vitals.ailments
            if ailment.kind in SLOWING and ailment.local_rank == local_rank
        ]
        summary = (
            f"rank {slow.rank} is {slow.ratio:.1f} times as slow as its peers: it spends "
            f"{slow.outside:.0%} of its time outside collectives, and they {slow.usual:.0%}"
        )
        replaced = False
        pays = custody.size_without_one(draft) * slow.speed_without > draft.job.size
        pays = pays and draft.job.may_restart(draft.settings)
        if pays and (ailments or self._policy.stragglers == "replace"):
            rank = None if ailments else slow.rank
            quarantine = Quarantine(summary, soft=True, probation=True, rank=rank)
            replaced = custody.confine(draft, name, quarantine)
        reported_at = self._reported_at.get((name, slow.rank), -math.inf)
        if not replaced and draft.now < reported_at + _REPORT_AGAIN_S:
            return
        self._reported_at[name, slow.rank] = draft.now
        lines = [summary, *(ailment.text for ailment in ailments)]
        blame, gpu = (Blame.GPU, ailments[0].gpu) if ailments else (None, None)
        if not ailments and slow.rank in draft.job.lessons.cursed:
            blame = Blame.USER
            lines.append("it was slow on another node too: look at its data or its code")
        fault = Fault("straggler", name, [slow.rank], "\n".join(lines), blame, gpu)
        draft.incident(fault, "quarantine" if replaced else "report")
