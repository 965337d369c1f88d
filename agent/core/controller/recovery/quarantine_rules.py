"""Which nodes are kept out of the job. A soft signal never leaves it with too few."""

from elasticd.agent.core.controller.proposal import Proposal
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterMember
from elasticd.agent.core.model.faults import Quarantine

MAX_NODE_FAILURES = 3
_FAILURE_WINDOW_S = 24 * 3600.0
_MAX_FAULTY_RANKS = 16


def usable_members(draft: Proposal) -> list[ClusterMember]:
    members = draft.with_reports(draft.present_members)
    return [
        member for member, _, report in members if not (member.quarantine or report.leave_reason)
    ]


def size_without_one_node(draft: Proposal) -> int:
    return draft.size_for(len(usable_members(draft)) - 1)


def try_quarantine(draft: Proposal, name: str, quarantine: Quarantine) -> bool:
    """Returns whether it did."""
    if quarantine.soft and draft.members[name].quarantine:
        return False
    if quarantine.rank is not None and _fault_follows_rank(draft, quarantine.rank):
        return False
    if quarantine.soft and not size_without_one_node(draft):
        return False
    draft.update_member(name, quarantine=quarantine, failure_times=())
    return True


def release(draft: Proposal, name: str, reason: str) -> None:
    if draft.members[name].quarantine:
        draft.update_member(name, quarantine=None)
        draft.log_event("released", node=name, reason=reason)


def count_node_failure(draft: Proposal, name: str) -> bool:
    """Returns whether the node has now been blamed too often."""
    earlier = [at for at in draft.members[name].failure_times if draft.now - at < _FAILURE_WINDOW_S]
    strikes = (*earlier[1 - MAX_NODE_FAILURES :], round(draft.now))
    draft.update_member(name, failure_times=strikes)
    return len(strikes) >= MAX_NODE_FAILURES


def release_if_needed(draft: Proposal) -> None:
    soft = [
        member for member in draft.present_members if member.quarantine and member.quarantine.soft
    ]
    missing = draft.settings.min_nodes - sum(
        not member.quarantine for member in draft.present_members
    )
    if missing <= len(soft):
        for member in soft[: max(0, missing)]:
            release(draft, member.peer.name, "the job cannot go on without it")


def _fault_follows_rank(draft: Proposal, rank: int) -> bool:
    """A fault that moves with a rank to another node lies in the code or the data."""
    lessons = draft.job.history
    for name, member in draft.members.items():
        if member.quarantine and member.quarantine.rank == rank:
            release(draft, name, f"the fault has followed rank {rank} to another node")
            lessons = replace(
                lessons, faulty_ranks=(*lessons.faulty_ranks[-_MAX_FAULTY_RANKS:], rank)
            )
            draft.update_job(history=lessons)
    return rank in lessons.faulty_ranks
