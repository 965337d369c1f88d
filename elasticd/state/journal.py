"""The journal: one JSON object a line, appended and synced, and bounded by rotation."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elasticd.agent.files import open_private

JournalEntry = dict[str, Any]

SCHEMA = 1
MAX_FILE_BYTES = 8 << 20
_TAIL_BYTES = 1 << 17


def append(path: Path, entry: JournalEntry) -> None:
    line = json.dumps(entry).encode() + b"\n"
    if path.exists() and path.stat().st_size + len(line) > MAX_FILE_BYTES:
        path.replace(_rotated_path(path))
    with open(path, "a+b", opener=open_private) as file:
        size = file.seek(0, os.SEEK_END)
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" + line if torn else line)
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> list[JournalEntry]:
    return [
        *_read_entries(_rotated_path(path), MAX_FILE_BYTES),
        *_read_entries(path, MAX_FILE_BYTES),
    ]


def tail(path: Path) -> list[JournalEntry]:
    return list(_read_entries(path, _TAIL_BYTES))


def _read_entries(path: Path, last_bytes: int) -> Iterator[JournalEntry]:
    """Passes over a line that a crash or a full disk cut short."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - last_bytes))
            lines = file.read().splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return
    for line in lines:
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            continue
        match entry:
            case {"time": int() | float(), "type": str(), "generation": int()}:
                yield entry


def _rotated_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")
