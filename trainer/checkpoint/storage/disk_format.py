"""The files of one checkpoint, and their verification.

elasticd.json    the manifest: format, step, and the size and checksum of every other file
__R_0.distcp     rank R's data
__R_0.json       rank R's index: the position of each tensor chunk in its data file
.metadata        DCP's index of all ranks. It is a pickle, so elasticd never reads it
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
STANDALONE_RUN = "alone"  # the run id of every job that has no agent
_BLOCK_BYTES = 4 << 20


class FileChecksum(Struct, frozen=True):
    size: int
    xxh3_128: str


class NonTensorItem(Struct, frozen=True):
    """A leaf that is not a tensor. DCP reads this copy, and elasticd reads the small state."""

    path: tree.KeyPath
    span: ByteSpan
    digest: str = ""


class RankIndex(Struct, frozen=True):
    """Describes the contents of one rank's data file."""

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
    # Only format 1 uses this: the objects whose weights differ between ranks.
    unportable: list[str] = field(default_factory=list)


def data_file_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


def index_file_name(rank: int) -> str:
    return f"__{rank}_0.json"


def encode_index(index: RankIndex) -> bytes:
    return json.dumps(msgspec.to_builtins(index), separators=(",", ":")).encode()


def decode_index(data: bytes) -> RankIndex:
    # msgspec's own JSON parser rejects lone surrogates, which a key of the state may contain.
    return msgspec.convert(json.loads(data), RankIndex)


class HashingWriter:
    """Appends to a file, and computes its checksum along the way."""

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


def write_manifest(checkpoint_dir: Path, manifest: CheckpointManifest) -> None:
    content = {"format": FORMAT_VERSION, **msgspec.to_builtins(manifest)}
    content["checksum"] = _manifest_checksum(content)
    with create_file(checkpoint_dir / MANIFEST_FILE) as file:
        file.append(json.dumps(content, indent=1).encode())


def read_manifest(checkpoint_dir: Path, step: int) -> CheckpointManifest:
    """Raises `CorruptCheckpoint` if the manifest is invalid or belongs to another step."""
    with _translate_read_errors(checkpoint_dir / MANIFEST_FILE):
        data = (checkpoint_dir / MANIFEST_FILE).read_bytes()
    try:
        content = json.loads(data)
        # Every format uses this checksum, so corruption cannot be mistaken for a later format.
        if content.pop("checksum") != _manifest_checksum(content):
            raise CorruptCheckpoint(f"{MANIFEST_FILE} has a wrong checksum")
        if content["format"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{checkpoint_dir} has format {content['format']}, and this release reads only up "
                f"to format {FORMAT_VERSION}: upgrade elasticd"
            )
        manifest = msgspec.convert(content, CheckpointManifest)
    except (ValueError, KeyError, AttributeError, TypeError):
        raise CorruptCheckpoint(f"{MANIFEST_FILE} is not valid") from None
    if manifest.step != step:
        raise CorruptCheckpoint(f"{MANIFEST_FILE} belongs to step {manifest.step}")
    return manifest


def verify_files(
    checkpoint_dir: Path, manifest: CheckpointManifest, rank: int = 0, world_size: int = 1
) -> None:
    """Verifies one rank's share of the files. Raises `CorruptCheckpoint`."""
    by_size = sorted(manifest.files.items(), key=lambda item: (item[1].size, item[0]))
    for name, expected in by_size[rank::world_size]:
        checksum = xxhash.xxh3_128()
        path = checkpoint_dir / name
        with _translate_read_errors(path), path.open("rb") as file:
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
    """Treats a missing file as corruption. An I/O error is no sign of that, and propagates."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError):
        raise CorruptCheckpoint(f"{path.name} is missing") from None
    except PermissionError:
        raise CheckpointError(f"cannot read {path}: check its permissions") from None
