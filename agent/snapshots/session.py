"""The agent's side of one rank's Checkpointer: lends it slots, and takes them back filled."""

import asyncio
import contextlib

from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.snapshots import SnapshotKey, SnapshotPlan
from elasticd.agent.process.ipc_server import IpcChannel
from elasticd.agent.runtime.ipc import snapshot_messages
from elasticd.agent.snapshots import checksums
from elasticd.agent.snapshots.buffer_pool import IO_TIMEOUT_S, Buffer, BufferPool, SnapshotShard
from elasticd.agent.snapshots.memory_budget import MemoryBudget

_FINAL_SAVE_ATTEMPTS = 3


class RankSession:
    def __init__(
        self,
        vault: BufferPool,
        channel: IpcChannel,
        local_rank: int,
        opened: snapshot_messages.OpenSession,
        first: SnapshotKey,
    ) -> None:
        self._buffer_pool = vault
        self.channel = channel
        self.local_rank = local_rank
        self.open_request = opened
        self.base_key = first  # its series' key for step 0
        self.last_reported_key: SnapshotKey | None = None
        self.budget: MemoryBudget | None = None
        self.snapshot_every = 1
        self.barrier_reached: tuple[int, int] | None = None
        self.is_ready_to_stop = self.should_exit = False
        self.has_allocation_failed = False  # the last allocation has failed
        self.fatal_error: str | None = None
        self.restore_refs = contextlib.ExitStack()  # the slots that it is restoring from
        self.checksum_lock = asyncio.Lock()
        self._buffer_size = 0
        self._granted: dict[int, Buffer] = {}
        self._last_sent_plan = snapshot_messages.RankPlan()

    def resize(self, size: int, share: MemoryBudget) -> None:
        self._buffer_size, self.budget = size, share
        self._revoke_grants()

    def next_buffer_to_allocate(self) -> Buffer | None:
        """Gives up the free slots that are of no use to it, and returns one to allocate."""
        if self.budget is None or self.fatal_error:
            return None
        count, is_file = max(1, self.budget.buffers_per_rank), not self.budget.buffers_per_rank
        for slot in self._buffers:
            is_fit = slot.fits(self._buffer_size) and slot.is_file == is_file
            if slot.is_free and not (is_fit and len(self._buffers) <= count):
                self._buffer_pool.remove(slot)
        is_allocating = any(slot.fd < 0 for slot in self._buffers)
        if is_allocating or len(self._buffers) >= count:
            return None
        return Buffer(self.local_rank, self._buffer_size, is_file)

    def grant_free_buffers(self) -> None:
        for slot in self._buffers:
            if slot.is_free and self.budget:
                slot.ref_count += 1
                self._granted[slot.id] = slot
                self.channel.send(
                    snapshot_messages.GrantBuffer(slot.id, self._buffer_size), [slot.fd]
                )

    def take_filled_buffer(self, filled: snapshot_messages.BufferFilled) -> Buffer | None:
        """The caller is then its user."""
        slot = self._granted.get(filled.buffer_id)
        if slot is None or not 0 < checksums.size_with_checksums(filled.size) <= slot.capacity:
            return None
        self.snapshot_every = max(1, filled.snapshot_every)
        return self._granted.pop(filled.buffer_id)

    async def finalize_shard(
        self, slot: Buffer, filled: snapshot_messages.BufferFilled
    ) -> tuple[SnapshotKey, bool]:
        """Returns its key, and whether its weights are finite. A file may raise OSError."""
        key = replace(self.base_key, step=filled.step, final=filled.final)
        async with self.checksum_lock:  # in the order in which they were filled
            try:
                is_finite = await run_in_thread(
                    lambda: checksums.append_checksums(slot.fd, filled.size, filled.float_ranges),
                    IO_TIMEOUT_S,
                    "sealing",
                )
            finally:
                self.last_reported_key, slot.ref_count = key, slot.ref_count - 1
            slot.set_shard(
                SnapshotShard(key, self.open_request.rank, filled.size, filled.is_due_for_save)
                if is_finite
                else None
            )
        return key, is_finite

    async def mark_skipped(self, step: int) -> None:
        async with self.checksum_lock:
            self.last_reported_key = replace(self.base_key, step=step)

    def send_plan(self, directive: SnapshotPlan, saving: SnapshotKey | None) -> None:
        series, call, setback = directive.checkpointer, directive.barrier, directive.save_failure
        if series is None or not series.owns(self.base_key):
            directive, call, setback = SnapshotPlan(), None, None
        kept = [
            slot.shard and slot.shard.key in (*directive.retained, saving) for slot in self._buffers
        ]
        is_complete = self.has_allocation_failed or bool(
            self.budget and len(kept) >= max(1, self.budget.buffers_per_rank)
        )
        is_last = (
            setback
            and setback.key.final
            and (setback.is_permanent or setback.attempts >= _FINAL_SAVE_ATTEMPTS)
        )
        orders = snapshot_messages.RankPlan(
            snapshot_every=directive.snapshot_every,
            is_out_of_buffers=is_complete and all(kept),
            barrier_id=call.request_id if call else 0,
            barrier_step=call.step if call else None,
            stops_at_barrier=bool(call and call.is_for_stop),
            last_barrier_step=directive.last_barrier_step,
            durable_step=directive.durable_step,
            save_error=setback.reason if setback and is_last else None,
            fatal_error=self.fatal_error,
            should_exit=self.should_exit,
        )
        if orders != self._last_sent_plan:
            self._last_sent_plan = orders
            self.channel.send(orders)

    def close(self) -> None:
        self.restore_refs.close()
        self._revoke_grants()

    @property
    def _buffers(self) -> list[Buffer]:
        return [slot for slot in self._buffer_pool.buffers if slot.owner == self.local_rank]

    def _revoke_grants(self) -> None:
        while self._granted:
            self._granted.popitem()[1].ref_count -= 1
