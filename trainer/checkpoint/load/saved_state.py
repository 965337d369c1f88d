"""Finds a saved tensor's data among the shards of a snapshot or a checkpoint."""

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
        """The bytes of all rows that the box overlaps."""
        chunk = self.chunk
        if not self.box or not chunk.nbytes:
            return chunk.span.start, chunk.nbytes
        rows = self.box[0]
        row_bytes = chunk.nbytes // chunk.sizes[0]
        return chunk.span.start + rows.start * row_bytes, (rows.stop - rows.start) * row_bytes


def intersect_chunk(
    chunk: TensorChunk, offsets: list[int], sizes: list[int]
) -> tuple[Box, Box] | None:
    """Returns the overlap of a chunk and a wanted box, relative to each of the two, or None."""
    in_chunk, in_box = [], []
    dimensions = zip(chunk.offsets, chunk.sizes, offsets, sizes, strict=True)
    for chunk_offset, chunk_size, box_offset, box_size in dimensions:
        start = max(chunk_offset, box_offset)
        stop = min(chunk_offset + chunk_size, box_offset + box_size)
        if start >= stop:
            return None
        in_chunk.append(slice(start - chunk_offset, stop - chunk_offset))
        in_box.append(slice(start - box_offset, stop - box_offset))
    return tuple(in_chunk), tuple(in_box)


class SavedState:
    """The state of all saved ranks. A rank's shard is opened only when it is needed."""

    def __init__(self, source: LoadSource) -> None:
        self.source = source
        self.ranks = range(source.world_size)
        self.small_state = functools.cache(source.small_state)
        self.chunks_by_path = functools.cache(self._index_chunks)

    def iter_chunks(
        self, path: tree.KeyPath, marker: tree.TensorMarker, rank: int, order: Sequence[int]
    ) -> Iterator[tuple[int, TensorChunk]]:
        """Yields the chunks of the copy that `rank` had, searching the ranks in `order`.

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

    def read(self, chunk_slice: ChunkSlice) -> torch.Tensor:
        """Returns the slice's data, verified. Raises `CorruptCheckpoint`."""
        self.source.verify(chunk_slice.rank, [chunk_slice.byte_range])
        return self.source.tensor(chunk_slice.rank, chunk_slice.chunk)[chunk_slice.box]

    def skeleton(self, rank: int) -> dict[str, Any]:
        skeleton: dict[str, Any] = self.small_state(rank)["skeleton"]
        return skeleton

    def _index_chunks(self, rank: int) -> dict[tree.KeyPath, list[TensorChunk]]:
        by_path = defaultdict(list)
        for chunk in self.source.chunks(rank):
            by_path[chunk.path].append(chunk)
        return dict(by_path)


def slices_covering(
    path: tree.KeyPath,
    chunks: Iterable[tuple[int, TensorChunk]],
    offsets: list[int],
    sizes: list[int],
) -> list[tuple[ChunkSlice, Box]]:
    """Returns chunk slices that fill a box of the full tensor, each with its position in the box.

    `chunks` is consumed only until the box is full.
    """
    slices: list[tuple[ChunkSlice, Box]] = []
    missing_elements = math.prod(sizes)
    if not missing_elements:
        return slices
    for rank, chunk in chunks:
        if overlap := intersect_chunk(chunk, offsets, sizes):
            in_chunk, in_box = overlap
            slices.append((ChunkSlice(rank, chunk, in_chunk), in_box))
            missing_elements -= math.prod(side.stop - side.start for side in in_box)
        if missing_elements <= 0:
            break
    # Format 1 stores a strided shard as one box. Such boxes overlap, and miss the tensor's end.
    reaches_end = any([side.stop for side in in_box] == sizes for _, in_box in slices)
    if missing_elements or not reaches_end:
        raise CheckpointError(f"the saved shards do not cover all of {tree.flat_key(path)}")
    return slices
