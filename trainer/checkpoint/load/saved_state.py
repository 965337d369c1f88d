"""Finds a saved tensor's data among the parts of a snapshot or a checkpoint."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.load.sources import LoadSource
from elasticd.trainer.checkpoint.sharding.dtensor_layout import Box
from elasticd.trainer.checkpoint.snapshot_format import ByteRange, TensorChunk
from elasticd.trainer.checkpoint.state import tree


@dataclass(frozen=True)
class ChunkSlice:
    """A box within one saved rank's chunk."""

    rank: int
    chunk: TensorChunk
    box: Box

    @classmethod
    def from_chunk(cls, rank: int, chunk: TensorChunk) -> "ChunkSlice":
        return cls(rank, chunk, tuple(slice(0, size) for size in chunk.sizes))

    @property
    def byte_range(self) -> ByteRange:
        """The rows that the box touches."""
        chunk = self.chunk
        if not self.box or not chunk.nbytes:
            return chunk.span.start, chunk.nbytes
        rows, row_bytes = self.box[0], chunk.nbytes // chunk.sizes[0]
        return chunk.span.start + rows.start * row_bytes, (rows.stop - rows.start) * row_bytes


def intersect_chunk(
    chunk: TensorChunk, offsets: list[int], sizes: list[int]
) -> tuple[Box, Box] | None:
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


class SavedState:
    """Opens a saved rank's part only when it is needed."""

    def __init__(self, source: LoadSource) -> None:
        self.source = source
        self.ranks = range(source.world_size)
        self.small_state = functools.cache(source.small_state)
        self.chunks_by_path = functools.cache(self._index_chunks)

    def iter_chunks(
        self, path: tree.KeyPath, marker: tree.TensorMarker, rank: int, order: Sequence[int]
    ) -> Iterator[tuple[int, TensorChunk]]:
        """Yields the chunks of the copy that `rank` had, from the ranks in `order`.

        Other groups of ranks, such as other pipeline stages, may have other data under `path`.
        """
        seen = set()
        own = [chunk for chunk in self.chunks_by_path(rank).get(path, ()) if chunk.is_per_rank]
        for chunk in own:
            seen.add((*chunk.offsets, *chunk.sizes))
            yield rank, chunk
        if own and marker.splits is None:
            return
        for other in order:
            for chunk in self.chunks_by_path(other).get(path, ()):
                box = (*chunk.offsets, *chunk.sizes)
                is_of_copy = (chunk.group, chunk.is_per_rank) == (marker.group, marker.is_per_rank)
                if is_of_copy and box not in seen:
                    seen.add(box)  # several nodes may each hold the same shard
                    yield other, chunk

    def read(self, excerpt: ChunkSlice) -> torch.Tensor:
        """Raises `Damaged`."""
        self.source.verify(excerpt.rank, [excerpt.byte_range])
        return self.source.tensor(excerpt.rank, excerpt.chunk)[excerpt.box]

    def _index_chunks(self, rank: int) -> dict[tree.KeyPath, list[TensorChunk]]:
        found = defaultdict(list)
        for chunk in self.source.chunks(rank):
            found[chunk.path].append(chunk)
        return dict(found)

    def skeleton(self, rank: int) -> dict[str, Any]:
        skeleton: dict[str, Any] = self.small_state(rank)["skeleton"]
        return skeleton


def slices_covering(
    path: tree.KeyPath,
    chunks: Iterable[tuple[int, TensorChunk]],
    offsets: list[int],
    sizes: list[int],
) -> list[tuple[ChunkSlice, Box]]:
    """Returns excerpts that fill a box of the whole tensor, each with its place in that box."""
    found: list[tuple[ChunkSlice, Box]] = []
    missing = math.prod(sizes)
    if not missing:
        return found
    for rank, chunk in chunks:
        if boxes := intersect_chunk(chunk, offsets, sizes):
            found.append((ChunkSlice(rank, chunk, boxes[0]), boxes[1]))
            missing -= math.prod(side.stop - side.start for side in boxes[1])
        if missing <= 0:
            break
    # Format 1 recorded a strided shard as one box. Those boxes overlap, and leave the end out.
    reaches_end = any([side.stop for side in target] == sizes for _, target in found)
    if missing or not reaches_end:
        raise CheckpointError(f"it has only a part of {tree.flat_key(path)}")
    return found
