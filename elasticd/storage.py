"""Writes the journal and the job's record from a thread, so that a bad disk stalls nothing."""

import asyncio
import functools
import json
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from elasticd import journal
from elasticd.agent import files
from elasticd.agent.cluster.codec import plain
from elasticd.agent.core.actions import Memory
from elasticd.agent.core.roster import MAX_NODES
from elasticd.errors import UsageError
from elasticd.state_dir import StateDir

log = logging.getLogger(__name__)

KEPT_ENTRIES = 10_000
_MAX_UNWRITTEN = 2 * MAX_NODES  # all nodes can be lost at once


@dataclass(frozen=True)
class JobFile:
    rendezvous: str = ""  # the memory holds only for a job that meets in the same way
    peer_port: int = 0
    memory: Memory = field(default_factory=Memory)
    finished: str = ""  # the digest of a service's job that has succeeded or failed
    format: Literal[1] = 1


_JOB_FILE = TypeAdapter(JobFile)


def load_job(state_dir: StateDir) -> JobFile:
    try:
        return _JOB_FILE.validate_python(json.loads(state_dir.job.read_bytes()))
    except FileNotFoundError:
        return JobFile()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "damaged, or from a later release"
        raise UsageError(
            f"cannot read {state_dir.job} ({cause}): delete it to start with a fresh restart "
            "budget, which leaves the checkpoints as they are"
        ) from None


def quarantined(homes: Sequence[StateDir]) -> list[str]:
    """Takes the most recently used first. The last job that had a node has the last word on it."""
    is_out: dict[str, bool] = {}
    for home in reversed(homes):
        record = load_job(home).memory.record
        is_out |= {m.peer.name: bool(m.quarantine) for m in record.members} if record else {}
    return sorted(filter(is_out.get, is_out))


def save_job(state_dir: StateDir, job: JobFile) -> None:
    files.replace(state_dir.job, json.dumps(job, default=plain), private=True)
    files.sync_folder(state_dir.path)


class Storage:
    def __init__(self, state_dir: StateDir) -> None:
        self._state_dir = state_dir
        self.entries = deque(journal.read(state_dir.journal), maxlen=KEPT_ENTRIES)
        self._unwritten: deque[journal.Entry] = deque(maxlen=_MAX_UNWRITTEN)
        self._job: JobFile | None = None
        self._job_written: Future[None] = Future()
        self._due = self._writing = False
        self._failing: set[Path] = set()
        self._changed = threading.Condition()
        threading.Thread(target=self._write_forever, name="storage", daemon=True).start()

    def add(self, entry: journal.Entry) -> None:
        self.entries.append(entry)
        with self._changed:
            self._unwritten.append(entry)
            self._wake()

    def set_job(self, job: JobFile) -> asyncio.Future[None]:
        """The result is done once the job is on disk. It raises OSError if the write failed."""
        with self._changed:
            self._job = job
            self._wake()
            return asyncio.shield(asyncio.wrap_future(self._job_written))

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
                job, written, self._job_written = self._job, self._job_written, Future()
            # The journal comes first, because the job's file says that its entries are written.
            self._try(self._write_entries, self._state_dir.journal)
            error = None
            if job is not None and job is not saved:
                save = functools.partial(save_job, self._state_dir, job)
                error = self._try(save, self._state_dir.job)
                saved = None if error else job
            if error:
                written.set_exception(error)
            else:
                written.set_result(None)

    def _try(self, write: Callable[[], None], path: Path) -> OSError | None:
        """Returns the write's error. Only the first of a series is logged."""
        try:
            write()
        except OSError as error:
            if path not in self._failing:
                log.warning("cannot write %s (%s): check that disk", path, error.strerror)
            self._failing.add(path)
            return error
        self._failing.discard(path)
        return None

    def _write_entries(self) -> None:
        """An entry that cannot be written is tried again with the next one."""
        while self._unwritten:
            entry = self._unwritten[0]
            journal.append(self._state_dir.journal, entry)
            with self._changed:
                if self._unwritten[0] is entry:  # unless the bound has pushed it out
                    self._unwritten.popleft()
