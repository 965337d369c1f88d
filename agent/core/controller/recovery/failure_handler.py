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
from elasticd.agent.core.diagnosis.job_log.lines import find_rule
from elasticd.agent.core.diagnosis.job_log.rules import Strength, Strike
from elasticd.agent.core.diagnosis.root_cause import (
    ROOT_CAUSE_TIMEOUT_S,
    describe_early_exit,
    needs_self_test,
    symptom_level,
)
from elasticd.agent.core.messages import WorkerFailure, WorkerGroupState
from elasticd.agent.core.model import replace, restart_budget
from elasticd.agent.core.model.faults import FaultDomain, Quarantine
from elasticd.agent.core.model.job import EXIT_FAILED, JobResult, JobState, StopReason

# When a node dies or is told to stop, its workers may get the signal just before its agent does.
SIGNAL_RACE_S = 0.05
# How long to wait for a second node to have the same CUDA error, which would clear the first.
SAME_ERROR_WAIT_S = 1.0
# The same, while another node is known to have failed and may still be running its self-test.
FAILING_NODE_WAIT_S = 30.0
# Faults that may be the job's put at most this share of the machines in quarantine, or one.
MAX_SUSPECTED_SHARE = 0.1
# Once this many machines have been blamed, an adapter's error is charged. A fault of the whole
# fabric moves from node to node, so in a large job no node would ever have too many.
MAX_BLAMED_NODES = 8
HARDWARE_DOMAINS = (FaultDomain.GPU, FaultDomain.NODE, FaultDomain.NETWORK)
# Bad hardware can cause these, but so can a bug in the script.
_POSSIBLE_HARDWARE_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL)
_STRENGTHS_WITH_ADVICE = (Strength.HARDWARE, Strength.CAUSE, Strength.CONNECTION)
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
        at, first = min(failing, key=lambda pair: (symptom_level(pair[1].report.failure), pair[0]))
        failure = first.report.failure
        if failure is None:
            return  # that node is still collecting the evidence
        if failure.lost_peer:
            self._handle_lost_connection(proposal, first, failure, at)
            return
        if _strike(failure) is Strike.SUSPECTED and needs_self_test(failure):
            self._handle_suspected_node(proposal, first, failure, at)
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
        if node and quarantine_rules.count_failure(proposal, node):
            count = quarantine_rules.MAX_NODE_FAILURES
            quarantine = Quarantine(
                f"blamed {count} times in a day, last for: {summary}",
                soft=True,
                rank=None if is_hardware else next(iter(incident.ranks), None),
            )
            # If the node has to stay, its faults are charged, so that they cannot go on for ever.
            is_proven = is_hardware and incident.fault_domain is not FaultDomain.NETWORK
            may_quarantine = is_proven or not _has_many_suspects(proposal, quarantine.rank)
            is_free = may_quarantine and quarantine_rules.try_quarantine_for_failures(
                proposal, node, quarantine
            )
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
        """Waits for a better cause, then blames a node that finished early, or else no rank."""
        nodes = proposal.active_nodes()
        done = [node for node in nodes if node.report.worker_state is WorkerGroupState.DONE]
        failed = [node for node in nodes if node.report.worker_state is WorkerGroupState.FAILED]
        timeout_s = ROOT_CAUSE_TIMEOUT_S + proposal.settings.node_timeout
        if len(done) + len(failed) < proposal.job.node_count and proposal.is_waiting(at, timeout_s):
            return
        if not done:
            self._record_without_culprit(proposal, victim, failure, at)
            return
        rank = proposal.ranks_of(done[0].member)[0]
        summary = describe_early_exit(rank, failure)
        early_exit = WorkerFailure(rank, failure.at, summary, fault_domain=FaultDomain.USER)
        self._record_crash(proposal, done[0], early_exit, at)

    def _handle_suspected_node(
        self, proposal: Proposal, node: ReportingNode, failure: WorkerFailure, at: float
    ) -> None:
        """Blames the node, unless another has the same error. The job has then caused it."""
        reports = [other.report for other in proposal.active_nodes()]
        count = sum(bool(r.failure and r.failure.cause == failure.cause) for r in reports)
        if count > 1:
            summary = f"{failure.summary} (so did {count - 1} more of the nodes)"
            shared = replace(failure, summary=summary, fault_domain=FaultDomain.USER)
            self._record_crash(proposal, node, shared, at)
            return
        is_failing = any(report.worker_state is WorkerGroupState.FAILING for report in reports)
        wait_s = FAILING_NODE_WAIT_S if is_failing else SAME_ERROR_WAIT_S
        if all(report.failure for report in reports) or not proposal.is_waiting(at, wait_s):
            self._record_crash(proposal, node, failure, at)

    def _record_without_culprit(
        self, proposal: Proposal, victim: ReportingNode, failure: WorkerFailure, at: float
    ) -> None:
        """Records a failure that has only victims. It is charged, or it could recur for ever.

        An adapter's error counts against the node that saw it first, since a node with a bad
        adapter takes part in each such error. It is free once the network has been seen to work.
        """
        is_adapter_error = _strike(failure) is Strike.SUSPECTED
        has_progressed = any(node.report.has_progressed for node in proposal.active_nodes())
        node = victim.name if is_adapter_error and has_progressed else None
        blamed_count = quarantine_rules.count_blamed_machines(proposal)
        is_hardware = node is not None and blamed_count < MAX_BLAMED_NODES
        incident = replace(_crash_incident(victim, failure), node=node, ranks=[])
        self.record_failure(proposal, incident, at, is_hardware=is_hardware, may_be_hardware=True)

    def _record_crash(
        self, proposal: Proposal, node: ReportingNode, failure: WorkerFailure, at: float
    ) -> None:
        strike = _strike(failure)
        has_suspect_signal = failure.signal in _POSSIBLE_HARDWARE_SIGNALS
        self.record_failure(
            proposal,
            _crash_incident(node, failure),
            at,
            is_hardware=strike is Strike.CERTAIN,
            may_be_hardware=strike is Strike.SUSPECTED or has_suspect_signal,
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


def _strike(failure: WorkerFailure) -> Strike:
    rule = find_rule(failure.cause)
    if rule and rule.fault_domain is failure.fault_domain:
        return rule.strike
    # The domain is that of a line of the kernel log, or of a finding such as an OOM kill.
    domains = (FaultDomain.GPU,) if failure.is_exception else HARDWARE_DOMAINS
    return Strike.CERTAIN if failure.fault_domain in domains else Strike.NEVER


def _crash_incident(node: ReportingNode, failure: WorkerFailure) -> Incident:
    evidence = f"{failure.summary}\n{failure.detail}".strip()
    rule = find_rule(failure.cause)
    if rule and rule.strength in _STRENGTHS_WITH_ADVICE:
        evidence += f"\nWhat to do: {rule.advice}"
    is_vague = rule is not None and rule.strength is Strength.WRAPPER
    return Incident(
        cause="crash" if is_vague else _CAUSE_BY_DOMAIN.get(failure.fault_domain, "crash"),
        node=node.name,
        ranks=[failure.rank],
        evidence=evidence,
        fault_domain=failure.fault_domain,
    )


def _has_many_suspects(proposal: Proposal, rank: int | None) -> bool:
    """Returns True if so many nodes are out for repeated failures that the job must be at fault.

    A node that is out for a fault of `rank` does not count, since the next quarantine releases it.
    """
    members = list(proposal.members.values())
    quarantines = [held.quarantine for held in quarantine_rules.list_quarantines(proposal, members)]
    suspects = [q for q in quarantines if q.soft and not (q.probation or q.gpu)]
    count = sum(rank is None or suspect.rank != rank for suspect in suspects)
    machine_count = len({member.peer.machine for member in members})
    return count >= max(1, int(MAX_SUSPECTED_SHARE * machine_count))
