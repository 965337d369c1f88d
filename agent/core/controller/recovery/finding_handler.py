"""Acts on the health findings that nodes report: restarts the job, or quarantines a node."""

from elasticd.agent.core.controller.proposal import Incident, Proposal, ReportingNode
from elasticd.agent.core.controller.recovery import quarantine_rules
from elasticd.agent.core.controller.recovery.failure_handler import HARDWARE_DOMAINS, FailureHandler
from elasticd.agent.core.controller.recovery.recovery_timer import RecoveryTimer
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.faults import (
    FaultAction,
    FaultDomain,
    Finding,
    Quarantine,
    ReportedFinding,
)
from elasticd.agent.core.model.job import StopReason


class FindingHandler:
    def __init__(self, failure_handler: FailureHandler, recovery_timer: RecoveryTimer) -> None:
        self._failure_handler = failure_handler
        self._recovery_timer = recovery_timer

    def handle_findings(self, proposal: Proposal) -> None:
        """Handles each new finding once, most severe first. Logs those that lead to no incident."""
        for node in proposal.reporting_nodes():
            handled = node.member.last_finding_number
            new = [found for found in node.report.reported_findings if found.number > handled]
            if not new:
                continue
            member = proposal.members[node.name]
            proposal.set_member(replace(member, last_finding_number=new[-1].number))
            for reported in sorted(new, key=lambda reported: -reported.action):
                if not self._act_on_finding(proposal, node, reported):
                    _log_finding(proposal, node.name, reported.finding)

    def quarantine_network_faults(self, proposal: Proposal) -> None:
        """After a failure, quarantines the nodes with a network fault, which may have caused it."""
        if proposal.job.live or proposal.job.stop_reason is StopReason.PLANNED:
            return
        for node in proposal.reporting_nodes():
            if not node.member.active:
                continue
            for finding in node.tracked.telemetry.active_findings:
                if not _is_deferrable(proposal, finding):
                    continue
                quarantine = Quarantine(finding.text, soft=True, probation=True)
                if quarantine_rules.try_quarantine(proposal, node.name, quarantine):
                    proposal.log_event(
                        {"type": "quarantined", "node": node.name, "reason": finding.text}
                    )

    def _act_on_finding(
        self, proposal: Proposal, node: ReportingNode, reported: ReportedFinding
    ) -> bool:
        """Returns True if the finding has become an incident."""
        finding, action, job = reported.finding, reported.action, proposal.job
        member = proposal.members[node.name]  # an earlier finding may have changed it
        is_training = member.active and job.live
        incident = _make_incident(proposal, node, finding)
        if action is FaultAction.RESTART and is_training and reported.generation == job.generation:
            is_hardware = finding.fault_domain in HARDWARE_DOMAINS
            self._failure_handler.record_failure(
                proposal, incident, proposal.now, is_hardware=is_hardware
            )
            return True
        has_hard_quarantine = member.quarantine and not member.quarantine.soft
        if action < FaultAction.SOFT_QUARANTINE or has_hard_quarantine:
            return False
        is_soft = action is FaultAction.SOFT_QUARANTINE
        is_deferrable = _is_deferrable(proposal, finding)
        if is_training and is_deferrable:
            return False
        if is_training and is_soft and not job.may_restart(proposal.settings):
            return False  # the job is healthy, and stopping it would end it
        quarantine = Quarantine(finding.text, finding.gpu, soft=is_soft, probation=is_deferrable)
        if not quarantine_rules.try_quarantine(proposal, node.name, quarantine):
            return False
        proposal.log_incident(incident, "quarantine")
        if is_training:
            reason = f"{node.name}: {finding.text}"
            self._recovery_timer.halt_after_fault(proposal, reason, proposal.now)
            # Do not wait for the node's workers, which may be stuck in the driver.
            proposal.set_member(replace(proposal.members[node.name], active=False))
        return True


def _is_deferrable(proposal: Proposal, finding: Finding) -> bool:
    """Returns True for a fault such as a port that is down, which a running job may not need."""
    is_soft = proposal.health_policy.action_for(finding) is FaultAction.SOFT_QUARANTINE
    return is_soft and finding.fault_domain is FaultDomain.NETWORK


def _make_incident(proposal: Proposal, node: ReportingNode, finding: Finding) -> Incident:
    ranks = proposal.ranks_of(proposal.members[node.name])
    if finding.local_rank is not None:
        ranks = ranks[finding.local_rank : finding.local_rank + 1]
    evidence = finding.text
    report = node.report
    if report.failure and report.generation == proposal.job.generation and proposal.job.live:
        evidence += f"\n{report.failure.summary}"
    return Incident(
        cause="gpu_fault" if finding.gpu else "node_fault",
        node=node.name,
        ranks=ranks,
        evidence=evidence,
        fault_domain=finding.fault_domain,
        gpu=finding.gpu,
    )


def _log_finding(proposal: Proposal, node_name: str, finding: Finding) -> None:
    proposal.log_event(
        {
            "type": "finding",
            "node": node_name,
            "kind": finding.kind,
            "gpu": finding.gpu,
            "text": finding.text,
        }
    )
