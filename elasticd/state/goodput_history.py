"""Keeps the goodput account on disk, and a thinned-out history of the step time for the report."""

import contextlib
import json
import math
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from elasticd.agent import files
from elasticd.agent.core.model.goodput import GoodputStats
from elasticd.state.directory import StateDir


def summarize_time(account: GoodputStats) -> dict[str, Any]:
    return {
        "began_at": account.began_at,
        "doing": None if account.is_over else account.current.category,
        "steps_known": account.has_steps,
        "seconds": {category: round(spent_s, 3) for category, spent_s in account.seconds.items()},
    }


MAX_POINTS = 1024
_HISTORY_INTERVAL_S = 30.0

StepTimePoint = tuple[float, int, float]  # time, step, and the seconds that a step takes


class _GoodputFile(Struct, frozen=True):
    job_digest: str = field(name="job")
    goodput: GoodputStats = field(name="account")
    format: Literal[1] = 1


@dataclass(frozen=True)
class _StepTimesFile:
    points: list[StepTimePoint]
    format: Literal[1] = 1


def read_goodput(home: StateDir) -> tuple[str, GoodputStats] | None:
    """With the name of its job. A damaged one only costs the figures."""
    with contextlib.suppress(OSError, ValueError):
        stored = msgspec.convert(json.loads(home.goodput.read_bytes()), _GoodputFile)
        return stored.job_digest, stored.goodput
    return None


def read_step_times(home: StateDir) -> list[StepTimePoint]:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.convert(json.loads(home.history.read_bytes()), _StepTimesFile).points
    return []


class HistoryRecorder:
    def __init__(self, home: StateDir) -> None:
        self._state_dir = home
        self.points = read_step_times(home)
        self._history_written_at = -math.inf
        self._write_lock = threading.Lock()

    def add_sample(self, account: GoodputStats) -> None:
        if self.points and self.points[0][0] < account.began_at:  # they are an earlier job's
            self.points = [point for point in self.points if point[0] >= account.began_at]
        points, laps = self.points, account.current
        if laps.step is None or laps.step_s is None or (points and points[-1][1] == laps.step):
            return
        if (
            points
            and account.updated_at - points[-1][0]
            < (account.updated_at - points[0][0]) / MAX_POINTS
        ):
            return
        points.append((round(account.updated_at, 3), laps.step, round(laps.step_s, 6)))
        if len(points) > MAX_POINTS:  # the slower of each pair stays, so that no spike is lost
            pairs = zip(points[::2], points[1::2], strict=False)
            self.points = [max(pair, key=lambda point: point[2]) for pair in pairs]

    def write(self, job: str, account: GoodputStats, is_last: bool) -> None:
        """Blocks. A disk that is full has its warning from the journal."""
        with self._write_lock, contextlib.suppress(OSError):
            _write_json(self._state_dir.goodput, _GoodputFile(job, account))
            if is_last or account.updated_at > self._history_written_at + _HISTORY_INTERVAL_S:
                self._history_written_at = account.updated_at
                _write_json(self._state_dir.history, _StepTimesFile(list(self.points)))


def _write_json(path: Path, content: Any) -> None:
    files.write_atomically(path, json.dumps(msgspec.to_builtins(content)), sync=False, private=True)
