"""Tells which of a script's `fit` calls has saved a checkpoint.

The run's first call leaves its checkpoints as Lightning writes them, so it may move to another
place in the script. Later calls, and calls in a loop, add their id.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from elasticd.agent import files
from elasticd.agent.runtime.ipc.profile import ProfileSettings, ResumePoint
from elasticd.trainer.frameworks.call_site import TrainingCall

CALL_KEY = "elasticd_fit_call"

_calls_in_process: dict[int, TrainingCall] = {}  # by id, in the order in which they began


def run_directory() -> Path:
    """Returns a directory that belongs to this run. It may not exist yet."""
    profile = ProfileSettings.from_environment()
    assert profile is not None
    return Path(profile.snapshot_dir, ResumePoint.from_environment().snapshot_series)


class _FitRecord(msgspec.Struct):
    """What the run's calls have done so far, in all generations."""

    finished: list[int] = []  # the ids of the first call, and of the later ones outside a loop
    # The call outside a loop that has saved and not finished, and a digest of its hyperparameters.
    unfinished: int | None = None
    unfinished_settings: str = ""


class FitCall:
    """Knows a call by its place in the script, because a restart may skip the finished calls."""

    def __init__(self, hyperparameters: Mapping[str, object], is_rank_zero: bool) -> None:
        self._call = call = TrainingCall.from_stack(hyperparameters)
        description = f"{call.site} {call.identity}" if call.may_repeat else call.site
        self._id = zlib.crc32(description.encode())
        while self._id in _calls_in_process:
            self._id += 1
        _calls_in_process[self._id] = call
        self._path = run_directory() / "fit-calls.json" if is_rank_zero else None
        self._record = _FitRecord()
        if self._path:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                self._record = msgspec.json.decode(self._path.read_bytes(), type=_FitRecord)
        is_first_of_run = self._record.finished[:1] in ([], [self._id])
        self._is_first = is_first_of_run and len(_calls_in_process) == 1

    @property
    def has_moved(self) -> bool:
        """Whether the script makes this call in place of one that has saved and not finished."""
        record = self._record
        is_new = not self._call.may_repeat and self._id not in record.finished
        return is_new and record.unfinished not in (None, *_calls_in_process)

    def has_saved(self, saved_id: object) -> bool:
        """Returns whether a checkpoint with this value of `CALL_KEY` belongs to the call."""
        if saved_id is not None:
            return saved_id == self._id
        is_other = self.has_moved and self._record.unfinished_settings != self._call.identity
        return self._is_first and not is_other

    def record_save(self, checkpoint: dict[str, object]) -> None:
        if self._call.may_repeat or not self._is_first:
            checkpoint[CALL_KEY] = self._id
        if not (self._call.may_repeat or self._id in self._record.finished):
            earlier = [each for each in self._list_calls() if each != self._id]
            self._write(_FitRecord(earlier, self._id, self._call.identity))

    def record_finish(self) -> None:
        if self._id not in self._record.finished and self._id in (ids := self._list_calls()):
            self._write(_FitRecord(ids))

    def _list_calls(self) -> list[int]:
        """Includes the earlier calls that raised an error, because the script has gone on."""
        first = self._record.finished or list(_calls_in_process)[:1]
        later = [each for each, call in _calls_in_process.items() if not call.may_repeat]
        return list(dict.fromkeys(first + later))

    def _write(self, record: _FitRecord) -> None:
        if self._path and record != self._record:
            self._record = record
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                files.write_atomically(self._path, msgspec.json.encode(record).decode())
