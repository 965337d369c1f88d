"""Finds a saved tensor's data among the parts of a snapshot or a checkpoint."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from elasticd.trainer.checkpoint import tree
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.shards import Box
from elasticd.trainer.checkpoint.snapshot import Chunk, Range
from elasticd.trainer.checkpoint.sources import Source


@dataclass(frozen=True)
class Excerpt:
    """A box within one saved rank's chunk."""

    rank: int
    chunk: Chunk
    box: Box

    @classmethod
    def whole(cls, rank: int, chunk: Chunk) -> "Excerpt":
        return cls(rank, chunk, tuple(slice(0, size) for size in chunk.sizes))

    @property
    def byte_range(self) -> Range:
        """The rows that the box touches."""
        chunk = self.chunk
        if not self.box or not chunk.nbytes:
            return chunk.span.start, chunk.nbytes
        rows, row_bytes = self.box[0], chunk.nbytes // chunk.sizes[0]
        return chunk.span.start + rows.start * row_bytes, (rows.stop - rows.start) * row_bytes


def overlap(chunk: Chunk, offsets: list[int], sizes: list[int]) -> tuple[Box, Box] | None:
    """Where a saved chunk meets a wanted box: within the chunk, and within the box."""
    source, target = [], []
    for have, have_size, want, want_size in zip(
        chunk.offsets, chunk.sizes, offsets, sizes, strict=True
    ):
        start, stop = max(have, want), min(have + have_size, want + want_size)
        if start >= stop:
            return None
        source.append(slice(start - have, stop - have))
        target.append(slice(start - want, stop - want))
    return tuple(source), tuple(target)


class Saved:
    """Opens a saved rank's part only when it is needed."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.ranks = range(source.world_size)
        self.small_state = functools.cache(source.small_state)
        self.chunks_of = functools.cache(self._index_chunks)

    def chunks(
        self, path: tree.Path, marker: tree.Marker, rank: int, order: Sequence[int]
    ) -> Iterator[tuple[int, Chunk]]:
        """Yields the chunks of the copy that `rank` had, from the ranks in `order`.

        Other groups of ranks, such as other pipeline stages, may have other data under `path`.
        """
        seen = set()
        own = [chunk for chunk in self.chunks_of(rank).get(path, ()) if chunk.personal]
        for chunk in own:
            seen.add((*chunk.offsets, *chunk.sizes))
            yield rank, chunk
        if own and marker.splits is None:
            return
        for other in order:
            for chunk in self.chunks_of(other).get(path, ()):
                box = (*chunk.offsets, *chunk.sizes)
                is_of_copy = (chunk.group, chunk.personal) == (marker.group, marker.personal)
                if is_of_copy and box not in seen:
                    seen.add(box)  # several nodes may each hold the same shard
                    yield other, chunk

    def read(self, excerpt: Excerpt) -> torch.Tensor:
        """Raises `Damaged`."""
        self.source.check(excerpt.rank, [excerpt.byte_range])
        return self.source.tensor(excerpt.rank, excerpt.chunk)[excerpt.box]

    def _index_chunks(self, rank: int) -> dict[tree.Path, list[Chunk]]:
        found = defaultdict(list)
        for chunk in self.source.chunks(rank):
            found[chunk.path].append(chunk)
        return dict(found)

    def skeleton(self, rank: int) -> dict[str, Any]:
        skeleton: dict[str, Any] = self.small_state(rank)["skeleton"]
        return skeleton


def cover(
    path: tree.Path, chunks: Iterable[tuple[int, Chunk]], offsets: list[int], sizes: list[int]
) -> list[tuple[Excerpt, Box]]:
    """Returns excerpts that fill a box of the whole tensor, each with its place in that box."""
    found: list[tuple[Excerpt, Box]] = []
    missing = math.prod(sizes)
    if not missing:
        return found
    for rank, chunk in chunks:
        if boxes := overlap(chunk, offsets, sizes):
            found.append((Excerpt(rank, chunk, boxes[0]), boxes[1]))
            missing -= math.prod(side.stop - side.start for side in boxes[1])
        if missing <= 0:
            break
    # Format 1 recorded a strided shard as one box. Those boxes overlap, and leave the end out.
    reaches_end = any([side.stop for side in target] == sizes for _, target in found)
    if missing or not reaches_end:
        raise CheckpointError(f"it has only a part of {tree.key_of(path)}")
    return found
