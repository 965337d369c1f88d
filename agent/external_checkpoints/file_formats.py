"""Reads other trainers' files without torch and without unpickling them."""

import contextlib
import itertools
import json
import os
import pickletools
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import IO

_MAX_JSON_BYTES = 64 << 20
_MAX_OPCODES = 20_000_000
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_INT_OPCODES = ("BININT", "BININT1", "BININT2", "LONG1")
_IGNORED_OPCODES = ("BINPUT", "LONG_BINPUT", "MEMOIZE", "FRAME")
_PARSE_ERRORS = (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
_ARCHIVE_ERRORS = (RuntimeError, zlib.error, zipfile.BadZipFile, StopIteration, EOFError)


def is_complete(path: Path) -> bool:
    """A file of a kind that has no end mark counts as whole, unless it is empty. An error in
    reading is raised: it says nothing of the file."""
    try:
        with path.open("rb") as file:
            head, size = file.read(8), os.fstat(file.fileno()).st_size
            if path.suffix == ".safetensors":
                length = int.from_bytes(head, "little")
                tensors = json.loads(file.read(min(length, _MAX_JSON_BYTES)))
                tensors.pop("__metadata__", None)
                ends = (tensor["data_offsets"][1] for tensor in tensors.values())
                return bool(size == 8 + length + max(ends, default=0))
            if path.suffix == ".json" and size < _MAX_JSON_BYTES:
                return json.loads(head + file.read()) is not None
            if head.startswith(b"PK\x03\x04") or b"PK\x03\x04".startswith(head):
                file.seek(max(0, size - 128))  # torch.save writes the archive's index last
                return file.read()[-22:-18] == b"PK\x05\x06"
            return bool(head.strip(b"\0")) or path.suffix not in (".pt", ".pth", ".ckpt")
    except _PARSE_ERRORS:
        return False


def is_zip_archive(path: Path) -> bool:
    """Returns whether the file begins as a zip archive, which is what torch.save writes."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"
    return False


def read_pickled_values(path: Path, keys: Collection[str]) -> dict[str, object]:
    """Returns those of the keys that a file of torch.save has at any depth, in the file's order.

    Each has its first value if that is a whole number, a boolean or None, and `...` otherwise.
    """
    with contextlib.suppress(*_PARSE_ERRORS, *_ARCHIVE_ERRORS), zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        with archive.open(name) as pickle:
            return _scan_pickle(pickle, keys)
    return {}


def read_shard_names(index: Path) -> set[str]:
    """Returns the names of the files that a Hugging Face `*.index.json` refers to."""
    with contextlib.suppress(*_PARSE_ERRORS), index.open("rb") as file:
        return set(map(str, json.loads(file.read(_MAX_JSON_BYTES))["weight_map"].values()))
    return set()


def contains_bytes(path: Path, word: bytes) -> bool:
    """Returns whether the word is within the first 64 MiB of the file."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return word in file.read(_MAX_JSON_BYTES)
    return False


def _scan_pickle(pickle: IO[bytes], keys: Collection[str]) -> dict[str, object]:
    found: dict[str, object] = {}
    key = None
    for opcode, value, _ in itertools.islice(pickletools.genops(pickle), _MAX_OPCODES):
        if opcode.name in _IGNORED_OPCODES:
            continue
        if key is not None:
            found[key] = (
                value if opcode.name in _INT_OPCODES else _CONSTANT_OPCODES.get(opcode.name, ...)
            )
        if len(found) == len(keys):
            break
        key = value if isinstance(value, str) and value in keys and value not in found else None
    return found
