"""The memory in which this node holds snapshots: memfds, which outlive workers and leak nothing."""

import contextlib
import itertools
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from elasticd.agent.core.stock import Directive, Held, Key
from elasticd.agent.offload import in_thread
from elasticd.agent.snapshots import blocks, memory

SLOW_S = 600.0  # for anything that touches all of a slot
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Part:
    key: Key
    rank: int
    size: int
    due: bool


@dataclass(eq=False)
class Slot:
    owner: int | None  # a local rank; None for a replica
    capacity: int
    is_file: bool = False
    fd: int = -1  # until it is allocated
    part: Part | None = None
    users: int = 0  # whoever is filling or reading it
    number: int = field(default_factory=lambda: next(_numbers))

    @property
    def is_free(self) -> bool:
        return self.part is None and not self.users

    def fits(self, size: int) -> bool:
        return size <= self.capacity <= 1.25 * size + blocks.BLOCK_BYTES


class Vault:
    def __init__(self, limit: int | None, sysfs: Path, on_change: Callable[[], None]) -> None:
        self.slots: list[Slot] = []
        self._limit = limit
        self._sysfs = sysfs
        self._on_change = on_change

    @property
    def size(self) -> int:
        return sum(slot.capacity for slot in self.slots if not slot.is_file)

    def usable(self) -> int:
        """With what it has already."""
        allocated = sum(slot.capacity for slot in self.slots if slot.fd >= 0 and not slot.is_file)
        usable = allocated + memory.free_bytes(self._sysfs)
        return usable if self._limit is None else min(usable, self._limit)

    def find(self, key: Key, rank: int) -> Slot | None:
        return next(
            (s for s in self.slots if s.part and (s.part.key, s.part.rank) == (key, rank)), None
        )

    def parts(self, key: Key) -> list[tuple[Slot, Part]]:
        return [(slot, slot.part) for slot in self.slots if slot.part and slot.part.key == key]

    def held(self) -> list[Held]:
        by_key = defaultdict(list)
        for slot in self.slots:
            if slot.part:
                by_key[slot.part.key].append((slot.part.rank, slot.owner, slot.part.due))
        return [
            Held(
                key,
                ranks=tuple(sorted(rank for rank, _, _ in parts)),
                own=tuple(sorted(rank for rank, owner, _ in parts if owner is not None)),
                due=any(due for _, _, due in parts),
            )
            for key, parts in sorted(by_key.items())
        ]

    async def allocate(self, slot: Slot, directory: str = "") -> None:
        """Takes all its pages now, so that filling it cannot fail. Raises OSError."""

        def create() -> int:
            if slot.is_file:
                with tempfile.TemporaryFile(dir=directory, prefix=".snapshot-") as file:
                    fd = os.dup(file.fileno())
            else:
                fd = os.memfd_create("elasticd-snapshot")
            try:
                os.posix_fallocate(fd, 0, slot.capacity)
            except OSError:
                os.close(fd)
                raise
            return fd

        self.slots.append(slot)
        with self.using(slot):
            try:
                slot.fd = await in_thread(create, SLOW_S, "allocating a snapshot")
            except BaseException:
                self.slots.remove(slot)
                raise

    async def slot_for_replica(self, size: int) -> Slot:
        size = blocks.sealed_size(size)
        for slot in [slot for slot in self.slots if slot.owner is None and slot.is_free]:
            if slot.fits(size):
                return slot
            self.remove(slot)
        slot, left = Slot(None, size + blocks.BLOCK_BYTES // 4), self.usable() - self.size
        if slot.capacity > left:
            raise OSError(f"it needs {memory.show(size)}, and {memory.show(max(0, left))} are left")
        await self.allocate(slot)
        return slot

    @contextlib.contextmanager
    def using(self, slot: Slot) -> Iterator[None]:
        slot.users += 1
        try:
            yield
        finally:
            slot.users -= 1
            self._on_change()

    async def check(self, slot: Slot) -> bool:
        """Drops its part if that is damaged, and returns whether it is intact."""
        if (part := slot.part) is None:
            return False
        with self.using(slot):
            if not await in_thread(lambda: blocks.is_intact(slot.fd, part.size), SLOW_S, "a check"):
                slot.part = None
            return slot.part is not None

    def drop_unwanted(self, directive: Directive) -> None:
        for slot in self.slots:
            drops = directive.drops_replica if slot.owner is None else directive.drops
            if slot.part and drops(slot.part.key):
                slot.part = None

    def remove(self, slot: Slot) -> None:
        self.slots.remove(slot)
        # Giving gigabytes back takes a while.
        threading.Thread(target=os.close, args=[slot.fd], name="release", daemon=True).start()
