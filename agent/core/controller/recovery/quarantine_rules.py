"""When a node is quarantined and released. A soft quarantine never leaves too few nodes."""

from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterMember
from elasticd.agent.core.model.faults import Quarantine

MAX_NODE_FAILURES = 3
_FAILURE_WINDOW_S = 24 * 3600.0
_MAX_FAULTY_RANKS = 16


def usable_members(proposal: Proposal) -> list[ClusterMember]:
    nodes = proposal.reporting_nodes()
    return [
        node.member for node in nodes if not (node.member.quarantine or node.report.leave_reason)
    ]


def size_without_one_node(proposal: Proposal) -> int:
    """Returns how many nodes the job would have with one fewer, or 0 if it could not run."""
    return proposal.size_for(len(usable_members(proposal)) - 1)


def try_quarantine(proposal: Proposal, name: str, quarantine: Quarantine) -> bool:
    """Returns True if the node was quarantined. Only a soft quarantine can be declined."""
    if quarantine.soft and proposal.members[name].quarantine:
        return False
    if quarantine.rank is not None:
        _release_if_fault_has_moved(proposal, quarantine.rank)
        if quarantine.rank in proposal.job.history.faulty_ranks:
            return False
    if quarantine.soft and not size_without_one_node(proposal):
        return False
    proposal.set_member(replace(proposal.members[name], quarantine=quarantine, failure_times=()))
    return True


def release(proposal: Proposal, name: str, reason: str) -> None:
    member = proposal.members[name]
    if member.quarantine:
        proposal.set_member(replace(member, quarantine=None))
        proposal.log_event({"type": "released", "node": name, "reason": reason})


def count_node_failure(proposal: Proposal, name: str) -> bool:
    """Counts a failure against the node, and returns True if it has now had too many."""
    member = proposal.members[name]
    recent = [at for at in member.failure_times if proposal.now - at < _FAILURE_WINDOW_S]
    failure_times = (*recent, round(proposal.now))[-MAX_NODE_FAILURES:]
    proposal.set_member(replace(member, failure_times=failure_times))
    return len(failure_times) >= MAX_NODE_FAILURES


def release_if_needed(proposal: Proposal) -> None:
    """Lifts as many soft quarantines as the job needs to start, if that is enough."""
    members = proposal.present_members
    soft = [member for member in members if member.quarantine and member.quarantine.soft]
    missing_count = proposal.settings.min_nodes - sum(not member.quarantine for member in members)
    if 0 < missing_count <= len(soft):
        for member in soft[:missing_count]:
            release(proposal, member.peer.name, "the job cannot go on without it")


def _release_if_fault_has_moved(proposal: Proposal, rank: int) -> None:
    """Releases a node that was quarantined for this rank's fault, and remembers the rank.

    A fault that follows a rank to another node lies in the code or the data.
    """
    for name, member in proposal.members.items():
        if member.quarantine and member.quarantine.rank == rank:
            release(proposal, name, f"the fault has followed rank {rank} to another node")
            history = proposal.job.history
            faulty_ranks = (*history.faulty_ranks[-_MAX_FAULTY_RANKS:], rank)
            proposal.update_job(history=replace(history, faulty_ranks=faulty_ranks))
