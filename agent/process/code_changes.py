"""Detects changes on disk to the files that the workers have imported."""

import asyncio
import itertools
import os
import time
from collections.abc import Mapping

from elasticd.agent.aio import run_in_thread
from elasticd.agent.runtime.preload.origins import file_fingerprint

_MAX_FILES = 30_000
_CHECK_TIMEOUT_S = 10.0
# A check starts while the old workers are stopping. A restart that follows within this time uses
# its result.
_RESULT_TTL_S = 0.5


class CodeChangeDetector:
    """Watches files, and site directories, whose listing changes when a package is installed."""

    def __init__(self) -> None:
        self._fingerprints: dict[str, int] = {}
        self._job_files: set[str] = set()
        self._changed_files: set[str] = set()
        self._changed_site_dirs: set[str] = set()
        self._check_task: asyncio.Task[bool] | None = None
        self._checked_at = 0.0

    @property
    def changed_paths(self) -> list[str]:
        """The changed files, followed by the changed site directories."""
        return [*self.changed_files, *sorted(self._changed_site_dirs)]

    @property
    def changed_files(self) -> list[str]:
        """The changed files, the job's own first."""
        return sorted(self._changed_files, key=lambda path: (path not in self._job_files, path))

    def watch(self, fingerprints: Mapping[str, int], is_job_code: bool = False) -> None:
        """Watches these paths. A known one keeps its fingerprint, as a worker may run that code."""
        room = max(0, _MAX_FILES - len(self._fingerprints))
        for path, fingerprint in itertools.islice(fingerprints.items(), room):
            self._fingerprints.setdefault(path, fingerprint)
            if is_job_code:
                self._job_files.add(path)

    def start_check(self) -> asyncio.Task[bool]:
        """Starts a check, unless one is running or has just ended. Returns its task."""
        check = self._check_task
        if check is None or (check.done() and time.monotonic() > self._checked_at + _RESULT_TTL_S):
            self._check_task = check = asyncio.create_task(self._compare_fingerprints())
        return check

    async def check(self) -> bool:
        """Updates `changed_paths`. Returns False if the file system did not answer in time."""
        return await asyncio.shield(self.start_check())

    def invalidate(self) -> None:
        """Makes the next check read the files again, however recent the last one is."""
        self._check_task = None

    def clear_changes(self) -> None:
        """Forgets the changes, because new workers are about to import the current files."""
        self._changed_files.clear()
        self._changed_site_dirs.clear()

    async def _compare_fingerprints(self) -> bool:
        known = dict(self._fingerprints)
        changed: dict[str, int] = {}
        directories: set[str] = set()
        try:
            if known:
                changed, directories = await run_in_thread(
                    lambda: _find_changes(known), _CHECK_TIMEOUT_S, "checking the job's code"
                )
        except TimeoutError:
            return False
        finally:
            self._checked_at = time.monotonic()
        self._fingerprints.update(changed)
        for path, fingerprint in changed.items():
            if path in self._job_files:
                # A job file that no longer exists was temporary, generated code.
                if fingerprint:
                    self._changed_files.add(path)
            elif path in directories:
                self._changed_site_dirs.add(path)
            else:
                self._changed_files.add(path)
        return True


def _find_changes(known: Mapping[str, int]) -> tuple[dict[str, int], set[str]]:
    """Returns the new fingerprints of the changed paths, and the directories among them. Blocks."""
    current = {path: file_fingerprint(path) for path in known}
    changed = {path: value for path, value in current.items() if value != known[path]}
    return changed, set(filter(os.path.isdir, changed))
