"""Writes the journal and the job's record from a thread, so that a bad disk stalls nothing."""

import json
import logging
import os
import threading
from collections import deque
from dataclasses import asdict, dataclass
from typing import Literal

from pydantic import TypeAdapter

from elasticd import journal
from elasticd.agent.core.job import Job
from elasticd.errors import UsageError
from elasticd.state_dir import StateDir

log = logging.getLogger(__name__)

KEPT_ENTRIES = 10_000
_MAX_UNWRITTEN = 1_000


@dataclass(frozen=True)
class _JobFile:
    format: Literal[1]
    job: Job


_JOB_FILE = TypeAdapter(_JobFile)


def load_job(state_dir: StateDir) -> Job | None:
    try:
        return _JOB_FILE.validate_python(json.loads(state_dir.job.read_bytes())).job
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "damaged, or from a later release"
        raise UsageError(
            f"cannot read {state_dir.job} ({cause}): delete it to start with a fresh restart "
            "budget, which leaves the checkpoints as they are"
        ) from None


def save_job(state_dir: StateDir, job: Job) -> None:
    temporary = state_dir.job.with_suffix(".tmp")
    with temporary.open("wb") as file:
        # Not pydantic's JSON, which refuses the surrogates that stand for odd bytes in a path.
        file.write(json.dumps(asdict(_JobFile(1, job)), indent=1).encode())
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(state_dir.job)


class Storage:
    def __init__(self, state_dir: StateDir) -> None:
        self._state_dir = state_dir
        self.entries = deque(journal.read(state_dir.journal), maxlen=KEPT_ENTRIES)
        self._unwritten: deque[journal.Entry] = deque(maxlen=_MAX_UNWRITTEN)
        self._job: Job | None = None
        self._due = self._writing = self._failing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write_forever, name="storage", daemon=True).start()

    def add(self, entry: journal.Entry) -> None:
        self.entries.append(entry)
        with self._changed:
            self._unwritten.append(entry)
            self._wake()

    def set_job(self, job: Job) -> None:
        with self._changed:
            self._job = job
            self._wake()

    def flush(self, timeout_s: float) -> None:
        with self._changed:
            self._wake()
            self._changed.wait_for(lambda: not (self._due or self._writing), timeout_s)

    def _wake(self) -> None:
        self._due = True
        self._changed.notify_all()

    def _write_forever(self) -> None:
        saved = None
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._due)
                self._due, self._writing = False, True
                job = self._job
            try:
                if job is not None and job is not saved:
                    save_job(self._state_dir, job)
                    saved = job
                self._write_entries()
                self._failing = False
            except OSError as error:
                if not self._failing:
                    where = self._state_dir.path
                    log.warning("cannot write the journal in %s (%s)", where, error.strerror)
                self._failing = True

    def _write_entries(self) -> None:
        """An entry that cannot be written is tried again with the next one."""
        while self._unwritten:
            entry = self._unwritten[0]
            journal.append(self._state_dir.journal, entry)
            with self._changed:
                if self._unwritten[0] is entry:  # unless the bound has pushed it out
                    self._unwritten.popleft()
