"""Where a restore can read from: a folder on disk, or snapshots in the nodes' memory."""

import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from elasticd.agent.snapshots import blocks, messages
from elasticd.trainer.checkpoint import folder as files
from elasticd.trainer.checkpoint import snapshot
from elasticd.trainer.checkpoint.errors import Damaged
from elasticd.trainer.checkpoint.snapshot import Chunk, Range, Snapshot, Span

TIERS = ("memory", "peer", "disk")  # the nearest first
_RETRY_DELAYS_S = (0.2, 1.0, 3.0)


class Unavailable(OSError):
    """A snapshot's part cannot be read now, but may be intact. An older step must not replace it.

    After a restart the nodes are asked again, and a part that is really gone is no longer offered.
    """


class Source(Protocol):
    """Its parts are numbered by the ranks that made them."""

    name: str
    tier: str  # the farthest that it has read
    world_size: int

    def is_near(self, rank: int) -> bool: ...

    def chunks(self, rank: int) -> list[Chunk]: ...

    def small_state(self, rank: int) -> Any: ...

    def check(self, rank: int, ranges: Sequence[Range]) -> None:
        """Makes sure that these can be read. Raises `Damaged` or `Unavailable`."""

    def tensor(self, rank: int, chunk: Chunk) -> torch.Tensor: ...


class Folder:
    """It has been verified as a whole."""

    tier = "disk"

    def __init__(self, path: Path, seal: files.Seal) -> None:
        self.name, self.world_size = str(path), seal.world_size
        self._path = path
        self._part = functools.cache(self._read_part)

    def is_near(self, rank: int) -> bool:
        return True

    def chunks(self, rank: int) -> list[Chunk]:
        return self._part(rank).chunks

    def small_state(self, rank: int) -> Any:
        return self._load(rank, self._part(rank).small)

    def check(self, rank: int, ranges: Sequence[Range]) -> None:
        pass

    def tensor(self, rank: int, chunk: Chunk) -> torch.Tensor:
        tensor: torch.Tensor = self._load(rank, chunk.span)
        return tensor

    def _read_part(self, rank: int) -> files.Part:
        return files.PART.validate_json((self._path / files.part_name(rank)).read_bytes())

    def _load(self, rank: int, span: Span) -> Any:
        with (self._path / files.data_name(rank)).open("rb") as file:
            file.seek(span.start)
            return snapshot.load(file.read(span.length))


class Memory:
    """Takes each part from this node if it can. If a copy fails, it goes on to the next."""

    def __init__(
        self,
        found: dict[str, Any],
        node: str,
        fetch: Callable[[messages.Fetch, int | None], int | None],
        on_damage: Callable[[messages.Spoilt], None],
    ) -> None:
        """`fetch` returns the slot of a part that is on this node, and raises OSError."""
        self._key = found["key"]
        self.name = f"the snapshot of step {self._key['step']}"
        self.tier, self.world_size = "memory", self._key["world_size"]
        self._node = node
        self._fetch = fetch
        self._on_damage = on_damage
        self._holders: dict[int, list[tuple[str, int]]] = {}  # by rank: node and size
        for holder, sizes in sorted(found["sizes"].items(), key=lambda item: item[0] != node):
            for rank, size in sizes.items():
                self._holders.setdefault(int(rank), []).append((holder, size))
        self._parts: dict[int, Snapshot] = {}
        self._files: dict[int, int] = {}  # each part's file descriptor

    def is_near(self, rank: int) -> bool:
        return any(holder == self._node for holder, _ in self._holders[rank])

    def chunks(self, rank: int) -> list[Chunk]:
        return self._part(rank).manifest.chunks

    def small_state(self, rank: int) -> Any:
        span = self._part(rank).manifest.small
        return snapshot.load(self._part(rank, [(span.start, span.length)]).read(span))

    def check(self, rank: int, ranges: Sequence[Range]) -> None:
        self._part(rank, ranges)

    def tensor(self, rank: int, chunk: Chunk) -> torch.Tensor:
        return self._parts[rank].tensor(chunk)

    def close(self) -> None:
        # Unmapping takes a fifth as long as the whole restore, and training need not wait for it.
        parts, self._parts = self._parts, {}
        threading.Timer(0.05, parts.clear).start()
        while self._files:
            os.close(self._files.popitem()[1])

    def _part(self, rank: int, ranges: Sequence[Range] = ()) -> Snapshot:
        """Returns a copy in which `ranges` are verified. Only a damaged copy is given up."""
        problem = "no node has it"
        for delay_s in (0, *_RETRY_DELAYS_S):
            if delay_s:
                time.sleep(delay_s)
            holders = self._holders[rank]
            for holder, size in list(holders):
                try:
                    return self._checked_part(rank, holder, size, ranges)
                except Damaged as damage:
                    problem = f"on {holder}, {damage}"
                    self._on_damage(messages.Spoilt(self._key, rank, holder))
                    holders.remove((holder, size))
                except OSError as error:
                    problem = f"on {holder}, {error}"
                    holders.remove((holder, size))
                    holders.append((holder, size))
                self._parts.pop(rank, None)
                if rank in self._files:
                    os.close(self._files.pop(rank))
            if not holders:
                raise Damaged(f"rank {rank}'s part is no good: {problem}")
        raise Unavailable(f"cannot fetch rank {rank}'s part of {self.name}: {problem}")

    def _checked_part(self, rank: int, holder: str, size: int, ranges: Sequence[Range]) -> Snapshot:
        if rank in self._parts:
            self._parts[rank].check(ranges)
        else:
            part = self._open(rank, holder, size)
            label, key = part.manifest.label, self._key
            found = (label.generation, label.step, label.rank, label.world_size)
            if found != (key["generation"], key["step"], rank, key["world_size"]):
                raise Damaged(
                    f"it holds step {label.step} of generation {label.generation}, from rank "
                    f"{label.rank} of {label.world_size}"
                )
            part.check(ranges)
            self._parts[rank] = part
        return self._parts[rank]

    def _open(self, rank: int, holder: str, size: int) -> Snapshot:
        def fetch(ranges: list[Range], into: int | None) -> int | None:
            return self._fetch(messages.Fetch(self._key, rank, holder, [*map(list, ranges)]), into)

        if holder == self._node and (slot := fetch([], None)) is not None:
            self._files[rank] = slot
            return Snapshot(slot, size)
        self.tier = "peer"
        self._files[rank] = file = os.memfd_create("elasticd-restore")
        os.ftruncate(file, blocks.sealed_size(size))  # only what is fetched takes memory
        return Snapshot(file, size, lambda ranges: fetch(ranges, file))
