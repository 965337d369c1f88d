"""As the leader: changes that somebody has asked for. They lose no step.

The ranks agree on a last step and take a snapshot of it. Only then are they stopped. A node that
is leaving stays until its parts of that are on another node, or on disk.
"""

from elasticd.agent.core import custody, unsaved_work
from elasticd.agent.core.draft import Draft, Fault
from elasticd.agent.core.faults import Quarantine
from elasticd.agent.core.final_save import LAST_SAVE_S
from elasticd.agent.core.knowledge import Policy
from elasticd.agent.core.ledger import Ledger
from elasticd.agent.core.messages import Order, Report
from elasticd.agent.core.record import (
    EXIT_FAILED,
    EXIT_STOPPED,
    Halt,
    JobState,
    Member,
    OperatorCommand,
    Verdict,
)
from elasticd.agent.core.roster import Contact
from elasticd.agent.core.signs import Blame

# A leader that is leaving waits so long for the others, in case the whole job is being stopped.
HANDOVER_S = 0.3


class Plans:
    def __init__(self, policy: Policy, ledger: Ledger) -> None:
        self._policy = policy
        self._ledger = ledger
        self._since: dict[str, tuple[int, float]] = {}  # by what is awaited: generation and time

    def halt(self, draft: Draft, reason: str) -> None:
        if not (self._ledger.can_park and any(r.under_way for _, _, r in draft.seated())):
            draft.halt(reason, Halt.PLANNED)
        elif draft.job.live and not draft.job.winding_down:
            draft.update(winding_down=reason, reason=f"agreeing on a last step: {reason}")

    def wind_down(self, draft: Draft) -> None:
        reason, ledger = draft.job.winding_down, self._ledger
        if reason is None:
            return
        if any(report.is_saving for _, _, report in draft.seated()):
            self._since.pop("parking", None)  # that phase has its own deadline
            return
        is_parking = ledger.can_park and not ledger.is_parked
        has_time = self._wait(draft, "parking", self._policy.stop_grace_s)
        if not (is_parking and (has_time or self._would_lose_steps(draft))):
            draft.halt(reason, Halt.PLANNED)

    def obey(self, draft: Draft, order: Order) -> None:
        member, reason = draft.members.get(order.node), order.reason[:1000]
        command = OperatorCommand(order.verb, reason, order.force)
        match order.verb:
            case "release" if member:
                custody.release(draft, order.node, "an operator has said so")
            case "quarantine" if member and member.quarantine != Quarantine(reason):
                custody.confine(draft, order.node, Quarantine(reason))
                draft.note("quarantined", node=order.node, reason=reason)
            case "drain" if member and not member.lost:
                draft.change(order.node, draining=reason)
            case "rescue" if order.rescue:
                self._ledger.want_rescue(order.rescue)
            case "stop" if order.force or self._ledger.directive.series is None:
                draft.update(command=command)
                _drain_all(draft, reason)
            case _ if draft.job.is_stop_requested:
                pass
            case "stop":
                self._since.pop("saving", None)
                draft.update(command=command)
                self.halt(draft, reason)
            case "restart" if order.generation == draft.job.generation:
                draft.update(afresh_after=draft.job.generation, command=command)
                self.halt(draft, reason)
            case "pause":
                if not draft.job.paused:
                    draft.note("paused", reason=reason)
                draft.update(paused=True, command=command)
                self.halt(draft, reason)
            case "resume" if draft.job.paused:
                draft.update(paused=False)
                draft.note("resumed")

    def stop_when_saved(self, draft: Draft) -> None:
        """Lets the nodes exit once the last step is on disk, or pauses the job if it cannot be."""
        job, ledger = draft.job, self._ledger
        if job.command is None or not job.is_stop_requested or job.live:
            return
        if all(member.draining for member in draft.present):
            return
        has_time = self._wait(draft, "saving", LAST_SAVE_S)
        reports = [report for _, _, report in draft.reporting(draft.present)]
        if has_time and any(report.stock.is_open or report.stock.is_sealing for report in reports):
            return
        step = unsaved_work.unsaved_snapshot_step(draft, ledger)
        if step is None:
            _drain_all(draft, job.command.reason)
        elif ledger.last_save_has_failed or not has_time:
            draft.update(paused=True, command=OperatorCommand("pause", job.command.reason))
            problem = job.save_problem or "the save has not finished"
            draft.note("stop_refused", step=step, reason=problem)
            draft.note("paused", reason=f"a stop that could not save step {step}")
        else:
            draft.update(state=JobState.WAITING, reason=f"saving step {step}: {job.command.reason}")

    def part(self, draft: Draft) -> None:
        leavers = [(m, c, r) for m, c, r in draft.reporting(draft.present) if r.leaving]
        told = {member.peer.name for member, _, _ in leavers}
        everyone = all(member.draining or member.peer.name in told for member in draft.present)
        for member, contact, report in leavers:
            name = member.peer.name
            if member.active and report.broken:
                draft.halt(f"node {name} is leaving: {report.leaving}", Halt.FAULT)
            elif member.active and not report.is_done(draft.job.generation):
                self.halt(draft, f"node {name} is leaving: {report.leaving}")
            if not (everyone or self._has_to_stay(draft, member, contact, report)):
                del draft.members[name]
                _note_leaving(draft, member, report)
        if draft.job.ending or not everyone or len(leavers) < len(draft.present):
            return
        if not any(report.busy and not report.broken for _, _, report in leavers):
            broken = [(member, report) for member, _, report in leavers if report.broken]
            for member, report in broken:
                _note_leaving(draft, member, report)
            if broken:
                draft.end(Verdict(JobState.FAILED, EXIT_FAILED, str(broken[0][1].leaving)))
            elif not draft.job.live:
                reason = leavers[0][2].leaving if leavers else "every node has left"
                draft.end(Verdict(JobState.STOPPED, EXIT_STOPPED, str(reason)))

    def _would_lose_steps(self, draft: Draft) -> bool:
        """Whether halting now would lose steps that the operator has not agreed to lose."""
        command, newest = draft.job.command, self._ledger.directive.newest
        if command is None or command.force:
            return False
        kept_step = max(unsaved_work.last_saved_step(draft), newest.step if newest else 0)
        return (unsaved_work.last_completed_step(draft) or 0) > kept_step

    def _has_to_stay(self, draft: Draft, member: Member, contact: Contact, report: Report) -> bool:
        if (report.busy and not report.broken) or (member.active and draft.job.live):
            return True
        if member.peer == self._policy.me and draft.wait(contact.leaving_at, HANDOVER_S):
            return True
        goes_on = bool(draft.size_for(len(custody.usable(draft))))
        is_needed = report.stock.is_sealing or self._ledger.needs(member.peer.name, goes_on)
        patience_s = 2 * self._policy.stop_grace_s if goes_on else LAST_SAVE_S
        return is_needed and not report.hurried and draft.wait(contact.leaving_at, patience_s)

    def _wait(self, draft: Draft, what: str, seconds: float) -> bool:
        generation, since = self._since.get(what, (None, 0.0))
        if generation != draft.job.generation:
            generation, since = self._since[what] = (draft.job.generation, draft.now)
        return draft.wait(since, seconds)


def _drain_all(draft: Draft, reason: str) -> None:
    for member in draft.present:
        draft.change(member.peer.name, draining=reason)


def _note_leaving(draft: Draft, member: Member, report: Report) -> None:
    name, reason = member.peer.name, str(report.leaving)
    if report.broken:
        fault = Fault("node_fault", name, draft.ranks_of(member), reason, Blame.NODE)
        draft.incident(fault, "quarantine")
    else:
        draft.note("node_left", node=name, reason=reason)
