"""Reads what the log folder holds: workers' output, and the stacks that were saved at a hang."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from elasticd.agent.logs.router import STACKS_FILE

_MAX_RESPONSE_BYTES = 400_000  # for one answer; as JSON, it may be six times as long


@dataclass(frozen=True)
class LogQuery:
    generation: int | None = None  # by default the newest
    rank: int | None = None
    lines: int = 20
    after: dict[str, int] | None = None  # by file: where the last answer ended


def query_logs(root: Path, topic: str, asked: dict[str, Any]) -> dict[str, Any]:
    question = msgspec.convert(asked, LogQuery)
    pattern = STACKS_FILE if topic == "saved_stacks" else "std???.log"
    found = [
        (int(path.parent.parent.name[11:]), int(path.parent.name[5:]), path)
        for path in root.glob(f"generation-[0-9]*/rank-[0-9]*/{pattern}")
    ]
    newest = max((generation for generation, _, _ in found), default=None)
    generation = newest if question.generation is None else question.generation
    files = sorted(
        (r, path) for g, r, path in found if g == generation and question.rank in (None, r)
    )
    ranks = []
    for rank, path in files:
        with contextlib.suppress(OSError, ValueError):
            if topic == "saved_stacks":
                ranks.append(json.loads(path.read_bytes()))
            else:
                key = f"{generation}/{rank}/{path.stem}"
                after = None if question.after is None else question.after.get(key, 0)
                text, end = _read_tail(
                    path, question.lines, after, _MAX_RESPONSE_BYTES // len(files)
                )
                ranks.append(
                    {"rank": rank, "stream": path.stem, "text": text, "key": key, "end": end}
                )
    return {"generation": generation, "ranks": ranks}


def _read_tail(path: Path, lines: int, after: int | None, max_bytes: int) -> tuple[str, int]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        start = after if after is not None and after <= size else 0  # a shorter file was rotated
        file.seek(max(start, size - max_bytes))
        data = file.read(max_bytes)
        end = file.tell()
    if after is None:
        data = b"".join(data.splitlines(keepends=True)[-lines:]) if lines > 0 else b""
    return data.decode(errors="replace"), end
