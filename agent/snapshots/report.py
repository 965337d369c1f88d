"""Summarizes this node's sessions and buffers in the report that the leader receives."""

from collections.abc import Collection, Iterable

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.snapshots import HeldSnapshot, SnapshotReport
from elasticd.agent.snapshots.session import RankSession


def build_report(
    base: SnapshotReport,
    sessions: Collection[RankSession],
    held: Iterable[HeldSnapshot],
    local_world_size: int,
    has_pending_checksums: bool,
) -> SnapshotReport:
    """Return `base` with the fields that follow from the sessions and the held snapshots."""
    is_open = len(sessions) == local_world_size
    keys = [session.last_reported_key for session in sessions if session.last_reported_key]
    reported_by_all = min(keys) if len(keys) == local_world_size else None
    if reported_by_all:
        # While the ranks run, report a step only once all of them have taken or skipped it.
        held = (one for one in held if one.key <= reported_by_all or not one.own_ranks)
    replies = [session.barrier_reached for session in sessions if session.barrier_reached]
    barrier_ids = {barrier_id for barrier_id, _ in replies}
    have_all_replied = len(replies) == local_world_size and len(barrier_ids) == 1
    are_all_ready = is_open and all(session.is_ready_to_stop for session in sessions)
    buffer_counts = [session.budget.buffer_count for session in sessions if session.budget]
    return replace(
        base,
        held=tuple(held),
        is_open=is_open,
        is_checksumming=has_pending_checksums and not is_open,
        last_reported_key=reported_by_all,
        buffers_per_rank=min(buffer_counts, default=None),
        snapshot_every=max((session.snapshot_every for session in sessions), default=1),
        barrier_reached=max(replies) if have_all_replied else None,
        is_ready_to_stop=are_all_ready and not has_pending_checksums,
    )
