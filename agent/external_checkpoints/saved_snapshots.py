"""Finds and deletes the snapshots that the agents have written beside a trainer's checkpoints.

A snapshot on disk is `SERIES/CALL/step-N`, where CALL names a training call of the script. Workers
restore only from the series that they are given, so a new series abandons all earlier snapshots,
also those in memory. All methods block.
"""

import contextlib
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class SavedSnapshot:
    path: Path
    step: int
    saved_at: float  # Unix time

    @property
    def series(self) -> str:
        return self.path.parents[1].name


def new_series() -> str:
    return secrets.token_hex(4)


class SavedSnapshots:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def list(self, series: str = "*") -> list[SavedSnapshot]:
        """Returns the snapshots of one series or of all, in the order in which they were saved."""
        found = []
        for path in self._directory.glob(f"{series}/*/step-*") if series else ():
            step = path.name.removeprefix("step-")
            with contextlib.suppress(FileNotFoundError):  # a newer one is replacing it
                if step.isdecimal():
                    found.append((path.stat().st_mtime_ns, int(step), path))
        return [SavedSnapshot(path, step, time_ns / 1e9) for time_ns, step, path in sorted(found)]

    def newest(self, series: str = "*") -> SavedSnapshot | None:
        return next(reversed(self.list(series)), None)

    def remove_other_series(self, series: str) -> None:
        for path in self._directory.glob("*"):
            if path.name != series:
                shutil.rmtree(path, ignore_errors=True)

    def remove_all(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
