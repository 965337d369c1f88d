"""One checkpoint's folder, and how to tell that it is as it was written.

elasticd.json    the seal: format, step, and the size and checksum of every other file
__R_0.distcp     rank R's data
__R_0.json       rank R's part: which chunk of which tensor lies where in its data
.metadata        the same for DCP's own reader. It is a pickle, so we never read it
"""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

import xxhash
from pydantic import TypeAdapter

from elasticd.trainer.checkpoint import tree
from elasticd.trainer.checkpoint.errors import CheckpointError, Damaged
from elasticd.trainer.checkpoint.snapshot import Chunk, Span

FORMAT = 2  # format 1 lacks only fields that have defaults
SEAL = "elasticd.json"
DCP_METADATA = ".metadata"
_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True)
class FileSum:
    size: int
    xxh3_128: str


@dataclass(frozen=True)
class Value:
    """A leaf that is not a tensor, stored a second time for DCP's own reader."""

    path: tree.Path
    span: Span
    digest: str = ""


@dataclass(frozen=True)
class Part:
    data: FileSum
    chunks: list[Chunk]
    values: list[Value]
    small: Span


@dataclass(frozen=True)
class Seal:
    step: int
    world_size: int
    run: str
    generation: int
    files: dict[str, FileSum]
    unportable: list[str] = field(default_factory=list)  # format 1: objects with per-rank weights


PART = TypeAdapter(Part)
_SEAL = TypeAdapter(Seal)


def data_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def part_name(rank: int) -> str:
    return f"__{rank}_0.json"


class SummedFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._hash = xxhash.xxh3_128()
        self._size = 0

    def append(self, data: bytes) -> Span:
        self._file.write(data)
        self._hash.update(data)
        self._size += len(data)
        return Span(self._size - len(data), len(data))

    @property
    def sum(self) -> FileSum:
        return FileSum(self._size, self._hash.hexdigest())


@contextlib.contextmanager
def create(path: Path) -> Iterator[SummedFile]:
    with path.open("wb") as file:
        yield SummedFile(file)
        file.flush()
        os.fsync(file.fileno())


def sum_of(data: bytes) -> FileSum:
    return FileSum(len(data), xxhash.xxh3_128_hexdigest(data))


def write_seal(folder: Path, seal: Seal) -> None:
    content = {"format": FORMAT, **asdict(seal)}
    with create(folder / SEAL) as file:
        file.append(json.dumps({**content, "checksum": _checksum(content)}, indent=1).encode())


def read_seal(folder: Path, step: int) -> Seal:
    with _reading(folder / SEAL):
        data = (folder / SEAL).read_bytes()
    try:
        content = json.loads(data)
        # Every format keeps this rule, so that damage cannot pass for a later format.
        if content.pop("checksum") != _checksum(content):
            raise Damaged(f"{SEAL} has a wrong checksum")
        if content["format"] > FORMAT:
            raise CheckpointError(
                f"{folder} has format {content['format']}, and this release reads {FORMAT}: "
                "upgrade elasticd"
            )
        seal = _SEAL.validate_python(content)
    except (ValueError, KeyError, AttributeError, TypeError):
        raise Damaged(f"{SEAL} is not valid") from None
    if seal.step != step:
        raise Damaged(f"it holds step {seal.step}")
    return seal


def verify(folder: Path, seal: Seal, rank: int = 0, world_size: int = 1) -> None:
    """Checks one rank's share of the files."""
    by_size = sorted(seal.files.items(), key=lambda item: (item[1].size, item[0]))
    for name, expected in by_size[rank::world_size]:
        checksum = xxhash.xxh3_128()
        with _reading(folder / name), (folder / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != expected.size:
                raise Damaged(f"{name} has {size} bytes instead of {expected.size}")
            while block := file.read(_BLOCK_BYTES):
                checksum.update(block)
        if checksum.hexdigest() != expected.xxh3_128:
            raise Damaged(f"{name} has a wrong checksum")


def _checksum(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Other errors, such as a file server's, say nothing about the checkpoint and are passed on."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError):
        raise Damaged(f"{path.name} is missing") from None
    except PermissionError:
        raise CheckpointError(f"cannot read {path}: check its permissions") from None
