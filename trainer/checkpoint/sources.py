"""Where a restore can read from: a folder on disk, or snapshots in the nodes' memory."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from elasticd.agent.snapshots import blocks, messages
from elasticd.trainer.checkpoint import folder as files
from elasticd.trainer.checkpoint import snapshot, tree
from elasticd.trainer.checkpoint.errors import Damaged
from elasticd.trainer.checkpoint.snapshot import Chunk, Range, Snapshot, Span

TIERS = ("memory", "peer", "disk")  # the nearest first


class Source(Protocol):
    """Its parts are numbered by the ranks that made them."""

    name: str
    tier: str  # the farthest that it has read
    world_size: int

    def is_near(self, rank: int) -> bool: ...

    def chunks(self, rank: int) -> dict[tree.Path, Chunk]: ...

    def small_state(self, rank: int) -> Any: ...

    def is_unportable(self, name: str, rank: int) -> bool:
        """Were that object's weights split by hand?"""

    def is_rank_specific(self, name: str) -> bool: ...

    def check(self, rank: int, ranges: Sequence[Range]) -> None:
        """Makes sure that these can be read. Raises `Damaged`."""

    def tensor(self, rank: int, chunk: Chunk) -> torch.Tensor: ...


class Folder:
    """It has been verified as a whole."""

    tier = "disk"

    def __init__(self, path: Path, seal: files.Seal) -> None:
        self.name, self.world_size = str(path), seal.world_size
        self._path = path
        self._seal = seal
        self._part = functools.cache(self._read_part)

    def is_near(self, rank: int) -> bool:
        return True

    def chunks(self, rank: int) -> dict[tree.Path, Chunk]:
        return {chunk.path: chunk for chunk in self._part(rank).chunks}

    def small_state(self, rank: int) -> Any:
        return self._load(rank, self._part(rank).small)

    def is_unportable(self, name: str, rank: int) -> bool:
        return name in self._seal.unportable

    def is_rank_specific(self, name: str) -> bool:
        return name in self._seal.rank_specific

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
        self._files: list[int] = []

    def is_near(self, rank: int) -> bool:
        return any(holder == self._node for holder, _ in self._holders[rank])

    def chunks(self, rank: int) -> dict[tree.Path, Chunk]:
        return {chunk.path: chunk for chunk in self._part(rank).manifest.chunks}

    def small_state(self, rank: int) -> Any:
        span = self._part(rank).manifest.small
        return snapshot.load(self._part(rank, [(span.start, span.length)]).read(span))

    def is_unportable(self, name: str, rank: int) -> bool:
        return name in self._part(rank).manifest.label.unportable

    def is_rank_specific(self, name: str) -> bool:
        first, last = (self.small_state(rank)["skeleton"] for rank in (0, self.world_size - 1))
        return repr(first.get(name)) != repr(last.get(name))

    def check(self, rank: int, ranges: Sequence[Range]) -> None:
        self._part(rank, ranges)

    def tensor(self, rank: int, chunk: Chunk) -> torch.Tensor:
        return self._parts[rank].tensor(chunk)

    def close(self) -> None:
        # Unmapping takes a fifth as long as the whole restore, and training need not wait for it.
        parts, self._parts = self._parts, {}
        threading.Timer(0.05, parts.clear).start()
        while self._files:
            os.close(self._files.pop())

    def _part(self, rank: int, ranges: Sequence[Range] = ()) -> Snapshot:
        problem = "no node has it"
        while self._holders[rank]:
            holder, size = self._holders[rank][0]
            try:
                if rank not in self._parts:
                    self._parts[rank] = self._open(rank, holder, size)
                self._parts[rank].check(ranges)
                return self._parts[rank]
            except (Damaged, OSError) as error:
                problem = f"on {holder}, {error}"
                if isinstance(error, Damaged):
                    self._on_damage(messages.Spoilt(self._key, rank, holder))
            self._parts.pop(rank, None)
            del self._holders[rank][0]
        raise Damaged(f"rank {rank}'s part is no good: {problem}")

    def _open(self, rank: int, holder: str, size: int) -> Snapshot:
        def fetch(ranges: list[Range], into: int | None) -> int | None:
            return self._fetch(messages.Fetch(self._key, rank, holder, [*map(list, ranges)]), into)

        if holder == self._node and (slot := fetch([], None)) is not None:
            self._files.append(slot)
            return Snapshot(slot, size)
        self.tier = "peer"
        self._files.append(file := os.memfd_create("elasticd-restore"))
        os.ftruncate(file, blocks.sealed_size(size))  # only what is fetched takes memory
        return Snapshot(file, size, lambda ranges: fetch(ranges, file))
