"""A snapshot: one rank's state at one step, as bytes and a JSON manifest in a slot of memory.

    header (where the manifest is) | tensors | small state, from torch.save | manifest | checksums

It is a copy, so training can go on while it is written, and it outlives the worker.
"""

import contextlib
import io
import json
import mmap
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from pydantic import TypeAdapter

from elasticd.agent.snapshots import blocks
from elasticd.trainer.checkpoint.errors import CheckpointError, Damaged
from elasticd.trainer.checkpoint.tree import Path

_HEADER = struct.Struct("<QQ")
_ALIGNMENT = 64
_POPULATE_READ = 22
# A float is not finite if all these bits are set. A complex number is two floats.
_EXPONENTS = {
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
SAMPLES = ""

Range = tuple[int, int]  # start and length


class ReplicasDiffer(CheckpointError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"the replicas of {name!r} have come to differ between ranks, and one rank's copy "
            "cannot stand for all. If the script means them to differ, wrap it in "
            "elasticd.trainer.PerRank"
        )


@dataclass(frozen=True)
class Span:
    start: int = 0
    length: int = 0


@dataclass(frozen=True)
class Chunk:
    """A box within a tensor, and where its bytes are."""

    path: Path
    dtype: str
    shape: list[int]  # of the whole tensor
    offsets: list[int]
    sizes: list[int]
    personal: bool  # it may differ on other ranks, which have their own
    span: Span = Span()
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
class Piece:
    """A chunk, and what the rank that takes it knows of it."""

    chunk: Chunk
    is_weight: bool
    is_spare: bool = False  # a rank of an earlier node has the same, and writes it to disk


@dataclass(frozen=True)
class Label:
    """Whose snapshot this is."""

    run: str
    generation: int
    step: int
    rank: int
    world_size: int
    weight_digests: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    label: Label
    small: Span
    chunks: list[Chunk]
    spares: list[int]  # indices of chunks
    format: Literal[1, 2] = 2


_MANIFEST = TypeAdapter(Manifest)


def differing(digests: Sequence[dict[str, str]]) -> list[str]:
    """Takes each rank's digests by object, and returns the objects on which they disagree."""
    names = sorted({name for own in digests for name in own})
    return [name for name in names if len({own.get(name) for own in digests}) > 1]


def dump(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


class Layout:
    """Where each tensor goes. It holds from step to step, so it is worked out once."""

    def __init__(self, pieces: Sequence[Piece], check_finite: bool) -> None:
        self.pieces = pieces
        self.chunks = [piece.chunk for piece in pieces]
        self.floats: list[list[int]] = []  # the runs of weights: see `blocks.seal`
        self.end = _ALIGNMENT
        kinds = [(piece.is_weight, piece.chunk.dtype) for piece in pieces]
        for is_weight, dtype in sorted(set(kinds)):
            start = self.end
            for index in (n for n, kind in enumerate(kinds) if kind == (is_weight, dtype)):
                chunk = self.chunks[index]
                self.chunks[index] = replace(chunk, span=Span(self.end, chunk.nbytes))
                self.end += chunk.nbytes
            if check_finite and is_weight and dtype in _EXPONENTS:
                self.floats.append([start, self.end - start, *_EXPONENTS[dtype]])
            self.end += -self.end % _ALIGNMENT
        spares = [index for index, piece in enumerate(pieces) if piece.is_spare]
        self._constant = _json({"format": 2, "chunks": self.chunks, "spares": spares})

    def manifest(self, label: Label, small: bytes) -> bytes:
        head = _json({"label": label, "small": Span(self.end, len(small))})
        return b"%s,%s" % (head[:-1], self._constant[1:])


@dataclass(frozen=True)
class Contents:
    """All that goes into a slot. The tensors are still the live ones."""

    layout: Layout
    tensors: list[torch.Tensor]
    small: bytes
    manifest: bytes

    @property
    def size(self) -> int:
        return self.layout.end + len(self.small) + len(self.manifest)

    @property
    def slot_size(self) -> int:
        """With room for the small state to grow."""
        return blocks.sealed_size(self.size + len(self.small) + (1 << 14))


class Slot:
    """The memory for one snapshot, used again and again."""

    def __init__(self, fd: int) -> None:
        """Maps all its pages now, which is slow, so that filling it is not."""
        self.memory = mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.memory.madvise(mmap.MADV_DONTFORK)  # or each loader process would keep it alive
        self._views: tuple[Layout | None, list[torch.Tensor]] = (None, [])

    def prepare(self, contents: Contents) -> list[torch.Tensor]:
        """Writes all but the tensors, and returns where those go."""
        layout, manifest_at = contents.layout, contents.size - len(contents.manifest)
        _HEADER.pack_into(self.memory, 0, manifest_at, len(contents.manifest))
        self.memory[layout.end : manifest_at] = contents.small
        self.memory[manifest_at : contents.size] = contents.manifest
        if self._views[0] is not layout:
            with torch.inference_mode(False):
                self._views = (layout, [_view(self.memory, chunk) for chunk in layout.chunks])
        return self._views[1]


class Snapshot:
    """The reading side. Nothing is used before its checksum has been compared."""

    def __init__(
        self, fd: int, size: int, fetch: Callable[[list[Range]], object] = lambda ranges: None
    ) -> None:
        """If the file is still empty, `fetch` brings ranges of it from another node."""
        self._memory = mmap.mmap(fd, blocks.sealed_size(size))
        self._size = size
        self._fetch = fetch
        self._checked: set[int] = set()
        fetch([(size, blocks.sums_length(size))])
        manifest = self.read(Span(*_HEADER.unpack(self.read(Span(0, _HEADER.size)))))
        self.manifest = _MANIFEST.validate_python(json.loads(manifest))

    def check(self, ranges: Iterable[Range]) -> None:
        """Raises `Damaged`."""
        numbers = sorted(blocks.numbers(ranges) - self._checked)
        starts = [number * blocks.BLOCK_BYTES for number in numbers]
        wanted = [(start, min(blocks.BLOCK_BYTES, self._size - start)) for start in starts]
        if runs := _merged(wanted):
            self._fetch(runs)
        with contextlib.suppress(OSError, ValueError):  # an old kernel maps page by page
            for start, length in runs:
                self._memory.madvise(_POPULATE_READ, start, length)
        view = memoryview(self._memory)
        for number, (start, length) in zip(numbers, wanted, strict=True):
            at = self._size + number * blocks.SUM_BYTES
            if blocks.checksum(view[start : start + length]) != view[at : at + blocks.SUM_BYTES]:
                raise Damaged(f"its bytes from {start} on have a wrong checksum")
        self._checked.update(numbers)

    def read(self, span: Span) -> bytes:
        self.check([(span.start, span.length)])
        return self._memory[span.start : span.start + span.length]

    def tensor(self, chunk: Chunk) -> torch.Tensor:
        """The caller checks the part of it that it uses."""
        return _view(self._memory, chunk)


def _merged(ranges: list[Range]) -> list[Range]:
    merged = ranges[:1]
    for start, length in ranges[1:]:
        if start == sum(merged[-1]):
            merged[-1] = (merged[-1][0], merged[-1][1] + length)
        else:
            merged.append((start, length))
    return merged


def _json(value: Any) -> bytes:
    return json.dumps(value, default=vars, separators=(",", ":")).encode()


def _view(memory: mmap.mmap, chunk: Chunk) -> torch.Tensor:
    """The result has a storage of just its own bytes, which is all that torch.save then writes."""
    dtype, span = chunk.torch_dtype, chunk.span
    if not span.length:
        return torch.empty(chunk.sizes, dtype=dtype)
    count = span.length // dtype.itemsize
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=span.start).view(chunk.sizes)
