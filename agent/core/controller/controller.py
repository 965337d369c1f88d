"""The leader's decisions about the job: who is in it, and what comes next.

A restart halts the generation and names the cause. The next forms as soon as every node of the last
has answered that its workers are gone, or is lost. If that is so already, one record does both.
"""

import math
from collections import deque

from elasticd.agent.core.checkpointing.planner import SnapshotPlanner
from elasticd.agent.core.controller import progress
from elasticd.agent.core.controller.external_resume import ExternalResume
from elasticd.agent.core.controller.final_save import FinalSave
from elasticd.agent.core.controller.generation import GenerationPlanner
from elasticd.agent.core.controller.graceful_stop import GracefulStop
from elasticd.agent.core.controller.node_tracker import NodeTracker
from elasticd.agent.core.controller.proposal import (
    MAX_NAMES_SHOWN,
    Incident,
    Proposal,
    ReportingNodes,
)
from elasticd.agent.core.controller.recovery import quarantine_rules
from elasticd.agent.core.controller.recovery.failure_handler import FailureHandler
from elasticd.agent.core.controller.recovery.recovery_timer import RecoveryTimer
from elasticd.agent.core.messages import CommandRequest, WorkerGroupState
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterMember, ClusterState
from elasticd.agent.core.model.faults import FaultDomain, HealthPolicy
from elasticd.agent.core.model.job import JobResult, JobState, StopReason
from elasticd.agent.core.model.policy import AgentPolicy

LOSS_COUNT_RESET_S = 3600.0


class JobController:
    def __init__(self, policy: AgentPolicy, roster: NodeTracker, ledger: SnapshotPlanner) -> None:
        self._policy = policy
        self._settings = policy.settings
        self._node_tracker = roster
        self._snapshot_planner = ledger
        self._graceful_stop = GracefulStop(policy, ledger)
        self._final_save = FinalSave(ledger, roster.leading_since)
        self.wake_at = math.inf
        self.pending_commands: deque[CommandRequest] = deque(maxlen=256)
        self._health_policy = policy.health or HealthPolicy()
        self.recovery_timer = RecoveryTimer(generation_started_at=roster.leading_since)
        self._failure_handler = FailureHandler(self._health_policy, self.recovery_timer, ledger)
        self.external_resume = ExternalResume(policy.scans_checkpoints, policy.join_timeout_s)
        self._quarantined_at: dict[str, float] = {}
        self._generation_planner = GenerationPlanner(
            policy, roster, self._graceful_stop, self.external_resume, self.recovery_timer
        )

    def set_health_policy(self, policy: HealthPolicy) -> None:
        self._health_policy = self._failure_handler._policy = policy

    def propose_next_state(self, record: ClusterState, now: float) -> ClusterState | None:
        """Returns the next record, if one is called for."""
        draft, judge, plans = (
            Proposal(record, self._node_tracker, now),
            self._failure_handler,
            self._graceful_stop,
        )
        for rule in (
            self._remove_lost_nodes,
            self._admit_nodes,
            self._update_progress,
            plans.handle_leaving_nodes,
            self._apply_commands,
        ):
            if not draft.job.result:
                rule(draft)
        for rule in (
            # A cause comes before its symptoms, since the first to halt the job has the incident.
            *(
                judge.handle_findings,
                judge.handle_non_finite_weights,
                judge.handle_hang,
                judge.handle_crash,
            ),
            *(self._pause_if_scripts_differ, self._check_completion),
            *(
                judge.quarantine_network_faults,
                judge.handle_stragglers,
                self.external_resume.poll_checkpoints,
                self._enforce_quarantine,
            ),
            *(
                self._generation_planner.scale_up_if_possible,
                plans.halt_when_ready,
                plans.stop_when_saved,
                self._generation_planner.start_next_if_ready,
            ),
        ):
            if not draft.job.pending_result:
                rule(draft)
        self._final_save.finalize_result(draft)
        self.wake_at = draft.wake_at
        return draft.build()

    def _remove_lost_nodes(self, draft: Proposal) -> None:
        for member in draft.present_members:
            name, contact = member.peer.name, self._node_tracker.get(member.peer)
            training = member.active and draft.job.live
            why = (
                self._node_tracker.loss_reason(contact, training, draft.now)
                if contact
                else "it was restarted"
            )
            report = contact.report if contact else None
            if why is None or (training and report and report.is_done(draft.job.generation)):
                continue
            if contact:
                self._node_tracker.remove(name)
            ranks = draft.ranks_of(member)
            del draft.members[name]  # it goes to the end, where the most recently lost are
            if not (report and report.leave_reason):
                draft.members[name] = replace(
                    member, active=False, lost_reason=why, loss_count=member.loss_count + 1
                )
                if self._settings.rdzv_backend != "alone":
                    action = "restart" if draft.job.may_restart(self._settings) else "fail"
                    action = action if member.active else "report"
                    fault = Incident(
                        "node_lost", name, ranks, f"node {name} is lost: {why}", FaultDomain.NODE
                    )
                    draft.log_incident(fault, action)
            if training:
                silent_since = (
                    contact.last_heartbeat_at if contact and "silent" in why else draft.now
                )
                self.recovery_timer.halt_after_fault(draft, f"node {name} is lost", silent_since)

    def _admit_nodes(self, draft: Proposal) -> None:
        joined = []
        for name, contact in list(self._node_tracker.nodes.items()):
            known = draft.members.get(name)
            if known and not known.lost_reason:
                if known.loss_count and draft.now - contact.added_at > LOSS_COUNT_RESET_S:
                    draft.members[name] = replace(known, loss_count=0)
            elif self._node_tracker.loss_reason(contact, False, draft.now):
                self._node_tracker.remove(name)
            elif contact.report and not contact.report.leave_reason:
                known = known or ClusterMember(contact.peer, quarantine=contact.report.quarantine)
                heard = known.last_finding_number if known.peer == contact.peer else 0
                draft.members[name] = replace(
                    known,
                    peer=contact.peer,
                    lost_reason=None,
                    last_finding_number=heard,
                    drain_reason=None,
                )
                joined.append(name)
        if joined and draft.job.has_started and self._settings.rdzv_backend != "alone":
            draft.log_event("nodes_joined", count=len(joined), nodes=joined[:MAX_NAMES_SHOWN])

    def _update_progress(self, draft: Proposal) -> None:
        progress.update_progress(
            draft,
            self._snapshot_planner.snapshot_plan,
            self.recovery_timer,
            self._policy.scans_checkpoints,
        )

    def _apply_commands(self, draft: Proposal) -> None:
        while self.pending_commands:
            self._graceful_stop.apply_command(draft, self.pending_commands.popleft())

    def _pause_if_scripts_differ(self, draft: Proposal) -> None:
        """A script may be edited between generations, but then on every node."""
        nodes = {
            r.script_digest: m.peer.name for m, _, r in draft.active_nodes() if r.script_digest
        }
        if draft.job.live and len(nodes) > 1:
            first, second, *_ = nodes.values()
            reason = (
                f"a script that differs between nodes {first} and {second}. Give all nodes the "
                "same file, and run `elasticctl resume`"
            )
            draft.update_job(paused=True)
            draft.log_event("paused", reason=reason)
            draft.halt_generation(reason, StopReason.PLANNED)

    def _enforce_quarantine(self, draft: Proposal) -> None:
        confined = [one for one in draft.with_reports(draft.present_members) if one[0].quarantine]
        since = {
            m.peer.name: self._quarantined_at.get(m.peer.name, draft.now) for m, _, _ in confined
        }
        self._quarantined_at = since
        for member, _, report in confined:
            name = member.peer.name
            is_on_probation = member.quarantine and member.quarantine.probation
            if member.active and draft.job.live:
                self._graceful_stop.begin(draft, f"node {name} is quarantined")
            elif member.active and not report.has_processes:
                draft.update_member(name, active=False)
            elif is_on_probation and not draft.wait_for(
                since[name], self._health_policy.probation_s
            ):
                quarantine_rules.release(draft, name, "its probation is over")
        if confined and not draft.job.live:
            quarantine_rules.release_if_needed(draft)

    def _check_completion(self, draft: Proposal) -> None:
        if not draft.job.live:
            return
        seated = draft.active_nodes()
        phases = [report.worker_state for _, _, report in seated]
        if phases.count(WorkerGroupState.DONE) == draft.job.node_count:
            self._decide_result(draft, seated)
        elif WorkerGroupState.STOPPED in phases:
            name = seated[phases.index(WorkerGroupState.STOPPED)][0].peer.name
            self.recovery_timer.halt_after_fault(
                draft, f"node {name} was cut off, and stopped its workers", draft.now
            )

    def _decide_result(self, draft: Proposal, seated: ReportingNodes) -> None:
        if not self.external_resume.ensure_recent_scan(draft, "finish"):
            return
        job, last_step = draft.job, self._policy.last_step
        steps = [job.durable_step, *(contact.telemetry.step for _, contact, _ in seated)]
        steps += [0] if self._policy.scans_checkpoints and job.external_checkpoint is None else []
        step = max((step for step in steps if step is not None), default=None)
        if last_step and step is not None and step < last_step:
            self._failure_handler.handle_early_exit(draft, step, last_step)
        else:
            draft.end_job(JobResult(JobState.SUCCEEDED, 0, "every worker exited with status 0"))
