"""The journal: one JSON object a line, appended and synced, and bounded by rotation."""

import json
import os
from pathlib import Path
from typing import Any

Entry = dict[str, Any]

SCHEMA = 1
MAX_FILE_BYTES = 8 << 20


def append(path: Path, entry: Entry) -> None:
    line = json.dumps(entry).encode() + b"\n"
    if path.exists() and path.stat().st_size + len(line) > MAX_FILE_BYTES:
        path.replace(_older(path))
    with path.open("a+b") as file:
        size = file.seek(0, os.SEEK_END)
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" + line if torn else line)
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> list[Entry]:
    """Passes over a line that a crash or a full disk cut short."""
    entries = []
    for file in (_older(path), path):
        try:
            lines = file.read_bytes().splitlines()
        except (FileNotFoundError, NotADirectoryError):
            continue
        for line in lines:
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            if isinstance(entry, dict) and {"time", "type", "generation"} <= entry.keys():
                entries.append(entry)
    return entries


def _older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")
