"""Turns the crashes on all nodes into one incident, and decides whether the job restarts.

The handlers of hangs and findings also end a generation through `FailureHandler.record_failure`.
"""

import signal

from elasticd.agent.core.checkpointing.planner import SnapshotPlanner
from elasticd.agent.core.controller.proposal import (
    Incident,
    IncidentAction,
    IncidentCause,
    Proposal,
    ReportingNode,
)
from elasticd.agent.core.controller.recovery import quarantine_rules
from elasticd.agent.core.controller.recovery.recovery_timer import RecoveryTimer
from elasticd.agent.core.diagnosis.root_cause import ROOT_CAUSE_TIMEOUT_S, describe_early_exit
from elasticd.agent.core.messages import WorkerFailure, WorkerGroupState
from elasticd.agent.core.model import restart_budget
from elasticd.agent.core.model.faults import FaultDomain, Quarantine
from elasticd.agent.core.model.job import EXIT_FAILED, JobResult, JobState, StopReason

# When a node dies or is told to stop, its workers may get the signal just before its agent does.
SIGNAL_RACE_S = 0.05
HARDWARE_DOMAINS = (FaultDomain.GPU, FaultDomain.NODE, FaultDomain.NETWORK)
# Bad hardware can cause these, but so can a bug in the script.
_POSSIBLE_HARDWARE_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL)
_CAUSE_BY_DOMAIN: dict[FaultDomain | None, IncidentCause] = {
    FaultDomain.GPU: "gpu_fault",
    FaultDomain.NODE: "node_fault",
}


def not_restarted_result(cause: str) -> JobResult:
    reason = f"{cause}; not restarted: {restart_budget.CANNOT_RESUME_MESSAGE}"
    return JobResult(JobState.FAILED, EXIT_FAILED, reason)


class FailureHandler:
    def __init__(self, recovery_timer: RecoveryTimer, snapshot_planner: SnapshotPlanner) -> None:
        self._recovery_timer = recovery_timer
        self._snapshot_planner = snapshot_planner

    def handle_crash(self, proposal: Proposal) -> None:
        """Blames the first failure that is not a lost connection.

        Hosts' clocks differ, so failures are ordered by when the leader learned of them.
        """
        nodes = proposal.active_nodes()
        failing = [
            (at, node) for node in nodes if (at := node.tracked.failure_reported_at) is not None
        ]
        if not (failing and proposal.job.live):
            return
        at, first = min(failing, key=lambda pair: (_has_lost_peer(pair[1]), pair[0]))
        failure = first.report.failure
        if failure is None:
            return  # that node is still collecting the evidence
        if failure.lost_peer:
            self._handle_lost_connection(proposal, first, failure, at)
            return
        may_be_node_shutdown = proposal.job.node_count > 1 and not failure.signature
        if not (may_be_node_shutdown and proposal.is_waiting(at, SIGNAL_RACE_S)):
            self._record_crash(proposal, first, failure, at)

    def handle_non_finite_weights(self, proposal: Proposal) -> None:
        """Ends the job, since a restart from the last good snapshot would repeat the same steps."""
        for node in proposal.active_nodes():
            shard = node.report.snapshot_report.non_finite_shard
            if shard and proposal.job.live and shard.key.generation == proposal.job.generation:
                incident = Incident(
                    "crash", node.name, [shard.rank], shard.reason, FaultDomain.USER
                )
                self.record_failure(proposal, incident, proposal.now, exit_status=EXIT_FAILED)

    def handle_early_exit(self, proposal: Proposal, step: int, last_step: int) -> None:
        evidence = f"every worker exited with status 0 at step {step}, short of step {last_step}"
        incident = Incident("crash", None, [], evidence, FaultDomain.USER)
        self.record_failure(proposal, incident, proposal.now)

    def record_failure(
        self,
        proposal: Proposal,
        incident: Incident,
        at: float,
        *,
        is_hardware: bool = False,
        may_be_hardware: bool = False,
        is_free: bool = False,
        exit_status: int | None = None,
    ) -> None:
        """Logs the incident and halts the generation. Ends the job if it may not restart.

        A fault that is or may be the hardware's counts against its node. A hardware fault is not
        charged to the restart budget, and nor is one with `is_free`. With `exit_status`, the job
        ends whatever its budget.
        """
        summary = incident.evidence.partition("\n")[0]
        if proposal.job.state is not JobState.RUNNING:
            proposal.mark_running()
        action: IncidentAction = "restart"
        is_free = is_free or is_hardware
        node = incident.node if is_hardware or may_be_hardware else None
        if node and quarantine_rules.count_node_failure(proposal, node):
            count = quarantine_rules.MAX_NODE_FAILURES
            quarantine = Quarantine(
                f"blamed {count} times in a day, last for: {summary}",
                soft=True,
                rank=None if is_hardware else incident.ranks[0],
            )
            # If the node has to stay, its faults are charged, so that they cannot go on for ever.
            is_free = quarantine_rules.try_quarantine(proposal, node, quarantine)
            if is_free:
                action = "quarantine"
        result = None
        if exit_status is not None:
            result = JobResult(JobState.FAILED, exit_status, summary)
        elif not proposal.job.may_restart(proposal.settings):
            result = not_restarted_result(summary)
        elif not is_free:
            result = self._charge_budget(proposal, incident)
        proposal.log_incident(incident, "fail" if result else action)
        proposal.update_job(culprits=(proposal.job.generation, tuple(incident.ranks)))
        stop_reason = StopReason.HANG if incident.cause == "hang" else StopReason.FAULT
        self._recovery_timer.halt_after_fault(proposal, summary, at, stop_reason)
        if result:
            proposal.end_job(result)

    def _handle_lost_connection(
        self, proposal: Proposal, victim: ReportingNode, failure: WorkerFailure, at: float
    ) -> None:
        """Waits for a better cause, then blames a node that finished early, or else the victim."""
        nodes = proposal.active_nodes()
        done = [node for node in nodes if node.report.worker_state is WorkerGroupState.DONE]
        failed = [node for node in nodes if node.report.worker_state is WorkerGroupState.FAILED]
        timeout_s = ROOT_CAUSE_TIMEOUT_S + proposal.settings.node_timeout
        if len(done) + len(failed) < proposal.job.node_count and proposal.is_waiting(at, timeout_s):
            return
        if not done:
            self._record_crash(proposal, victim, failure, at)
            return
        rank = proposal.ranks_of(done[0].member)[0]
        summary = describe_early_exit(rank, failure)
        early_exit = WorkerFailure(rank, failure.at, summary, fault_domain=FaultDomain.USER)
        self._record_crash(proposal, done[0], early_exit, at)

    def _record_crash(
        self, proposal: Proposal, node: ReportingNode, failure: WorkerFailure, at: float
    ) -> None:
        incident = Incident(
            cause=_CAUSE_BY_DOMAIN.get(failure.fault_domain, "crash"),
            node=node.name,
            ranks=[failure.rank],
            evidence=f"{failure.summary}\n{failure.detail}".strip(),
            fault_domain=failure.fault_domain,
        )
        # An exception such as a download's "No route to host" is not the node's fault.
        hardware_domains = (FaultDomain.GPU,) if failure.is_exception else HARDWARE_DOMAINS
        self.record_failure(
            proposal,
            incident,
            at,
            is_hardware=failure.fault_domain in hardware_domains,
            may_be_hardware=failure.signal in _POSSIBLE_HARDWARE_SIGNALS,
            is_free=node.report.suspects_warm_start,
            exit_status=failure.exit_status,
        )

    def _charge_budget(self, proposal: Proposal, incident: Incident) -> JobResult | None:
        """Charges one failure, and returns the job's result if that exhausts the restart budget."""
        under_way = self._recovery_timer.is_past_start_up(proposal.now) or any(
            node.report.has_progressed for node in proposal.active_nodes()
        )
        budget = proposal.job.budget
        if newest := self._snapshot_planner.snapshot_plan.newest_complete:
            budget = restart_budget.advance_safe_step(budget, newest.step, newest.directory)
        budget = restart_budget.charge_failure(budget, under_way, proposal.now)
        proposal.update_job(budget=budget)
        self._recovery_timer.backoff_until = proposal.now + restart_budget.backoff_s(budget)
        is_script_error = incident.fault_domain is FaultDomain.USER
        max_restarts = proposal.settings.max_restarts
        reason = restart_budget.exhaustion_reason(budget, max_restarts, is_script_error)
        return JobResult(JobState.FAILED, EXIT_FAILED, f"gave up: {reason}") if reason else None


def _has_lost_peer(node: ReportingNode) -> bool:
    return node.report.failure is not None and node.report.failure.lost_peer
