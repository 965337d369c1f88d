"""As the leader: changes that somebody has asked for. They lose no step.

The ranks agree on a last step and take a snapshot of it. Only then are they stopped. A node that
is leaving stays until its parts of that are on another node, or on disk.
"""

from elasticd.agent.core.checkpointing.planner import SnapshotPlanner
from elasticd.agent.core.controller import unsaved_work
from elasticd.agent.core.controller.final_save import FINAL_SAVE_TIMEOUT_S
from elasticd.agent.core.controller.node_tracker import TrackedNode
from elasticd.agent.core.controller.proposal import Incident, Proposal
from elasticd.agent.core.controller.recovery import quarantine_rules
from elasticd.agent.core.messages import CommandRequest, NodeReport
from elasticd.agent.core.model.cluster_state import ClusterMember
from elasticd.agent.core.model.faults import FaultDomain, Quarantine
from elasticd.agent.core.model.job import (
    EXIT_FAILED,
    EXIT_STOPPED,
    JobResult,
    JobState,
    OperatorCommand,
    StopReason,
)
from elasticd.agent.core.model.policy import AgentPolicy

# A leader that is leaving waits so long for the others, in case the whole job is being stopped.
LEADER_HANDOVER_S = 0.3


class GracefulStop:
    def __init__(self, policy: AgentPolicy, ledger: SnapshotPlanner) -> None:
        self._policy = policy
        self._snapshot_planner = ledger
        self._waiting_since: dict[
            str, tuple[int, float]
        ] = {}  # by what is awaited: generation and time

    def begin(self, draft: Proposal, reason: str) -> None:
        if not (
            self._snapshot_planner.can_stop_at_barrier
            and any(r.has_progressed for _, _, r in draft.active_nodes())
        ):
            draft.halt_generation(reason, StopReason.PLANNED)
        elif draft.job.live and not draft.job.graceful_stop_reason:
            draft.update_job(
                graceful_stop_reason=reason, reason=f"agreeing on a last step: {reason}"
            )

    def halt_when_ready(self, draft: Proposal) -> None:
        reason, ledger = draft.job.graceful_stop_reason, self._snapshot_planner
        if reason is None:
            return
        if any(report.is_saving for _, _, report in draft.active_nodes()):
            self._waiting_since.pop("parking", None)  # that phase has its own deadline
            return
        is_parking = ledger.can_stop_at_barrier and not ledger.is_ready_to_stop
        has_time = self._wait_for(draft, "parking", self._policy.stop_grace_s)
        if not (is_parking and (has_time or self._would_lose_steps(draft))):
            draft.halt_generation(reason, StopReason.PLANNED)

    def apply_command(self, draft: Proposal, order: CommandRequest) -> None:
        member, reason = draft.members.get(order.node), order.reason[:1000]
        command = OperatorCommand(order.command, reason, order.force)
        match order.command:
            case "release" if member:
                quarantine_rules.release(draft, order.node, "an operator has said so")
            case "quarantine" if member and member.quarantine != Quarantine(reason):
                quarantine_rules.try_quarantine(draft, order.node, Quarantine(reason))
                draft.log_event("quarantined", node=order.node, reason=reason)
            case "drain" if member and not member.lost_reason:
                draft.update_member(order.node, drain_reason=reason)
            case "rescue" if order.rescue:
                self._snapshot_planner.request_rescue(order.rescue)
            case "stop" if order.force or self._snapshot_planner.snapshot_plan.checkpointer is None:
                draft.update_job(command=command)
                _drain_all(draft, reason)
            case _ if draft.job.is_stop_requested:
                pass
            case "stop":
                self._waiting_since.pop("saving", None)
                draft.update_job(command=command)
                self.begin(draft, reason)
            case "restart" if order.generation == draft.job.generation:
                draft.update_job(new_processes_after=draft.job.generation, command=command)
                self.begin(draft, reason)
            case "pause":
                if not draft.job.paused:
                    draft.log_event("paused", reason=reason)
                draft.update_job(paused=True, command=command)
                self.begin(draft, reason)
            case "resume" if draft.job.paused:
                draft.update_job(paused=False)
                draft.log_event("resumed")

    def stop_when_saved(self, draft: Proposal) -> None:
        """Lets the nodes exit once the last step is on disk, or pauses the job if it cannot be."""
        job, ledger = draft.job, self._snapshot_planner
        if job.command is None or not job.is_stop_requested or job.live:
            return
        if all(member.drain_reason for member in draft.present_members):
            return
        has_time = self._wait_for(draft, "saving", FINAL_SAVE_TIMEOUT_S)
        reports = [report for _, _, report in draft.with_reports(draft.present_members)]
        if has_time and any(
            report.snapshot_report.is_open or report.snapshot_report.is_checksumming
            for report in reports
        ):
            return
        step = unsaved_work.unsaved_snapshot_step(draft, ledger)
        if step is None:
            _drain_all(draft, job.command.reason)
        elif ledger.last_save_has_failed or not has_time:
            draft.update_job(paused=True, command=OperatorCommand("pause", job.command.reason))
            problem = job.save_problem or "the save has not finished"
            draft.log_event("stop_refused", step=step, reason=problem)
            draft.log_event("paused", reason=f"a stop that could not save step {step}")
        else:
            draft.update_job(
                state=JobState.WAITING, reason=f"saving step {step}: {job.command.reason}"
            )

    def handle_leaving_nodes(self, draft: Proposal) -> None:
        leavers = [
            (m, c, r) for m, c, r in draft.with_reports(draft.present_members) if r.leave_reason
        ]
        told = {member.peer.name for member, _, _ in leavers}
        everyone = all(
            member.drain_reason or member.peer.name in told for member in draft.present_members
        )
        for member, contact, report in leavers:
            name = member.peer.name
            if member.active and report.cannot_run_workers:
                draft.halt_generation(
                    f"node {name} is leaving: {report.leave_reason}", StopReason.FAULT
                )
            elif member.active and not report.is_done(draft.job.generation):
                self.begin(draft, f"node {name} is leaving: {report.leave_reason}")
            if not (everyone or self._must_stay(draft, member, contact, report)):
                del draft.members[name]
                _log_departure(draft, member, report)
        if draft.job.pending_result or not everyone or len(leavers) < len(draft.present_members):
            return
        if not any(
            report.has_processes and not report.cannot_run_workers for _, _, report in leavers
        ):
            broken = [
                (member, report) for member, _, report in leavers if report.cannot_run_workers
            ]
            for member, report in broken:
                _log_departure(draft, member, report)
            if broken:
                draft.end_job(
                    JobResult(JobState.FAILED, EXIT_FAILED, str(broken[0][1].leave_reason))
                )
            elif not draft.job.live:
                reason = leavers[0][2].leave_reason if leavers else "every node has left"
                draft.end_job(JobResult(JobState.STOPPED, EXIT_STOPPED, str(reason)))

    def _would_lose_steps(self, draft: Proposal) -> bool:
        """Whether halting now would lose steps that the operator has not agreed to lose."""
        command, newest = draft.job.command, self._snapshot_planner.snapshot_plan.newest_complete
        if command is None or command.force:
            return False
        kept_step = max(unsaved_work.last_saved_step(draft), newest.step if newest else 0)
        return (unsaved_work.last_completed_step(draft) or 0) > kept_step

    def _must_stay(
        self, draft: Proposal, member: ClusterMember, contact: TrackedNode, report: NodeReport
    ) -> bool:
        if (report.has_processes and not report.cannot_run_workers) or (
            member.active and draft.job.live
        ):
            return True
        if member.peer == self._policy.me and draft.wait_for(contact.leaving_at, LEADER_HANDOVER_S):
            return True
        goes_on = bool(draft.size_for(len(quarantine_rules.usable_members(draft))))
        is_needed = report.snapshot_report.is_checksumming or self._snapshot_planner.needs_node(
            member.peer.name, goes_on
        )
        patience_s = 2 * self._policy.stop_grace_s if goes_on else FINAL_SAVE_TIMEOUT_S
        return (
            is_needed
            and not report.skip_final_save
            and draft.wait_for(contact.leaving_at, patience_s)
        )

    def _wait_for(self, draft: Proposal, what: str, seconds: float) -> bool:
        generation, since = self._waiting_since.get(what, (None, 0.0))
        if generation != draft.job.generation:
            generation, since = self._waiting_since[what] = (draft.job.generation, draft.now)
        return draft.wait_for(since, seconds)


def _drain_all(draft: Proposal, reason: str) -> None:
    for member in draft.present_members:
        draft.update_member(member.peer.name, drain_reason=reason)


def _log_departure(draft: Proposal, member: ClusterMember, report: NodeReport) -> None:
    name, reason = member.peer.name, str(report.leave_reason)
    if report.cannot_run_workers:
        fault = Incident("node_fault", name, draft.ranks_of(member), reason, FaultDomain.NODE)
        draft.log_incident(fault, "quarantine")
    else:
        draft.log_event("node_left", node=name, reason=reason)
