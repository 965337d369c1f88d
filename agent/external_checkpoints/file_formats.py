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

_ZIP_START = b"PK\x03\x04"
_ZIP_END = b"PK\x05\x06"
_ZIP_END_RECORD_BYTES = 22
_MAX_JSON_BYTES = 64 << 20
_MAX_OPCODES = 20_000_000
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_INT_OPCODES = ("BININT", "BININT1", "BININT2", "LONG1")
_IGNORED_OPCODES = ("BINPUT", "LONG_BINPUT", "MEMOIZE", "FRAME")
_PARSE_ERRORS = (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
_ARCHIVE_ERRORS = (RuntimeError, zlib.error, zipfile.BadZipFile, StopIteration, EOFError)


def is_complete(path: Path) -> bool:
    """Returns whether the file was written to its end.

    A format without an end marker counts as complete unless the file is empty. A read error is
    raised, because it does not show that the file is incomplete.
    """
    try:
        with path.open("rb") as file:
            head = file.read(8)
            size = os.fstat(file.fileno()).st_size
            if path.suffix == ".safetensors":
                header_size = int.from_bytes(head, "little")
                tensors = json.loads(file.read(min(header_size, _MAX_JSON_BYTES)))
                tensors.pop("__metadata__", None)
                ends = (tensor["data_offsets"][1] for tensor in tensors.values())
                return bool(size == len(head) + header_size + max(ends, default=0))
            if path.suffix == ".json" and size < _MAX_JSON_BYTES:
                return json.loads(head + file.read()) is not None
            if head.startswith(_ZIP_START) or _ZIP_START.startswith(head):
                # torch.save writes the archive's end record last.
                file.seek(max(0, size - _ZIP_END_RECORD_BYTES))
                return size >= _ZIP_END_RECORD_BYTES and file.read(len(_ZIP_END)) == _ZIP_END
            return bool(head.strip(b"\0")) or path.suffix not in (".pt", ".pth", ".ckpt")
    except _PARSE_ERRORS:
        return False


def is_zip_archive(path: Path) -> bool:
    """Returns whether the file begins as a zip archive, which is what torch.save writes."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(len(_ZIP_START)) == _ZIP_START
    return False


def read_pickled_values(path: Path, keys: Collection[str]) -> dict[str, object]:
    """Returns the given keys that a torch.save file has at any depth, in the file's order.

    Each key maps to its first value if that is an integer, a boolean or None, and else to `...`.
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


def contains_bytes(path: Path, needle: bytes) -> bool:
    """Returns whether the bytes occur within the first 64 MiB of the file."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return needle in file.read(_MAX_JSON_BYTES)
    return False


def _scan_pickle(pickle: IO[bytes], keys: Collection[str]) -> dict[str, object]:
    found: dict[str, object] = {}
    key = None  # the wanted key that the previous opcode pushed
    for opcode, value, _ in itertools.islice(pickletools.genops(pickle), _MAX_OPCODES):
        if opcode.name in _IGNORED_OPCODES:
            continue
        if key is not None and opcode.name in _INT_OPCODES:
            found[key] = value
        elif key is not None:
            found[key] = _CONSTANT_OPCODES.get(opcode.name, ...)
        if len(found) == len(keys):
            break
        key = value if isinstance(value, str) and value in keys and value not in found else None
    return found
