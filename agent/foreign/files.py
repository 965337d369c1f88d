"""Tells a whole file from one that was cut short, without torch and without unpickling."""

import json
import os
import pickletools
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

_MAX_JSON_BYTES = 64 << 20
_MAX_OPCODES = 2_000_000
_NUMBERS = ("BININT", "BININT1", "BININT2", "LONG1")
_MEMOS = ("BINPUT", "LONG_BINPUT", "MEMOIZE")
_MALFORMED = (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


def is_whole(path: Path) -> bool:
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
    except _MALFORMED:
        return False


def numbers_in(path: Path, keys: Collection[str]) -> dict[str, int]:
    """The first whole number under each of those keys, in what torch.save wrote."""
    found: dict[str, int] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            with archive.open(name) as pickle:
                key, opcodes = None, pickletools.genops(pickle)
                for (opcode, value, _), _ in zip(opcodes, range(_MAX_OPCODES), strict=False):
                    if key and opcode.name in _NUMBERS and isinstance(value, int):
                        found.setdefault(key, value)
                    if opcode.name not in _MEMOS:
                        key = value if isinstance(value, str) and value in keys else None
                    if len(found) == len(keys):
                        break
    except (
        *_MALFORMED,
        NotImplementedError,
        RuntimeError,
        zlib.error,
        zipfile.BadZipFile,
        StopIteration,
        EOFError,
    ):
        pass
    return found
