"""A snapshot: one rank's state at one step, as bytes and a JSON manifest in a memfd.

    header (where the manifest is) | tensors | small state, from torch.save | manifest

It is a copy, so training can go on while it is written, and it outlives the worker.
"""

import io
import json
import mmap
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from pydantic import TypeAdapter

from elasticd.trainer.checkpoint.tree import Path

_HEADER = struct.Struct("<QQ")
_ALIGNMENT = 64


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

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype


@dataclass(frozen=True)
class Label:
    """Whose snapshot this is, and where it is to go."""

    run: str
    generation: int
    step: int
    rank: int
    world_size: int
    folder: str  # in this generation's staging folder; the same on every rank
    keep: int
    weight_digests: dict[str, str]  # by object. They differ where weights were split by hand


@dataclass(frozen=True)
class Manifest:
    label: Label
    chunks: list[Chunk]
    small: Span
    format: Literal[1] = 1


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


class Slot:
    """The memory for one snapshot, used again and again."""

    def __init__(self) -> None:
        self.fd = os.memfd_create("elasticd-snapshot")
        self._memory: mmap.mmap | None = None

    def fill(
        self, label: Label, tensors: Sequence[tuple[Chunk, torch.Tensor]], small: bytes
    ) -> None:
        chunks, end = [], _ALIGNMENT
        for chunk, tensor in tensors:
            chunks.append(replace(chunk, span=Span(end, tensor.nbytes)))
            end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        manifest = json.dumps(Manifest(label, chunks, Span(end, len(small))), default=vars).encode()
        memory = self._reserve(end + len(small) + len(manifest))
        for chunk, (_, tensor) in zip(chunks, tensors, strict=True):
            _view(memory, chunk).copy_(tensor.detach())
        memory[end : end + len(small) + len(manifest)] = small + manifest
        _HEADER.pack_into(memory, 0, end + len(small), len(manifest))

    def close(self) -> None:
        self._memory = None
        os.close(self.fd)

    def _reserve(self, size: int) -> mmap.mmap:
        if self._memory is None or len(self._memory) < size:
            size += 1 << 16  # the small state and the manifest grow a little
            os.ftruncate(self.fd, size)
            self._memory = mmap.mmap(self.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        return self._memory


class Snapshot:
    """The reading side."""

    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)
        manifest = self.read(Span(*_HEADER.unpack_from(self._memory)))
        self.manifest = _MANIFEST.validate_python(json.loads(manifest))

    def read(self, span: Span) -> bytes:
        return self._memory[span.start : span.start + span.length]

    def tensor(self, chunk: Chunk) -> torch.Tensor:
        return _view(self._memory, chunk)


def _view(memory: mmap.mmap, chunk: Chunk) -> torch.Tensor:
    """The result has a storage of just its own bytes, which is all that torch.save then writes."""
    dtype, span = chunk.torch_dtype, chunk.span
    if not span.length:
        return torch.empty(chunk.sizes, dtype=dtype)
    count = span.length // dtype.itemsize
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=span.start).view(chunk.sizes)
