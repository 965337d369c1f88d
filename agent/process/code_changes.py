"""Notices when a file that the workers have imported changes on disk."""

import asyncio
import itertools
import time
from collections.abc import Mapping

from elasticd.agent.aio import run_in_thread
from elasticd.agent.runtime.preload.origins import file_fingerprint

_MAX_FILES = 30_000
_CHECK_TIMEOUT_S = 10.0
# A check begins while the old workers are stopping, and serves a restart that follows at once.
_RESULT_TTL_S = 0.5


class CodeChangeDetector:
    def __init__(self) -> None:
        self._fingerprints: dict[str, int] = {}
        self._job_files: set[str] = set()
        self._changed: set[str] = set()
        self._check_task: asyncio.Task[bool] | None = None
        self._checked_at = 0.0

    @property
    def changed_paths(self) -> list[str]:
        """The files and site folders that have changed, with the job's own files first."""
        return sorted(self._changed, key=lambda p: (p not in self._job_files, p.endswith("/"), p))

    @property
    def changed_files(self) -> list[str]:
        return [path for path in self.changed_paths if not path.endswith("/")]

    def watch(self, stamps: Mapping[str, int], is_job_code: bool = False) -> None:
        """The first stamp of a file counts: some process may hold that version."""
        for path, value in itertools.islice(
            stamps.items(), max(0, _MAX_FILES - len(self._fingerprints))
        ):
            self._fingerprints.setdefault(path, value)
            if is_job_code:
                self._job_files.add(path)

    def start_check(self) -> asyncio.Task[bool]:
        check = self._check_task
        if check is None or (check.done() and time.monotonic() > self._checked_at + _RESULT_TTL_S):
            self._check_task = check = asyncio.create_task(self._compare_fingerprints())
        return check

    async def check(self) -> bool:
        """Brings `paths` up to date. Returns False if the file system did not answer."""
        return await asyncio.shield(self.start_check())

    def invalidate(self) -> None:
        """Makes the next check look at the files again."""
        self._check_task = None

    def clear_changes(self) -> None:
        """Forgets the changes, since new workers are about to import the files as they are."""
        self._changed.clear()

    async def _compare_fingerprints(self) -> bool:
        known = dict(self._fingerprints)

        def new_stamps() -> dict[str, int]:
            return {
                path: now for path, old in known.items() if (now := file_fingerprint(path)) != old
            }

        try:
            changed = (
                await run_in_thread(new_stamps, _CHECK_TIMEOUT_S, "checking the code")
                if known
                else {}
            )
        except TimeoutError:
            return False
        finally:
            self._checked_at = time.monotonic()
        self._fingerprints.update(changed)
        # An own file that has gone was generated, and its maker has cleaned up.
        self._changed.update(
            path for path, now in changed.items() if now or path not in self._job_files
        )
        return True
