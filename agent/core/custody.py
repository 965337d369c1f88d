"""Which nodes are kept out of the job. A soft signal never leaves it with too few."""

from dataclasses import replace

from elasticd.agent.core.draft import Draft
from elasticd.agent.core.faults import Quarantine
from elasticd.agent.core.record import Member

STRIKES = 3
_STRIKES_S = 24 * 3600.0
_MAX_CURSED = 16


def usable(draft: Draft) -> list[Member]:
    members = draft.reporting(draft.present)
    return [member for member, _, report in members if not (member.quarantine or report.leaving)]


def size_without_one(draft: Draft) -> int:
    return draft.size_for(len(usable(draft)) - 1)


def confine(draft: Draft, name: str, quarantine: Quarantine) -> bool:
    """Returns whether it did."""
    if quarantine.soft and draft.members[name].quarantine:
        return False
    if quarantine.rank is not None and _follows_the_rank(draft, quarantine.rank):
        return False
    if quarantine.soft and not size_without_one(draft):
        return False
    draft.change(name, quarantine=quarantine, strikes=())
    return True


def release(draft: Draft, name: str, reason: str) -> None:
    if draft.members[name].quarantine:
        draft.change(name, quarantine=None)
        draft.note("released", node=name, reason=reason)


def strike(draft: Draft, name: str) -> bool:
    """Returns whether the node has now been blamed too often."""
    earlier = [at for at in draft.members[name].strikes if draft.now - at < _STRIKES_S]
    strikes = (*earlier[1 - STRIKES :], round(draft.now))
    draft.change(name, strikes=strikes)
    return len(strikes) >= STRIKES


def release_if_needed(draft: Draft) -> None:
    soft = [member for member in draft.present if member.quarantine and member.quarantine.soft]
    missing = draft.settings.min_nodes - sum(not member.quarantine for member in draft.present)
    if missing <= len(soft):
        for member in soft[: max(0, missing)]:
            release(draft, member.peer.name, "the job cannot go on without it")


def _follows_the_rank(draft: Draft, rank: int) -> bool:
    """A fault that moves with a rank to another node lies in the code or the data."""
    lessons = draft.job.lessons
    for name, member in draft.members.items():
        if member.quarantine and member.quarantine.rank == rank:
            release(draft, name, f"the fault has followed rank {rank} to another node")
            lessons = replace(lessons, cursed=(*lessons.cursed[-_MAX_CURSED:], rank))
            draft.update(lessons=lessons)
    return rank in lessons.cursed
