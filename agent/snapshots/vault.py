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
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from elasticd.agent.core.stock import Directive, Held, Key
from elasticd.agent.offload import in_thread
from elasticd.agent.snapshots import blocks, memory
from elasticd.agent.snapshots.depot import Depot

SLOW_S = 600.0  # for anything that touches all of a slot
_LABEL_BYTES = 1 << 15
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Part:
    key: Key
    rank: int
    size: int
    due: bool


_LABEL: TypeAdapter[Part | None] = TypeAdapter(Part | None)


@dataclass(eq=False)
class Slot:
    owner: int | None  # a local rank; None for a replica
    capacity: int
    is_file: bool = False
    fd: int = -1  # until it is allocated
    part: Part | None = None
    users: int = 0  # whoever is filling or reading it
    number: int = field(default_factory=lambda: next(_numbers))
    receipt: str | None = None  # its name in the depot

    @property
    def is_free(self) -> bool:
        return self.part is None and not self.users

    def fits(self, size: int) -> bool:
        return size <= self.capacity <= 1.25 * size + blocks.BLOCK_BYTES

    def hold(self, part: Part | None) -> None:
        """A label behind its contents tells the next agent what they are."""
        self.part = part
        if self.receipt:
            label = json.dumps({"format": 1, "part": part and asdict(part)})
            os.pwrite(self.fd, f"{label}\n".encode()[:_LABEL_BYTES], self.capacity)


class Vault:
    def __init__(self, limit: int | None, sysfs: Path, on_change: Callable[[], None]) -> None:
        self.slots: list[Slot] = []
        self._limit = limit
        self._sysfs = sysfs
        self._on_change = on_change
        self._depot: Depot | None = None

    @property
    def size(self) -> int:
        return sum(slot.capacity for slot in self.slots if not slot.is_file)

    def inherit(self, depot: Depot, generation: int) -> None:
        """Takes over an earlier agent's slots. Generations beyond that one would be counted anew,
        and their parts mistaken for the new ones'."""
        self._depot = depot
        for name, fd in depot.holdings().items():
            try:
                _, owner, capacity = name.split("-")
                label = json.loads(os.pread(fd, _LABEL_BYTES, int(capacity)).partition(b"\n")[0])
                part = _LABEL.validate_python(label["part"]) if label["format"] == 1 else None
            except (OSError, ValueError, KeyError, TypeError):
                part = None
            if part is None or part.key.generation > generation:
                depot.withdraw(name)
                continue
            local_rank = int(owner) if owner.isdecimal() else None
            self.slots.append(
                Slot(local_rank, int(capacity), False, os.dup(fd), part, receipt=name)
            )
        self._on_change()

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

        depot = None if slot.is_file else self._depot

        def create() -> int:
            if slot.owner is not None:  # or its rank runs out of slots during the first seal
                blocks.prepare_to_seal()
            if slot.is_file:
                with tempfile.TemporaryFile(dir=directory, prefix=".snapshot-") as file:
                    fd = os.dup(file.fileno())
            else:
                fd = os.memfd_create("elasticd-snapshot")
            try:
                os.posix_fallocate(fd, 0, slot.capacity + (_LABEL_BYTES if depot else 0))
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
            if depot:
                slot.receipt = f"{secrets.token_hex(4)}-{slot.owner}-{slot.capacity}"
                depot.deposit(slot.receipt, slot.fd)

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
        is_intact = False
        with self.using(slot):
            with contextlib.suppress(OSError):  # what cannot be read is no good either
                is_intact = await in_thread(
                    lambda: blocks.is_intact(slot.fd, part.size), SLOW_S, "a check"
                )
            if not is_intact:
                slot.hold(None)
        return is_intact

    def drop_unwanted(self, directive: Directive) -> None:
        for slot in self.slots:
            drops = directive.drops_replica if slot.owner is None else directive.drops
            if slot.part and drops(slot.part.key):
                slot.hold(None)

    def remove(self, slot: Slot) -> None:
        self.slots.remove(slot)
        if self._depot and slot.receipt:
            self._depot.withdraw(slot.receipt)
        # Giving gigabytes back takes a while.
        threading.Thread(target=os.close, args=[slot.fd], name="release", daemon=True).start()

    def close(self) -> None:
        """What is in the depot stays there."""
        for slot in self.slots:
            if slot.fd >= 0:
                os.close(slot.fd)
        self.slots = []
