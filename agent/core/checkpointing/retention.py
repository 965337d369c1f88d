"""Decides which snapshots must stay in memory. The buffers of all others can be reused."""

from msgspec import Struct

from elasticd.agent.core.model.snapshots import (
    BarrierRequest,
    ReplicateRequest,
    SaveRequest,
    SnapshotKey,
)

_MAX_QUEUED_SAVES = 1000


class RetentionPolicy(Struct, frozen=True, kw_only=True):
    """The facts that decide retention in one round of planning."""

    buffers_per_rank: int | None  # None while no rank has asked for buffers
    newest: SnapshotKey | None  # the newest complete snapshot
    newest_awaits_save: bool
    newest_replicated: SnapshotKey | None
    is_stopping: bool
    barrier: BarrierRequest | None
    replication: ReplicateRequest | None
    rescue: SaveRequest | None

    def required_snapshots(self, save: SaveRequest | None) -> set[SnapshotKey]:
        """Returns the snapshots that must stay, given the save that is in progress."""
        being_saved = {save.key} if save else set()
        required = set(being_saved)
        if self.replication:
            required.add(self.replication.key)
        if self.newest_replicated:
            required.add(self.newest_replicated)
        # A rank with a single buffer must release its snapshot before it can take another.
        if self.newest and (self.buffers_per_rank != 1 or self.newest_awaits_save):
            required.add(self.newest)
        if self.is_stopping and self.buffers_per_rank and len(required) >= self.buffers_per_rank:
            # The ranks are waiting for a buffer for their last step.
            required = being_saved | self._newest_if_stop_has_room()
        if self.rescue:
            required.add(self.rescue.key)
        return required

    def room_for_queued_saves(self, save: SaveRequest | None) -> int:
        """Returns how many more snapshots may stay, leaving one buffer for the next snapshot."""
        if not self.buffers_per_rank:
            return _MAX_QUEUED_SAVES
        room = self.buffers_per_rank - 1 - len(self.required_snapshots(save))
        return min(room, _MAX_QUEUED_SAVES)

    def _newest_if_stop_has_room(self) -> set[SnapshotKey]:
        if self.newest is None:
            return set()
        stop_step = self.barrier.step if self.barrier and self.barrier.is_for_stop else None
        is_the_last_step = stop_step is not None and self.newest.step >= stop_step
        return {self.newest} if self.buffers_per_rank != 1 or is_the_last_step else set()
