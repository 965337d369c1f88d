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
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash
from msgspec import Struct, field

from elasticd.trainer.checkpoint.errors import CheckpointError, CorruptCheckpoint
from elasticd.trainer.checkpoint.snapshot_format import ByteSpan, TensorChunk
from elasticd.trainer.checkpoint.state import tree

FORMAT_VERSION = 2  # format 1 lacks only fields that have defaults
MANIFEST_FILE = "elasticd.json"
DCP_METADATA_FILE = ".metadata"
_BLOCK_BYTES = 4 << 20


class FileChecksum(Struct, frozen=True):
    size: int
    xxh3_128: str


class NonTensorItem(Struct, frozen=True):
    """A leaf that is not a tensor, stored a second time for DCP's own reader."""

    path: tree.KeyPath
    span: ByteSpan
    digest: str = ""


class RankIndex(Struct, frozen=True):
    data: FileChecksum
    chunks: list[TensorChunk]
    values: list[NonTensorItem]
    small_state: ByteSpan = field(name="small")


class CheckpointManifest(Struct, frozen=True):
    step: int
    world_size: int
    run: str
    generation: int
    files: dict[str, FileChecksum]
    unportable: list[str] = field(default_factory=list)  # format 1: objects with per-rank weights


def data_file_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def index_file_name(rank: int) -> str:
    return f"__{rank}_0.json"


class HashingWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._hash = xxhash.xxh3_128()
        self._size = 0

    def append(self, data: bytes) -> ByteSpan:
        self._file.write(data)
        self._hash.update(data)
        self._size += len(data)
        return ByteSpan(self._size - len(data), len(data))

    @property
    def checksum(self) -> FileChecksum:
        return FileChecksum(self._size, self._hash.hexdigest())


@contextlib.contextmanager
def create_file(path: Path) -> Iterator[HashingWriter]:
    with path.open("wb") as file:
        yield HashingWriter(file)
        file.flush()
        os.fsync(file.fileno())


def file_checksum(data: bytes) -> FileChecksum:
    return FileChecksum(len(data), xxhash.xxh3_128_hexdigest(data))


def write_manifest(folder: Path, seal: CheckpointManifest) -> None:
    content = {"format": FORMAT_VERSION, **msgspec.to_builtins(seal)}
    with create_file(folder / MANIFEST_FILE) as file:
        file.append(
            json.dumps({**content, "checksum": _manifest_checksum(content)}, indent=1).encode()
        )


def read_manifest(folder: Path, step: int) -> CheckpointManifest:
    with _translate_read_errors(folder / MANIFEST_FILE):
        data = (folder / MANIFEST_FILE).read_bytes()
    try:
        content = json.loads(data)
        # Every format keeps this rule, so that damage cannot pass for a later format.
        if content.pop("checksum") != _manifest_checksum(content):
            raise CorruptCheckpoint(f"{MANIFEST_FILE} has a wrong checksum")
        if content["format"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format {content['format']}, and this release reads {FORMAT_VERSION}: "
                "upgrade elasticd"
            )
        seal = msgspec.convert(content, CheckpointManifest)
    except (ValueError, KeyError, AttributeError, TypeError):
        raise CorruptCheckpoint(f"{MANIFEST_FILE} is not valid") from None
    if seal.step != step:
        raise CorruptCheckpoint(f"it holds step {seal.step}")
    return seal


def verify_files(
    folder: Path, seal: CheckpointManifest, rank: int = 0, world_size: int = 1
) -> None:
    """Checks one rank's share of the files."""
    by_size = sorted(seal.files.items(), key=lambda item: (item[1].size, item[0]))
    for name, expected in by_size[rank::world_size]:
        checksum = xxhash.xxh3_128()
        with _translate_read_errors(folder / name), (folder / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != expected.size:
                raise CorruptCheckpoint(f"{name} has {size} bytes instead of {expected.size}")
            while block := file.read(_BLOCK_BYTES):
                checksum.update(block)
        if checksum.hexdigest() != expected.xxh3_128:
            raise CorruptCheckpoint(f"{name} has a wrong checksum")


def _manifest_checksum(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


@contextlib.contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Other errors, such as a file server's, say nothing about the checkpoint and are passed on."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError):
        raise CorruptCheckpoint(f"{path.name} is missing") from None
    except PermissionError:
        raise CheckpointError(f"cannot read {path}: check its permissions") from None
