"""Stores the goodput statistics, and a downsampled history of step times for the report."""

import contextlib
import json
import threading
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct, field

from elasticd.agent import files
from elasticd.agent.core.model.goodput import GoodputStats
from elasticd.agent.core.status_document import TimeSection
from elasticd.state.directory import StateDir

MAX_POINTS = 1024
# The state directory may be on a file server that all nodes share, so writes are rare. A kill of
# the daemon loses the time since the last write, which is kept to a small share of the job's time.
_MIN_WRITE_INTERVAL_S = 5.0
_MAX_WRITE_INTERVAL_S = 60.0
_UNWRITTEN_SHARE = 0.05


class StepTimePoint(NamedTuple):
    time: float
    step: int
    step_s: float


class GoodputFile(Struct, frozen=True):
    """The contents of goodput.json."""

    job_digest: str = field(name="job")
    goodput: GoodputStats = field(name="account")
    format: Literal[1] = 1


class _StepTimesFile(Struct, frozen=True):
    """The contents of history.json."""

    points: list[StepTimePoint]
    format: Literal[1] = 1


def summarize_time(goodput: GoodputStats) -> TimeSection:
    return {
        "began_at": goodput.began_at,
        "doing": None if goodput.is_over else goodput.current.category,
        "steps_known": goodput.has_steps,
        "seconds": {category: round(spent_s, 3) for category, spent_s in goodput.seconds.items()},
    }


def read_goodput(state_dir: StateDir) -> GoodputFile | None:
    """Returns None if the file is missing or corrupt. Statistics never keep a job from starting."""
    with contextlib.suppress(OSError, ValueError):
        return msgspec.convert(json.loads(state_dir.goodput.read_bytes()), GoodputFile)
    return None


def read_step_times(state_dir: StateDir) -> list[StepTimePoint]:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.convert(json.loads(state_dir.history.read_bytes()), _StepTimesFile).points
    return []


class HistoryRecorder:
    """Keeps at most `MAX_POINTS` step times, spread over the job's entire duration."""

    def __init__(self, state_dir: StateDir) -> None:
        self._state_dir = state_dir
        self.points = read_step_times(state_dir)
        self._written: GoodputStats | None = None
        self._write_lock = threading.Lock()

    def add_sample(self, goodput: GoodputStats) -> None:
        if self.points and self.points[0].time < goodput.began_at:  # left by an earlier job
            self.points = [point for point in self.points if point.time >= goodput.began_at]
        points, current, now = self.points, goodput.current, goodput.updated_at
        if current.step is None or current.step_s is None:
            return
        if points:
            min_interval_s = (now - points[0].time) / MAX_POINTS
            if points[-1].step == current.step or now - points[-1].time < min_interval_s:
                return
        points.append(StepTimePoint(round(now, 3), current.step, round(current.step_s, 6)))
        if len(points) > MAX_POINTS:
            # Keep the slower point of each pair, so that spikes stay visible.
            pairs = zip(points[::2], points[1::2], strict=False)
            self.points = [max(pair, key=lambda point: point.step_s) for pair in pairs]

    def write(self, goodput_file: GoodputFile, is_last: bool) -> None:
        """Writes if that is due, and blocks meanwhile.

        Errors are ignored, since `StateWriter` warns of a bad disk.
        """
        with self._write_lock, contextlib.suppress(OSError):
            if is_last or _is_write_due(goodput_file.goodput, self._written):
                self._written = goodput_file.goodput
                _write_json(self._state_dir.goodput, goodput_file)
                _write_json(self._state_dir.history, _StepTimesFile(list(self.points)))


def _is_write_due(goodput: GoodputStats, written: GoodputStats | None) -> bool:
    if written is None or goodput.sort_key != written.sort_key:
        return True
    # A restarted daemon counts the time since the last write as paused, or else as lost.
    if (goodput.current.category == "paused") != (written.current.category == "paused"):
        return True
    share_s = (goodput.updated_at - goodput.began_at) * _UNWRITTEN_SHARE
    interval_s = min(max(share_s, _MIN_WRITE_INTERVAL_S), _MAX_WRITE_INTERVAL_S)
    return abs(goodput.updated_at - written.updated_at) >= interval_s


def _write_json(path: Path, content: Struct) -> None:
    files.write_atomically(path, json.dumps(msgspec.to_builtins(content)), sync=False, private=True)
