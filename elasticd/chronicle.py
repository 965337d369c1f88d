"""Keeps the goodput account on disk, and a thinned-out history of the step time for the report."""

import contextlib
import json
import math
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from elasticd.agent import files
from elasticd.agent.cluster.codec import plain
from elasticd.agent.core.goodput import Account
from elasticd.state_dir import StateDir

MAX_POINTS = 1024
_HISTORY_S = 30.0

Point = tuple[float, int, float]  # time, step, and the seconds that a step takes


@dataclass(frozen=True)
class _AccountFile:
    job: str
    account: Account
    format: Literal[1] = 1


@dataclass(frozen=True)
class _HistoryFile:
    points: list[Point]
    format: Literal[1] = 1


def read_account(home: StateDir) -> tuple[str, Account] | None:
    """With the name of its job. A damaged one only costs the figures."""
    with contextlib.suppress(OSError, ValueError):
        stored = TypeAdapter(_AccountFile).validate_python(json.loads(home.goodput.read_bytes()))
        return stored.job, stored.account
    return None


def read_history(home: StateDir) -> list[Point]:
    with contextlib.suppress(OSError, ValueError):
        return TypeAdapter(_HistoryFile).validate_json(home.history.read_bytes()).points
    return []


class Chronicle:
    def __init__(self, home: StateDir) -> None:
        self._home = home
        self.points = read_history(home)
        self._written_at = -math.inf
        self._writing = threading.Lock()

    def add(self, account: Account) -> None:
        if self.points and self.points[0][0] < account.began_at:  # they are an earlier job's
            self.points = [point for point in self.points if point[0] >= account.began_at]
        points, laps = self.points, account.open
        if laps.step is None or laps.step_s is None or (points and points[-1][1] == laps.step):
            return
        if points and account.at - points[-1][0] < (account.at - points[0][0]) / MAX_POINTS:
            return
        points.append((round(account.at, 3), laps.step, round(laps.step_s, 6)))
        if len(points) > MAX_POINTS:  # the slower of each pair stays, so that no spike is lost
            pairs = zip(points[::2], points[1::2], strict=False)
            self.points = [max(pair, key=lambda point: point[2]) for pair in pairs]

    def write(self, job: str, account: Account, is_last: bool) -> None:
        """Blocks. A disk that is full has its warning from the journal."""
        with self._writing, contextlib.suppress(OSError):
            _replace(self._home.goodput, _AccountFile(job, account))
            if is_last or account.at > self._written_at + _HISTORY_S:
                self._written_at = account.at
                _replace(self._home.history, _HistoryFile(list(self.points)))


def _replace(path: Path, content: Any) -> None:
    files.replace(path, json.dumps(content, default=plain), sync=False, private=True)
