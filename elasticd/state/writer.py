import asyncio
import functools
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from elasticd.agent.core.controller.node_tracker import MAX_NODES
from elasticd.state import journal
from elasticd.state.directory import StateDir
from elasticd.state.job_file import (
    JobFile,
    save_job,
)

log = logging.getLogger(__name__)
MAX_CACHED_ENTRIES = 10_000
_MAX_UNWRITTEN = 2 * MAX_NODES  # all nodes can be lost at once


class StateWriter:
    def __init__(self, state_dir: StateDir) -> None:
        self._state_dir = state_dir
        self.entries = deque(journal.read(state_dir.journal), maxlen=MAX_CACHED_ENTRIES)
        self._unwritten: deque[journal.JournalEntry] = deque(maxlen=_MAX_UNWRITTEN)
        self._job: JobFile | None = None
        self._job_written: Future[None] = Future()
        self._is_write_due = self._is_writing = False
        self._failing_paths: set[Path] = set()
        self._changed = threading.Condition()
        threading.Thread(target=self._write_loop, name="storage", daemon=True).start()

    def append_entry(self, entry: journal.JournalEntry) -> None:
        self.entries.append(entry)
        with self._changed:
            self._unwritten.append(entry)
            self._request_write()

    def write_job(self, job: JobFile) -> asyncio.Future[None]:
        """The result is done once the job is on disk. It raises OSError if the write failed."""
        with self._changed:
            self._job = job
            self._request_write()
            return asyncio.shield(asyncio.wrap_future(self._job_written))

    def flush(self, timeout_s: float) -> None:
        with self._changed:
            self._request_write()
            self._changed.wait_for(lambda: not (self._is_write_due or self._is_writing), timeout_s)

    def _request_write(self) -> None:
        self._is_write_due = True
        self._changed.notify_all()

    def _write_loop(self) -> None:
        saved = None
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._is_write_due)
                self._is_write_due, self._is_writing = False, True
                job, written, self._job_written = self._job, self._job_written, Future()
            # The journal comes first, because the job's file says that its entries are written.
            self._try_write(self._write_entries, self._state_dir.journal)
            error = None
            if job is not None and job is not saved:
                save = functools.partial(save_job, self._state_dir, job)
                error = self._try_write(save, self._state_dir.job)
                saved = None if error else job
            if error:
                written.set_exception(error)
            else:
                written.set_result(None)

    def _try_write(self, write: Callable[[], None], path: Path) -> OSError | None:
        """Returns the write's error. Only the first of a series is logged."""
        try:
            write()
        except OSError as error:
            if path not in self._failing_paths:
                log.warning("cannot write %s (%s): check that disk", path, error.strerror)
            self._failing_paths.add(path)
            return error
        self._failing_paths.discard(path)
        return None

    def _write_entries(self) -> None:
        """An entry that cannot be written is tried again with the next one."""
        while self._unwritten:
            entry = self._unwritten[0]
            journal.append(self._state_dir.journal, entry)
            with self._changed:
                if self._unwritten[0] is entry:  # unless the bound has pushed it out
                    self._unwritten.popleft()
