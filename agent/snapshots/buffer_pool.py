"""The memory in which this node holds snapshots: memfds, which outlive workers and leak nothing."""

import contextlib
import itertools
import json
import os
import secrets
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct

from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.model.snapshots import HeldSnapshot, SnapshotKey, SnapshotPlan
from elasticd.agent.snapshots import checksums, memory_budget
from elasticd.agent.snapshots.fd_store import FdStore

IO_TIMEOUT_S = 600.0  # for anything that touches all of a slot
_TRAILER_BYTES = 1 << 15
_buffer_ids = itertools.count(1)


class SnapshotShard(Struct, frozen=True):
    key: SnapshotKey
    rank: int
    size: int
    is_due_for_save: bool = msgspec.field(name="due")


@dataclass(eq=False)
class Buffer:
    owner: int | None  # a local rank; None for a replica
    capacity: int
    is_file: bool = False
    fd: int = -1  # until it is allocated
    shard: SnapshotShard | None = None
    ref_count: int = 0  # whoever is filling or reading it
    id: int = field(default_factory=lambda: next(_buffer_ids))
    fd_store_name: str | None = None  # its name in the depot

    @property
    def is_free(self) -> bool:
        return self.shard is None and not self.ref_count

    def fits(self, size: int) -> bool:
        return size <= self.capacity <= 1.25 * size + checksums.BLOCK_BYTES

    def set_shard(self, part: SnapshotShard | None) -> None:
        """A label behind its contents tells the next agent what they are."""
        self.shard = part
        if self.fd_store_name:
            label = json.dumps({"format": 1, "part": part and msgspec.to_builtins(part)})
            os.pwrite(self.fd, f"{label}\n".encode()[:_TRAILER_BYTES], self.capacity)


class BufferPool:
    def __init__(self, limit: int | None, sysfs: Path, on_change: Callable[[], None]) -> None:
        self.buffers: list[Buffer] = []
        self._limit_bytes = limit
        self._sysfs = sysfs
        self._on_change = on_change
        self._fd_store: FdStore | None = None

    @property
    def total_bytes(self) -> int:
        return sum(slot.capacity for slot in self.buffers if not slot.is_file)

    def load_from_fd_store(self, depot: FdStore, generation: int) -> None:
        """Takes over an earlier agent's slots. Generations beyond that one would be counted anew,
        and their parts mistaken for the new ones'."""
        self._fd_store = depot
        for name, fd in depot.descriptors().items():
            try:
                _, owner, capacity = name.split("-")
                label = json.loads(os.pread(fd, _TRAILER_BYTES, int(capacity)).partition(b"\n")[0])
                part = (
                    msgspec.convert(label["part"], SnapshotShard | None)
                    if label["format"] == 1
                    else None
                )
            except (OSError, ValueError, KeyError, TypeError):
                part = None
            if part is None or part.key.generation > generation:
                depot.remove(name)
                continue
            local_rank = int(owner) if owner.isdecimal() else None
            self.buffers.append(
                Buffer(local_rank, int(capacity), False, os.dup(fd), part, fd_store_name=name)
            )
        self._on_change()

    def usable_bytes(self) -> int:
        """With what it has already."""
        allocated = sum(slot.capacity for slot in self.buffers if slot.fd >= 0 and not slot.is_file)
        usable = allocated + memory_budget.free_bytes(self._sysfs)
        return usable if self._limit_bytes is None else min(usable, self._limit_bytes)

    def find(self, key: SnapshotKey, rank: int) -> Buffer | None:
        return next(
            (s for s in self.buffers if s.shard and (s.shard.key, s.shard.rank) == (key, rank)),
            None,
        )

    def shards(self, key: SnapshotKey) -> list[tuple[Buffer, SnapshotShard]]:
        return [(slot, slot.shard) for slot in self.buffers if slot.shard and slot.shard.key == key]

    def held_snapshots(self) -> list[HeldSnapshot]:
        by_key = defaultdict(list)
        for slot in self.buffers:
            if slot.shard:
                by_key[slot.shard.key].append(
                    (slot.shard.rank, slot.owner, slot.shard.is_due_for_save)
                )
        return [
            HeldSnapshot(
                key,
                ranks=tuple(sorted(rank for rank, _, _ in parts)),
                own_ranks=tuple(sorted(rank for rank, owner, _ in parts if owner is not None)),
                is_due_for_save=any(due for _, _, due in parts),
            )
            for key, parts in sorted(by_key.items())
        ]

    async def allocate(self, slot: Buffer, directory: str = "") -> None:
        """Takes all its pages now, so that filling it cannot fail. Raises OSError."""

        depot = None if slot.is_file else self._fd_store

        def create() -> int:
            if slot.owner is not None:  # or its rank runs out of slots during the first seal
                checksums.preload_numpy()
            if slot.is_file:
                with tempfile.TemporaryFile(dir=directory, prefix=".snapshot-") as file:
                    fd = os.dup(file.fileno())
            else:
                fd = os.memfd_create("elasticd-snapshot")
            try:
                os.posix_fallocate(fd, 0, slot.capacity + (_TRAILER_BYTES if depot else 0))
            except OSError:
                os.close(fd)
                raise
            return fd

        self.buffers.append(slot)
        with self.reference(slot):
            try:
                slot.fd = await run_in_thread(create, IO_TIMEOUT_S, "allocating a snapshot")
            except BaseException:
                self.buffers.remove(slot)
                raise
            if depot:
                slot.fd_store_name = f"{secrets.token_hex(4)}-{slot.owner}-{slot.capacity}"
                depot.add(slot.fd_store_name, slot.fd)

    async def get_replica_buffer(self, size: int) -> Buffer:
        size = checksums.size_with_checksums(size)
        for slot in [slot for slot in self.buffers if slot.owner is None and slot.is_free]:
            if slot.fits(size):
                return slot
            self.remove(slot)
        slot, left = (
            Buffer(None, size + checksums.BLOCK_BYTES // 4),
            self.usable_bytes() - self.total_bytes,
        )
        if slot.capacity > left:
            raise OSError(
                f"it needs {memory_budget.format_bytes(size)}, and {memory_budget.format_bytes(max(0, left))} are left"
            )
        await self.allocate(slot)
        return slot

    @contextlib.contextmanager
    def reference(self, slot: Buffer) -> Iterator[None]:
        slot.ref_count += 1
        try:
            yield
        finally:
            slot.ref_count -= 1
            self._on_change()

    async def verify(self, slot: Buffer) -> bool:
        """Drops its part if that is damaged, and returns whether it is intact."""
        if (part := slot.shard) is None:
            return False
        is_intact = False
        with self.reference(slot):
            with contextlib.suppress(OSError):  # what cannot be read is no good either
                is_intact = await run_in_thread(
                    lambda: checksums.is_intact(slot.fd, part.size), IO_TIMEOUT_S, "a check"
                )
            if not is_intact:
                slot.set_shard(None)
        return is_intact

    def drop_obsolete(self, directive: SnapshotPlan) -> None:
        for slot in self.buffers:
            drops = directive.should_drop_replica if slot.owner is None else directive.should_drop
            if slot.shard and drops(slot.shard.key):
                slot.set_shard(None)

    def remove(self, slot: Buffer) -> None:
        self.buffers.remove(slot)
        if self._fd_store and slot.fd_store_name:
            self._fd_store.remove(slot.fd_store_name)
        # Giving gigabytes back takes a while.
        threading.Thread(target=os.close, args=[slot.fd], name="release", daemon=True).start()

    def close(self) -> None:
        """What is in the depot stays there."""
        for slot in self.buffers:
            if slot.fd >= 0:
                os.close(slot.fd)
        self.buffers = []
