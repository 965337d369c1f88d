"""The leader's decisions about the job: who is in it, and what comes next.

A restart halts the generation and names the cause. The next forms as soon as every node of the last
has answered that its workers are gone, or is lost. If that is so already, one record does both.
"""

import math
from collections import deque
from dataclasses import replace

from elasticd.agent.core import custody, milestones
from elasticd.agent.core.draft import NAMES_SHOWN, Draft, Fault, Seated
from elasticd.agent.core.faults import HealthPolicy
from elasticd.agent.core.final_save import FinalSave
from elasticd.agent.core.forming import Forming
from elasticd.agent.core.judge import Judge, Timeline
from elasticd.agent.core.knowledge import Policy
from elasticd.agent.core.ledger import Ledger
from elasticd.agent.core.messages import Order, Phase
from elasticd.agent.core.plans import Plans
from elasticd.agent.core.record import Halt, JobState, Member, Record, Verdict
from elasticd.agent.core.roster import Roster
from elasticd.agent.core.scout import Scout
from elasticd.agent.core.signs import Blame

FORGIVEN_S = 3600.0


class Coordinator:
    def __init__(self, policy: Policy, roster: Roster, ledger: Ledger) -> None:
        self._policy = policy
        self._settings = policy.settings
        self._roster = roster
        self._ledger = ledger
        self._plans = Plans(policy, ledger)
        self._final_save = FinalSave(ledger, roster.began_at)
        self.wake_at = math.inf
        self.orders: deque[Order] = deque(maxlen=256)
        self._health = policy.health or HealthPolicy()
        self.timeline = Timeline(formed_at=roster.began_at)
        self._judge = Judge(self._health, self.timeline, ledger)
        self.scout = Scout(policy.surveys, policy.join_timeout_s)
        self._confined_at: dict[str, float] = {}
        self._forming = Forming(policy, roster, self._plans, self.scout, self.timeline)

    def decide(self, record: Record, now: float) -> Record | None:
        """Returns the next record, if one is called for."""
        draft, judge, plans = Draft(record, self._roster, now), self._judge, self._plans
        for rule in (self._lose, self._admit, self._follow_progress, plans.part, self._obey):
            if not draft.job.verdict:
                rule(draft)
        for rule in (
            # A cause comes before its symptoms, since the first to halt the job has the incident.
            *(judge.hear_alarms, judge.find_weights_not_finite, judge.find_hang, judge.find_crash),
            *(self._pause_if_scripts_differ, self._finish),
            *(judge.sideline_the_cut_off, judge.find_straggler, self.scout.watch, self._keep_out),
            *(self._forming.grow, plans.wind_down, plans.stop_when_saved, self._forming.form),
        ):
            if not draft.job.ending:
                rule(draft)
        self._final_save.conclude(draft)
        self.wake_at = draft.wake_at
        return draft.finish()

    def _lose(self, draft: Draft) -> None:
        for member in draft.present:
            name, contact = member.peer.name, self._roster.of(member.peer)
            training = member.active and draft.job.live
            why = self._roster.loss(contact, training, draft.now) if contact else "it was restarted"
            report = contact.report if contact else None
            if why is None or (training and report and report.is_done(draft.job.generation)):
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
                    action = "restart" if draft.job.may_restart(self._settings) else "fail"
                    action = action if member.active else "report"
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
            draft.note("nodes_joined", count=len(joined), nodes=joined[:NAMES_SHOWN])

    def _follow_progress(self, draft: Draft) -> None:
        milestones.follow(draft, self._ledger.directive, self.timeline, self._policy.surveys)

    def _obey(self, draft: Draft) -> None:
        while self.orders:
            self._plans.obey(draft, self.orders.popleft())

    def _pause_if_scripts_differ(self, draft: Draft) -> None:
        """A script may be edited between generations, but then on every node."""
        nodes = {r.script_digest: m.peer.name for m, _, r in draft.seated() if r.script_digest}
        if draft.job.live and len(nodes) > 1:
            first, second, *_ = nodes.values()
            reason = (
                f"a script that differs between nodes {first} and {second}. Give all nodes the "
                "same file, and run `elasticctl resume`"
            )
            draft.update(paused=True)
            draft.note("paused", reason=reason)
            draft.halt(reason, Halt.PLANNED)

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
