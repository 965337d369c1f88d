"""Reports stragglers, and replaces a straggler's node if the job would be faster without it.

`diagnosis/stragglers.py` finds the slow ranks.
"""

import math

from elasticd.agent.core.controller.proposal import Incident, Proposal, ReportingNode
from elasticd.agent.core.controller.recovery import quarantine_rules
from elasticd.agent.core.diagnosis.stragglers import Straggler, find_stragglers
from elasticd.agent.core.model.faults import SLOWDOWN_KINDS, FaultDomain, Finding, Quarantine

_CHECK_INTERVAL_S = 0.4
_REPORT_INTERVAL_S = 3600.0
_MAX_STRAGGLERS = 8  # in one check


class StragglerHandler:
    def __init__(self) -> None:
        self._checked_at = -math.inf
        self._reported_at: dict[tuple[str, int], float] = {}  # by node name and rank

    def handle_stragglers(self, proposal: Proposal) -> None:
        if (
            not proposal.job.live
            or proposal.job.graceful_stop_reason
            or proposal.health_policy.stragglers == "off"
            or proposal.now < self._checked_at + _CHECK_INTERVAL_S
        ):
            return
        self._checked_at = proposal.now
        nodes = proposal.active_nodes()
        busy_shares = (share for node in nodes for share in node.tracked.telemetry.busy_shares)
        for straggler in find_stragglers(busy_shares)[:_MAX_STRAGGLERS]:
            for node in nodes:
                if straggler.rank in proposal.ranks_of(node.member):
                    self._handle_straggler(proposal, node, straggler)

    def _handle_straggler(
        self, proposal: Proposal, node: ReportingNode, straggler: Straggler
    ) -> None:
        rank = straggler.rank
        local_rank = rank % proposal.settings.nproc_per_node
        causes = [
            finding
            for finding in node.tracked.telemetry.active_findings
            if finding.kind in SLOWDOWN_KINDS and finding.local_rank == local_rank
        ]
        summary = (
            f"rank {rank} is {straggler.ratio:.1f} times as slow as its peers: it spends "
            f"{straggler.busy_share:.0%} of its time outside collectives, and they spend "
            f"{straggler.peer_busy_share:.0%}"
        )
        is_replaced = False
        may_replace = causes or proposal.health_policy.stragglers == "replace"
        if may_replace and _is_worth_replacing(proposal, straggler):
            # Without a hardware cause, the rank's data or code may be what is slow.
            suspect_rank = None if causes else rank
            quarantine = Quarantine(summary, soft=True, probation=True, rank=suspect_rank)
            is_replaced = quarantine_rules.try_quarantine(proposal, node.name, quarantine)
        reported_at = self._reported_at.get((node.name, rank), -math.inf)
        if is_replaced or proposal.now >= reported_at + _REPORT_INTERVAL_S:
            self._reported_at[node.name, rank] = proposal.now
            incident = _make_incident(proposal, node.name, rank, summary, causes)
            proposal.log_incident(incident, "quarantine" if is_replaced else "report")


def _is_worth_replacing(proposal: Proposal, straggler: Straggler) -> bool:
    """Returns True if the job can restart, and would have more throughput without the node."""
    throughput = quarantine_rules.size_without_one_node(proposal) * straggler.potential_speedup
    return throughput > proposal.job.node_count and proposal.job.may_restart(proposal.settings)


def _make_incident(
    proposal: Proposal, node_name: str, rank: int, summary: str, causes: list[Finding]
) -> Incident:
    lines = [summary, *(finding.text for finding in causes)]
    fault_domain = None
    if causes:
        fault_domain = FaultDomain.GPU
    elif rank in proposal.job.history.faulty_ranks:
        fault_domain = FaultDomain.USER
        lines.append("the rank was slow on another node too: look at its data or its code")
    gpu = causes[0].gpu if causes else None
    return Incident("straggler", node_name, [rank], "\n".join(lines), fault_domain, gpu)
