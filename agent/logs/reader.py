"""Reads the log directory: the workers' output, and the stacks that were saved at a hang."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from elasticd.agent.logs.router import STACKS_FILE

# The limit on log text in one response. JSON escapes can make the response six times as long.
_MAX_RESPONSE_BYTES = 400_000


@dataclass(frozen=True)
class LogQuery:
    generation: int | None = None  # None selects the newest
    rank: int | None = None
    lines: int = 20
    after: dict[str, int] | None = None  # by file key: the offset at which the last response ended


def query_logs(root: Path, topic: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Answers a `LogQuery` with saved stacks or with the tails of the logs, by topic."""
    query = msgspec.convert(arguments, LogQuery)
    wants_stacks = topic == "saved_stacks"
    generation, files = _find_files(root, STACKS_FILE if wants_stacks else "std???.log", query)
    ranks = []
    for rank, path in files:
        with contextlib.suppress(OSError, ValueError):
            if wants_stacks:
                ranks.append(json.loads(path.read_bytes()))
                continue
            key = f"{generation}/{rank}/{path.stem}"
            after = None if query.after is None else query.after.get(key, 0)
            text, end = _read_tail(path, query.lines, after, _MAX_RESPONSE_BYTES // len(files))
            ranks.append({"rank": rank, "stream": path.stem, "text": text, "key": key, "end": end})
    return {"generation": generation, "ranks": ranks}


def _find_files(
    root: Path, pattern: str, query: LogQuery
) -> tuple[int | None, list[tuple[int, Path]]]:
    """Returns the generation that the query selects, and its matching files with their ranks."""
    by_generation: dict[int, list[tuple[int, Path]]] = {}
    for path in root.glob(f"generation-[0-9]*/rank-[0-9]*/{pattern}"):
        number = int(path.parent.parent.name.removeprefix("generation-"))
        rank = int(path.parent.name.removeprefix("rank-"))
        by_generation.setdefault(number, []).append((rank, path))
    generation = query.generation
    if generation is None:
        generation = max(by_generation, default=None)
    if generation is None:
        return None, []
    files = sorted(by_generation.get(generation, []))
    return generation, [(rank, path) for rank, path in files if query.rank in (None, rank)]


def _read_tail(path: Path, lines: int, after: int | None, max_bytes: int) -> tuple[str, int]:
    """Returns the last lines, or the text from offset `after`, and the offset of its end."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        start = after if after is not None and after <= size else 0  # a shorter file was rotated
        file.seek(max(start, size - max_bytes))
        data = file.read(max_bytes)
        end = file.tell()
    if after is None:
        data = b"".join(data.splitlines(keepends=True)[-lines:]) if lines > 0 else b""
    return data.decode(errors="replace"), end
