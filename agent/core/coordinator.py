"""The leader's decisions about the job: who is in it, and what comes next.

A restart is two records. The first halts the generation and names the cause. The second forms the
next, as soon as every node of the last has answered that its workers are gone, or is lost.
"""

import math
from collections import deque
from dataclasses import replace

from elasticd.agent.core import budget as budgets
from elasticd.agent.core import custody, seating
from elasticd.agent.core.draft import Draft, Fault, Seated
from elasticd.agent.core.faults import HealthPolicy
from elasticd.agent.core.judge import Judge, Timeline
from elasticd.agent.core.knowledge import Policy
from elasticd.agent.core.ledger import Ledger
from elasticd.agent.core.messages import Order, Phase
from elasticd.agent.core.plans import Plans
from elasticd.agent.core.record import (
    EXIT_FAILED,
    JobState,
    Member,
    Record,
    Verdict,
)
from elasticd.agent.core.roster import Contact, Roster
from elasticd.agent.core.scout import Scout
from elasticd.agent.core.signs import Blame

# A joiner may keep a larger generation waiting while it warms up, or while more keep coming.
MAX_BATCH_S = 60.0
FIRST_HOLD_S, MAX_HOLD_S, FORGIVEN_S = 10.0, 600.0, 3600.0
_NAMES_SHOWN = 16


class Coordinator:
    def __init__(self, policy: Policy, roster: Roster, ledger: Ledger) -> None:
        self._policy = policy
        self._settings = policy.settings
        self._roster = roster
        self._ledger = ledger
        self._plans = Plans(policy, ledger)
        self.wake_at = math.inf
        self.orders: deque[Order] = deque(maxlen=256)
        self._health = policy.health or HealthPolicy()
        self.timeline = Timeline(formed_at=roster.began_at)
        self._judge = Judge(self._health, self.timeline, ledger)
        self.scout = Scout(policy.surveys, policy.join_timeout_s)
        self._confined_at: dict[str, float] = {}
        self._short_since: float | None = None

    def decide(self, record: Record, now: float) -> Record | None:
        """Returns the next record, if one is called for."""
        draft, judge, plans = Draft(record, self._roster, now), self._judge, self._plans
        for rule in (self._lose, self._admit, self._follow_progress, plans.part, self._obey):
            if not draft.job.verdict:
                rule(draft)
        for rule in (
            # A cause comes before its symptoms, since the first to halt the job has the incident.
            *(judge.hear_alarms, judge.find_hang, judge.find_crash, self._finish),
            *(
                judge.sideline_the_cut_off,
                judge.find_straggler,
                self.scout.watch,
                self._keep_out,
                self._grow,
                plans.wind_down,
                self._form,
            ),
        ):
            if not draft.job.ending:
                rule(draft)
        plans.conclude(draft)
        self.wake_at = draft.wake_at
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
                    fault = Fault(
                        "node_lost", name, ranks, f"node {name} is lost: {why}", Blame.NODE
                    )
                    draft.incident(fault, action)
            if training:
                silent_since = contact.heard_at if contact and "silent" in why else draft.now
                self.timeline.halt(draft, f"node {name} is lost", silent_since)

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
                known = known or Member(contact.peer, quarantine=contact.report.quarantine)
                heard = known.alarms_heard if known.peer == contact.peer else 0
                draft.members[name] = replace(
                    known, peer=contact.peer, lost=None, alarms_heard=heard, draining=None
                )
                joined.append(name)
        if joined and draft.job.started and self._settings.rdzv_backend != "alone":
            draft.note("nodes_joined", count=len(joined), nodes=joined[:_NAMES_SHOWN])

    def _follow_progress(self, draft: Draft) -> None:
        seated = draft.seated()
        reports = [report for _, _, report in seated]
        begun = sum(report.phase is not Phase.STARTING for report in reports)
        if draft.job.live and draft.job.state is not JobState.RUNNING and begun == draft.job.size:
            draft.announce()
        for report in reports:
            if report.resumed_from is not None and draft.job.resumed_from is None:
                self._reach(draft, report.resumed_from)
                draft.update(lessons=replace(draft.job.lessons, has_steps=True))
                draft.update(resumed_from=report.resumed_from, restored_from=report.restored_from)
                if report.restored_from:
                    draft.note("restored", step=report.resumed_from, tier=report.restored_from)
        own_save = max((report.saved_step or 0 for report in reports), default=0)
        if own_save:
            draft.update(lessons=replace(draft.job.lessons, has_saved=True))
        if own_save > (draft.job.durable_step or 0) and not self._policy.surveys:
            self._reach(draft, own_save)
            draft.update(durable_step=own_save, saved_at=round(draft.now, 3))
            draft.note("checkpoint", step=own_save, directory=None)
        directive = self._ledger.directive
        series, saved = directive.series, directive.durable_step
        if (
            series
            and series.start is not None
            and series.staging
            and saved != draft.job.durable_step
        ):
            draft.update(durable_step=saved)
            if saved and saved != series.disk_step:
                self._reach(draft, saved)
                draft.update(saved_at=round(draft.now, 3))
                draft.note("checkpoint", step=saved, directory=series.directory)
        setback = directive.setback
        if (setback and setback.reason) != draft.job.save_problem:
            draft.update(save_problem=setback and setback.reason)
            if setback:
                draft.note("checkpoint_failed", step=setback.key.step, reason=setback.reason)
        under_way = any(report.under_way for report in reports)
        if (
            self.timeline.failed_at is not None
            and draft.job.state is JobState.RUNNING
            and under_way
        ):
            seconds = round(draft.now - self.timeline.failed_at, 4)
            job = draft.job
            draft.note("recovered", seconds=seconds, step=job.resumed_from, tier=job.restored_from)
            self.timeline.failed_at = None

    def _reach(self, draft: Draft, step: int) -> None:
        draft.update(budget=budgets.reach(draft.job.budget, step))

    def _obey(self, draft: Draft) -> None:
        while self.orders:
            self._plans.obey(draft, self.orders.popleft())

    def _keep_out(self, draft: Draft) -> None:
        confined = [one for one in draft.reporting(draft.present) if one[0].quarantine]
        since = {m.peer.name: self._confined_at.get(m.peer.name, draft.now) for m, _, _ in confined}
        self._confined_at = since
        for member, _, report in confined:
            name = member.peer.name
            is_on_probation = member.quarantine and member.quarantine.probation
            if member.active and draft.job.live:
                self._plans.halt(draft, f"node {name} is quarantined")
            elif member.active and not report.busy:
                draft.change(name, active=False)
            elif is_on_probation and not draft.wait(since[name], self._health.probation_s):
                custody.release(draft, name, "its probation is over")
        if confined and not draft.job.live:
            custody.release_if_needed(draft)

    def _finish(self, draft: Draft) -> None:
        if not draft.job.live:
            return
        seated = draft.seated()
        phases = [report.phase for _, _, report in seated]
        if phases.count(Phase.DONE) == draft.job.size:
            self._judge_the_finish(draft, seated)
        elif Phase.STOPPED in phases:
            name = seated[phases.index(Phase.STOPPED)][0].peer.name
            self.timeline.halt(
                draft, f"node {name} was cut off, and stopped its workers", draft.now
            )

    def _judge_the_finish(self, draft: Draft, seated: Seated) -> None:
        if not self.scout.is_current(draft, "finish"):
            return
        job, last_step = draft.job, self._policy.last_step
        steps = [job.durable_step, *(contact.vitals.step for _, contact, _ in seated)]
        steps += [0] if self._policy.surveys and job.resume is None else []
        step = max((step for step in steps if step is not None), default=None)
        if last_step and step is not None and step < last_step:
            self._judge.convict_of_quitting(draft, step, last_step)
        else:
            draft.end(Verdict(JobState.SUCCEEDED, 0, "every worker exited with status 0"))

    def _grow(self, draft: Draft) -> None:
        job = draft.job
        if (
            job.state is not JobState.RUNNING
            or job.winding_down
            or job.size == self._settings.max_nodes
        ):
            return
        if any(report.phase is not Phase.RUNNING for _, _, report in draft.seated()):
            return  # it is about to end, one way or the other
        joiners = [one for one in self._ready(draft) if not self._is_held(draft, *one[:2])]
        size = draft.size_for(job.size + len(joiners))
        if size > job.size and not self._is_batching(draft, joiners, size):
            draft.note("growing", node_count=size)
            self._plans.halt(draft, f"growing from {job.size} to {size} nodes")

    def _form(self, draft: Draft) -> None:
        job = draft.job
        if job.live or self._policy.is_idle:
            return
        ready = self._ready(draft)
        answered = {member.peer.name for member, _, _ in ready}
        for member in draft.present:
            # A node that trained must have stopped. A spare only gets time to find a new leader.
            if member.peer.name not in answered and (
                member.active
                or (
                    not member.quarantine
                    and draft.wait(self._roster.began_at, self._settings.beat_s)
                )
            ):
                return
        if job.paused:
            draft.update(state=JobState.PAUSED, reason="`elasticctl resume` goes on")
            return
        if ready and not self.scout.is_current(draft, "launch"):
            return
        steady = [one for one in ready if not self._is_held(draft, *one[:2])]
        ready = steady if draft.size_for(len(steady)) else ready
        size = draft.size_for(len(ready))
        if not size:
            self._wait_for_nodes(draft, len(ready))
            return
        self._short_since = None
        gathering = job.state is JobState.WAITING or not job.started
        if gathering and self._is_batching(draft, ready, size):
            draft.update(state=JobState.WAITING, reason="giving more nodes a moment to join")
        elif not draft.wait(self.timeline.start_at, 0):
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
            culprits=(),
            afresh=False,
            resumed_from=None,
            restored_from=None,
        )
        self.timeline.formed_at = draft.now

    def _wait_for_nodes(self, draft: Draft, ready: int) -> None:
        if self._short_since is None:
            self._short_since = draft.now
        lost = [name for name, member in draft.members.items() if member.lost][-_NAMES_SHOWN:]
        have = f"{ready} of the {self._settings.min_nodes} nodes that the job needs"
        if (resume := draft.job.resume) and resume.world_size:
            workers = f"{ready * self._settings.nproc_per_node} workers"
            have = f"{workers}, and the ZeRO shards of {resume.path} need {resume.world_size}"
        have += f" (lost: {', '.join(lost)})" if lost else ""
        confined = [member.peer.name for member in draft.present if member.quarantine]
        have += f" (quarantined: {', '.join(confined[:_NAMES_SHOWN])})" if confined else ""
        timeout_s = self._policy.join_timeout_s
        if not draft.wait(self._short_since, timeout_s):
            reason = f"only {have} after {timeout_s:g} s: --rdzv-conf join_timeout=N waits longer"
            draft.end(Verdict(JobState.FAILED, EXIT_FAILED, reason))
        elif ready + len(confined) == len(draft.present) and draft.job.reason != f"has {have}":
            draft.update(state=JobState.WAITING, reason=f"has {have}")
            draft.note("waiting", reason=draft.job.reason, seconds=timeout_s)

    def _is_batching(self, draft: Draft, joiners: Seated, size: int) -> bool:
        arrivals = [contact.since for _, contact, _ in joiners]
        if not draft.wait(min(arrivals), max(MAX_BATCH_S, self._policy.last_call_s)):
            return False
        if draft.job.live and any(report.warming for _, _, report in joiners):
            return True
        more_could_help = size < self._settings.max_nodes
        return more_could_help and draft.wait(max(arrivals), self._policy.last_call_s)

    def _is_held(self, draft: Draft, member: Member, contact: Contact) -> bool:
        """A node that keeps getting lost has to stay a while before the job depends on it."""
        if member.active or member.losses < 2:
            return False
        hold_s = min(MAX_HOLD_S, FIRST_HOLD_S * 2 ** min(member.losses - 2, 16))
        return draft.wait(contact.since, hold_s)

    def _ready(self, draft: Draft) -> Seated:
        """The nodes that could start a generation now. A spare that has missed beats could not."""
        recently = draft.now - self._settings.node_timeout / 2
        return [
            (member, contact, report)
            for member, contact, report in draft.reporting(draft.present)
            if report.port is not None
            and report.generation == draft.job.generation
            and not (report.leaving or member.draining or member.quarantine)
            and not report.stock.is_sealing
            and not (member.active and draft.job.live)
            and contact.heard_at > recently
        ]
