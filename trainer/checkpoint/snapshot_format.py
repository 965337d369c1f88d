"""A snapshot: one rank's state at one step, as bytes and a JSON manifest in a slot of memory.

    header (where the manifest is) | tensors | small state, from torch.save | manifest | checksums

It is a copy, so training can go on while it is written, and it outlives the worker.
"""

import contextlib
import json
import mmap
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch
from msgspec import Struct
from msgspec.structs import replace

from elasticd.agent.snapshots import checksums
from elasticd.trainer.checkpoint.errors import (
    CorruptCheckpoint,
)
from elasticd.trainer.checkpoint.state.tree import KeyPath

_MANIFEST_POINTER = struct.Struct("<QQ")
_ALIGNMENT = 64
_MADV_POPULATE_READ = 22
# A float is not finite if all these bits are set. A complex number is two floats.
_EXPONENT_MASKS = {
    "float64": (8, 0x7FF << 52),
    "complex128": (8, 0x7FF << 52),
    "float32": (4, 0xFF << 23),
    "complex64": (4, 0xFF << 23),
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float8_e5m2": (1, 0x7C),
    "float8_e4m3fn": (1, 0x7F),
}

# The chunks whose paths begin with this hold samples of shared tensors: see replication.py.
# No object can have this name.
SAMPLE_PREFIX = ""

ByteRange = tuple[int, int]  # start and length


class ByteSpan(Struct, frozen=True):
    start: int = 0
    length: int = 0


class TensorChunk(Struct, frozen=True):
    """A box within a tensor, and where its bytes are."""

    path: KeyPath
    dtype: str
    shape: list[int]  # of the whole tensor
    offsets: list[int]
    sizes: list[int]
    is_per_rank: bool = msgspec.field(
        name="personal"
    )  # it may differ on other ranks, which have their own
    span: ByteSpan = ByteSpan()
    group: int | None = None  # see `tree.Marker`
    interchangeable: bool = False  # at another world size, any rank's copy will do
    digest: str = ""  # of its bytes, on disk only

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.sizes).numel() * self.torch_dtype.itemsize


@dataclass(frozen=True)
class WriteItem:
    """A chunk, and what the rank that takes it knows of it."""

    chunk: TensorChunk
    is_weight: bool
    is_redundant: bool = False  # a rank of an earlier node has the same, and writes it to disk


class SnapshotHeader(Struct, frozen=True):
    """Whose snapshot this is."""

    run: str
    generation: int
    step: int
    rank: int
    world_size: int
    weight_digests: dict[str, str] = msgspec.field(default_factory=dict)


class SnapshotManifest(Struct, frozen=True):
    header: SnapshotHeader = msgspec.field(name="label")
    small_state: ByteSpan = msgspec.field(name="small")
    chunks: list[TensorChunk]
    redundant_chunks: list[int] = msgspec.field(name="spares")  # indices of chunks
    format: Literal[1, 2] = 2


def differing(digests: Sequence[dict[str, str]]) -> list[str]:
    """Takes each rank's digests by object, and returns the objects on which they disagree."""
    names = sorted({name for own in digests for name in own})
    return [name for name in names if len({own.get(name) for own in digests}) > 1]


class BufferLayout:
    """Where each tensor goes. It holds from step to step, so it is worked out once."""

    def __init__(self, pieces: Sequence[WriteItem], check_finite: bool) -> None:
        self.items = pieces
        self.chunks = [piece.chunk for piece in pieces]
        self.float_ranges: list[list[int]] = []  # the runs of weights: see `blocks.seal`
        self.tensors_end = _ALIGNMENT
        kinds = [(piece.is_weight, piece.chunk.dtype) for piece in pieces]
        for is_weight, dtype in sorted(set(kinds)):
            start = self.tensors_end
            for index in (n for n, kind in enumerate(kinds) if kind == (is_weight, dtype)):
                chunk = self.chunks[index]
                self.chunks[index] = replace(chunk, span=ByteSpan(self.tensors_end, chunk.nbytes))
                self.tensors_end += chunk.nbytes
            if check_finite and is_weight and dtype in _EXPONENT_MASKS:
                self.float_ranges.append([start, self.tensors_end - start, *_EXPONENT_MASKS[dtype]])
            self.tensors_end += -self.tensors_end % _ALIGNMENT
        spares = [index for index, piece in enumerate(pieces) if piece.is_redundant]
        self._static_json = _to_json({"format": 2, "chunks": self.chunks, "spares": spares})

    def encode_manifest(self, label: SnapshotHeader, small: bytes) -> bytes:
        head = _to_json({"label": label, "small": ByteSpan(self.tensors_end, len(small))})
        return b"%s,%s" % (head[:-1], self._static_json[1:])


@dataclass(frozen=True)
class SnapshotPayload:
    """All that goes into a slot. The tensors are still the live ones."""

    layout: BufferLayout
    tensors: list[torch.Tensor]
    small_state: bytes
    manifest: bytes

    @property
    def size(self) -> int:
        return self.layout.tensors_end + len(self.small_state) + len(self.manifest)

    @property
    def buffer_size(self) -> int:
        """With room for the small state to grow."""
        return checksums.size_with_checksums(self.size + len(self.small_state) + (1 << 14))


class MappedBuffer:
    """The memory for one snapshot, used again and again."""

    def __init__(self, fd: int) -> None:
        """Maps all its pages now, which is slow, so that filling it is not."""
        self.memory = mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.memory.madvise(mmap.MADV_DONTFORK)  # or each loader process would keep it alive
        self._views: tuple[BufferLayout | None, list[torch.Tensor]] = (None, [])

    def prepare(self, contents: SnapshotPayload) -> list[torch.Tensor]:
        """Writes all but the tensors, and returns where those go."""
        layout, manifest_at = contents.layout, contents.size - len(contents.manifest)
        _MANIFEST_POINTER.pack_into(self.memory, 0, manifest_at, len(contents.manifest))
        self.memory[layout.tensors_end : manifest_at] = contents.small_state
        self.memory[manifest_at : contents.size] = contents.manifest
        if self._views[0] is not layout:
            with torch.inference_mode(False):
                self._views = (
                    layout,
                    [_tensor_view(self.memory, chunk) for chunk in layout.chunks],
                )
        return self._views[1]


class SnapshotReader:
    """The reading side. Nothing is used before its checksum has been compared."""

    def __init__(
        self, fd: int, size: int, fetch: Callable[[list[ByteRange]], object] = lambda ranges: None
    ) -> None:
        """If the file is still empty, `fetch` brings ranges of it from another node."""
        self._memory = mmap.mmap(fd, checksums.size_with_checksums(size))
        self._size = size
        self._fetch = fetch
        self._verified_blocks: set[int] = set()
        fetch([(size, checksums.checksums_size(size))])
        manifest = self.read(
            ByteSpan(*_MANIFEST_POINTER.unpack(self.read(ByteSpan(0, _MANIFEST_POINTER.size))))
        )
        self.manifest = msgspec.convert(json.loads(manifest), SnapshotManifest)

    def verify(self, ranges: Iterable[ByteRange]) -> None:
        """Raises `Damaged`."""
        numbers = sorted(checksums.block_indices(ranges) - self._verified_blocks)
        starts = [number * checksums.BLOCK_BYTES for number in numbers]
        wanted = [(start, min(checksums.BLOCK_BYTES, self._size - start)) for start in starts]
        if runs := _merge_ranges(wanted):
            self._fetch(runs)
        with contextlib.suppress(OSError, ValueError):  # an old kernel maps page by page
            for start, length in runs:
                self._memory.madvise(_MADV_POPULATE_READ, start, length)
        view = memoryview(self._memory)
        for number, (start, length) in zip(numbers, wanted, strict=True):
            at = self._size + number * checksums.CHECKSUM_BYTES
            if (
                checksums.block_checksum(view[start : start + length])
                != view[at : at + checksums.CHECKSUM_BYTES]
            ):
                raise CorruptCheckpoint(f"its bytes from {start} on have a wrong checksum")
        self._verified_blocks.update(numbers)

    def read(self, span: ByteSpan) -> bytes:
        self.verify([(span.start, span.length)])
        return self._memory[span.start : span.start + span.length]

    def tensor(self, chunk: TensorChunk) -> torch.Tensor:
        """The caller checks the part of it that it uses."""
        return _tensor_view(self._memory, chunk)


def _merge_ranges(ranges: list[ByteRange]) -> list[ByteRange]:
    merged = ranges[:1]
    for start, length in ranges[1:]:
        if start == sum(merged[-1]):
            merged[-1] = (merged[-1][0], merged[-1][1] + length)
        else:
            merged.append((start, length))
    return merged


def _to_json(value: Any) -> bytes:
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def _tensor_view(memory: mmap.mmap, chunk: TensorChunk) -> torch.Tensor:
    """The result has a storage of just its own bytes, which is all that torch.save then writes."""
    dtype, span = chunk.torch_dtype, chunk.span
    if not span.length:
        return torch.empty(chunk.sizes, dtype=dtype)
    count = span.length // dtype.itemsize
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=span.start).view(chunk.sizes)
