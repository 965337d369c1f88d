"""The leader's decisions about the job: who is in it, whose fault it was, and what comes next.

A restart is two records. The first halts the generation and names the cause. The second forms the
next, as soon as every node of the last has answered that its workers are gone, or is lost.
"""

import math
from dataclasses import replace

from elasticd.agent.core import budget as budgets
from elasticd.agent.core import seating
from elasticd.agent.core.attempt import SETTLE_S, START_UP_S
from elasticd.agent.core.draft import Draft
from elasticd.agent.core.knowledge import Policy
from elasticd.agent.core.messages import Failure, Phase, Report
from elasticd.agent.core.record import (
    EXIT_FAILED,
    EXIT_STOPPED,
    JobState,
    Member,
    Record,
    Verdict,
)
from elasticd.agent.core.roster import Contact, Roster

# When a node dies or is told to stop, its workers may get the signal just before its agent does.
SIGNAL_RACE_S = 0.05
# A leader that is leaving waits so long for the others, in case the whole job is being stopped.
HANDOVER_S = 0.3
# A joiner may keep a larger generation waiting while it warms up, or while more keep coming.
MAX_BATCH_S = 60.0
FIRST_HOLD_S, MAX_HOLD_S, FORGIVEN_S = 10.0, 600.0, 3600.0
_NAMES_SHOWN = 16

Seated = list[tuple[Member, Contact, Report]]


class Coordinator:
    def __init__(self, policy: Policy, roster: Roster) -> None:
        self._policy = policy
        self._settings = policy.settings
        self._roster = roster
        self.wake_at = math.inf
        self._start_at = 0.0
        self._formed_at = roster.began_at
        self._failed_at: float | None = None  # until the job is under way again
        self._short_since: float | None = None

    def decide(self, record: Record, now: float) -> Record | None:
        """Returns the next record, if one is called for."""
        self.wake_at = math.inf
        draft = Draft(record, now)
        rules = (self._lose, self._admit, self._follow_progress, self._part, self._judge)
        for rule in (*rules, self._grow, self._form):
            if not draft.job.verdict:
                rule(draft)
        return draft.finish()

    def _lose(self, draft: Draft) -> None:
        for member in draft.present:
            name, contact = member.peer.name, self._roster.of(member.peer)
            training = member.active and draft.job.live
            why = self._roster.loss(contact, training, draft.now) if contact else "it was restarted"
            report = contact.report if contact else None
            if why is None or (training and report and report.phase is Phase.DONE):
                continue
            if contact:
                self._roster.remove(name)
            ranks = draft.ranks_of(member)
            del draft.members[name]  # it goes to the end, where the most recently lost are
            if not (report and report.leaving):
                draft.members[name] = replace(
                    member, active=False, lost=why, losses=member.losses + 1
                )
                if self._settings.rdzv_backend != "alone":
                    action = "restart" if member.active else "report"
                    draft.incident("node_lost", name, ranks, action, f"node {name} is lost: {why}")
            if training:
                silent_since = contact.heard_at if contact and "silent" in why else draft.now
                self._fault(draft, f"node {name} is lost", silent_since)

    def _admit(self, draft: Draft) -> None:
        joined = []
        for name, contact in list(self._roster.contacts.items()):
            known = draft.members.get(name)
            if known and not known.lost:
                if known.losses and draft.now - contact.since > FORGIVEN_S:
                    draft.members[name] = replace(known, losses=0)
            elif self._roster.loss(contact, False, draft.now):
                self._roster.remove(name)
            elif contact.report and not contact.report.leaving:
                seat, losses = (known.seat, known.losses) if known else (None, 0)
                draft.members[name] = Member(contact.peer, seat, losses=losses)
                joined.append(name)
        if joined and draft.job.started and self._settings.rdzv_backend != "alone":
            draft.note("nodes_joined", count=len(joined), nodes=joined[:_NAMES_SHOWN])

    def _follow_progress(self, draft: Draft) -> None:
        seated = self._seated(draft)
        reports = [report for _, _, report in seated]
        begun = sum(report.phase is not Phase.STARTING for report in reports)
        if draft.job.live and draft.job.state is not JobState.RUNNING and begun == draft.job.size:
            self._announce(draft, reports)
        for report in reports:
            if report.resumed_from is not None and draft.job.resumed_from is None:
                self._reach(draft, report.resumed_from)
                draft.update(resumed_from=report.resumed_from)
        saved = max((report.saved_step or 0 for report in reports), default=0)
        if saved > (draft.job.durable_step or 0):
            self._reach(draft, saved)
            draft.note("checkpoint", step=saved)
        under_way = any(report.under_way for report in reports)
        if self._failed_at is not None and draft.job.state is JobState.RUNNING and under_way:
            seconds = round(draft.now - self._failed_at, 4)
            draft.note("recovered", seconds=seconds, step=draft.job.resumed_from)
            self._failed_at = None

    def _announce(self, draft: Draft, reports: list[Report]) -> None:
        job = draft.job
        why_cold = next((report.cold_reason for report in reports if report.cold_reason), None)
        draft.note(
            "generation",
            world_size=job.size * self._settings.nproc_per_node,
            node_count=job.size,
            start="cold" if why_cold else "warm",
            cold_reason=why_cold if job.restarts else None,
        )
        draft.update(state=JobState.RUNNING, reason="the workers are running")

    def _reach(self, draft: Draft, step: int) -> None:
        draft.update(budget=budgets.reach(draft.job.budget, step), durable_step=step or None)

    def _part(self, draft: Draft) -> None:
        leavers = [(m, c, r) for m, c, r in self._reporting(draft.present) if r.leaving]
        everyone = len(leavers) == len(draft.present)
        for member, contact, report in leavers:
            name = member.peer.name
            if member.active and report.phase is not Phase.DONE:
                draft.halt(f"node {name} is leaving: {report.leaving}", patient=not report.broken)
            if everyone or (report.busy and not report.broken):
                continue
            if member.peer == self._policy.me and self._wait(draft, contact.leaving_at, HANDOVER_S):
                continue
            if member.active and draft.job.live:
                continue  # it is done, and the job is about to be
            del draft.members[name]
            self._note_leaving(draft, member, report)
        if everyone and not any(r.busy and not r.broken for _, _, r in leavers):
            broken = [(member, report) for member, _, report in leavers if report.broken]
            for member, report in broken:
                self._note_leaving(draft, member, report)
            if broken:
                draft.end(Verdict(JobState.FAILED, EXIT_FAILED, str(broken[0][1].leaving)))
            elif not draft.job.live:
                reason = leavers[0][2].leaving if leavers else "every node has left"
                draft.end(Verdict(JobState.STOPPED, EXIT_STOPPED, str(reason)))

    def _note_leaving(self, draft: Draft, member: Member, report: Report) -> None:
        name, reason = member.peer.name, str(report.leaving)
        if report.broken:
            draft.incident("node_fault", name, draft.ranks_of(member), "quarantine", reason)
        else:
            draft.note("node_left", node=name, reason=reason)

    def _judge(self, draft: Draft) -> None:
        if not draft.job.live:
            return
        seated = self._seated(draft)
        phases = [report.phase for _, _, report in seated]
        if phases.count(Phase.DONE) == draft.job.size:
            draft.end(Verdict(JobState.SUCCEEDED, 0, "every worker exited with status 0"))
        elif culprit := self._culprit(draft, seated):
            self._blame(draft, seated, *culprit)
        elif Phase.STOPPED in phases:
            name = seated[phases.index(Phase.STOPPED)][0].peer.name
            self._fault(draft, f"node {name} was cut off, and stopped its workers", draft.now)

    def _culprit(
        self, draft: Draft, seated: Seated
    ) -> tuple[Member, Report, Failure, float] | None:
        """Hosts' clocks differ, so "first" is the order in which this one heard of it."""
        troubled = [(c.troubled_at, m, r) for m, c, r in seated if c.troubled_at is not None]
        if not troubled:
            return None
        at, member, report = min(
            troubled, key=lambda one: (bool(one[2].failure and one[2].failure.lost_peer), one[0])
        )
        failure = report.failure
        if failure is None:
            return None
        if not failure.lost_peer:
            racing = draft.job.size > 1 and not failure.signature
            return (
                None
                if racing and self._wait(draft, at, SIGNAL_RACE_S)
                else (member, report, failure, at)
            )
        ended = [one for one in seated if one[2].phase in (Phase.FAILED, Phase.DONE)]
        if len(ended) < draft.job.size and self._wait(
            draft, at, SETTLE_S + self._settings.node_timeout
        ):
            return None
        for leaver, _, its_report in ended:
            if its_report.phase is Phase.DONE:
                rank = draft.ranks_of(leaver)[0]
                summary = (
                    f"rank {rank} exited with status 0 while rank {failure.rank} still needed it"
                )
                return leaver, its_report, Failure(rank, failure.at, summary), at
        return member, report, failure, at

    def _blame(
        self,
        draft: Draft,
        seated: Seated,
        member: Member,
        report: Report,
        failure: Failure,
        at: float,
    ) -> None:
        if draft.job.state is not JobState.RUNNING:
            self._announce(draft, [report for _, _, report in seated])
        verdict = None
        if failure.exit_status is not None:
            verdict = Verdict(JobState.FAILED, failure.exit_status, failure.summary)
        elif not report.excused:
            under_way = (
                any(r.under_way for _, _, r in seated) or draft.now > self._formed_at + START_UP_S
            )
            budget = budgets.charge(draft.job.budget, under_way, draft.now)
            draft.update(budget=budget)
            self._start_at = draft.now + budgets.backoff_s(budget)
            if why := budgets.exhausted(budget, self._settings.max_restarts):
                verdict = Verdict(JobState.FAILED, EXIT_FAILED, f"gave up: {why}")
        evidence = f"{failure.summary}\n{failure.detail}".strip()
        action = "fail" if verdict else "restart"
        draft.incident("crash", member.peer.name, [failure.rank], action, evidence)
        self._fault(draft, failure.summary, at)
        if verdict:
            draft.end(verdict)

    def _fault(self, draft: Draft, reason: str, at: float) -> None:
        if self._failed_at is None or draft.now > self._formed_at + START_UP_S:
            self._failed_at = at
        draft.halt(reason)

    def _grow(self, draft: Draft) -> None:
        job = draft.job
        if job.state is not JobState.RUNNING or job.size == self._settings.max_nodes:
            return
        if any(report.phase is not Phase.RUNNING for _, _, report in self._seated(draft)):
            return  # it is about to end, one way or the other
        joiners = [one for one in self._ready(draft) if not self._is_held(draft, *one[:2])]
        size = self._settings.size_for(job.size + len(joiners))
        if size > job.size and not self._is_batching(draft, joiners, size):
            draft.note("growing", node_count=size)
            draft.halt(f"growing from {job.size} to {size} nodes", patient=True)

    def _form(self, draft: Draft) -> None:
        job = draft.job
        if job.live:
            return
        ready = self._ready(draft)
        answered = {member.peer.name for member, _, _ in ready}
        for member in draft.present:
            # A node that trained must have stopped. A spare only gets time to find a new leader.
            if member.peer.name not in answered and (
                member.active or self._wait(draft, self._roster.began_at, self._settings.beat_s)
            ):
                return
        steady = [one for one in ready if not self._is_held(draft, *one[:2])]
        ready = steady if self._settings.size_for(len(steady)) else ready
        size = self._settings.size_for(len(ready))
        if not size:
            self._wait_for_nodes(draft, len(ready))
            return
        self._short_since = None
        gathering = job.state is JobState.WAITING or not job.started
        if gathering and self._is_batching(draft, ready, size):
            draft.update(state=JobState.WAITING, reason="giving more nodes a moment to join")
        elif not self._wait(draft, self._start_at, 0):
            self._start(draft, ready, size)

    def _start(self, draft: Draft, ready: Seated, size: int) -> None:
        job = draft.job
        seats = seating.seat([member for member, _, _ in ready], size)
        for name, member in draft.members.items():
            if name in seats or member.active:
                draft.members[name] = replace(member, active=name in seats, seat=seats.get(name))
        first, _, report = next(one for one in ready if seats.get(one[0].peer.name) == 0)
        draft.update(
            generation=job.generation + 1,
            restarts=job.restarts + 1,
            live=True,
            size=size,
            master=f"{first.peer.address.rpartition(':')[0]}:{report.port}",
            state=JobState.RECOVERING if job.started else JobState.STARTING,
            reason="starting the workers",
            resumed_from=None,
        )
        self._formed_at = draft.now

    def _wait_for_nodes(self, draft: Draft, ready: int) -> None:
        if self._short_since is None:
            self._short_since = draft.now
        lost = [name for name, member in draft.members.items() if member.lost][-_NAMES_SHOWN:]
        have = f"{ready} of the {self._settings.min_nodes} nodes that the job needs"
        have += f" (lost: {', '.join(lost)})" if lost else ""
        timeout_s = self._policy.join_timeout_s
        if not self._wait(draft, self._short_since, timeout_s):
            reason = f"only {have} after {timeout_s:g} s: --rdzv-conf join_timeout=N waits longer"
            draft.end(Verdict(JobState.FAILED, EXIT_FAILED, reason))
        elif ready == len(draft.present) and draft.job.reason != f"has {have}":
            draft.update(state=JobState.WAITING, reason=f"has {have}")
            draft.note("waiting", reason=draft.job.reason, seconds=timeout_s)

    def _is_batching(self, draft: Draft, joiners: Seated, size: int) -> bool:
        arrivals = [contact.since for _, contact, _ in joiners]
        if not self._wait(draft, min(arrivals), max(MAX_BATCH_S, self._policy.last_call_s)):
            return False
        if draft.job.live and any(report.warming for _, _, report in joiners):
            return True
        more_could_help = size < self._settings.max_nodes
        return more_could_help and self._wait(draft, max(arrivals), self._policy.last_call_s)

    def _is_held(self, draft: Draft, member: Member, contact: Contact) -> bool:
        """A node that keeps getting lost has to stay a while before the job depends on it."""
        if member.active or member.losses < 2:
            return False
        hold_s = min(MAX_HOLD_S, FIRST_HOLD_S * 2 ** min(member.losses - 2, 16))
        return self._wait(draft, contact.since, hold_s)

    def _wait(self, draft: Draft, since: float | None, seconds: float) -> bool:
        """Is it too early? Then the leader is woken when it no longer is."""
        if since is None or draft.now >= since + seconds:
            return False
        self.wake_at = min(self.wake_at, since + seconds)
        return True

    def _reporting(self, members: list[Member]) -> Seated:
        contacts = ((member, self._roster.of(member.peer)) for member in members)
        return [(member, c, c.report) for member, c in contacts if c and c.report]

    def _seated(self, draft: Draft) -> Seated:
        active = self._reporting([member for member in draft.present if member.active])
        generation = draft.job.generation
        return [
            one
            for one in active
            if one[2].generation == generation and one[2].phase is not Phase.IDLE
        ]

    def _ready(self, draft: Draft) -> Seated:
        """The nodes that could start a generation now. A spare that has missed beats could not."""
        recently = draft.now - self._settings.node_timeout / 2
        return [
            (member, contact, report)
            for member, contact, report in self._reporting(draft.present)
            if report.port is not None
            and report.generation == draft.job.generation
            and not report.leaving
            and not (member.active and draft.job.live)
            and contact.heard_at > recently
        ]
