"""Notices when a file that the workers have imported changes on disk."""

import asyncio
import itertools
import time
from collections.abc import Mapping

from elasticd.agent.guest.origins import stamp
from elasticd.agent.offload import in_thread

_MAX_FILES = 30_000
_CHECK_S = 10.0
# A check begins while the old workers are stopping, and serves a restart that follows at once.
_VALID_S = 0.5


class CodeChanges:
    def __init__(self) -> None:
        self._stamps: dict[str, int] = {}
        self._own: set[str] = set()
        self._changed: set[str] = set()
        self._check: asyncio.Task[bool] | None = None
        self._checked_at = 0.0

    @property
    def paths(self) -> list[str]:
        """The files and site folders that have changed, with the job's own files first."""
        return sorted(self._changed, key=lambda p: (p not in self._own, p.endswith("/"), p))

    @property
    def files(self) -> list[str]:
        return [path for path in self.paths if not path.endswith("/")]

    def watch(self, stamps: Mapping[str, int], are_own: bool = False) -> None:
        """The first stamp of a file counts: some process may hold that version."""
        for path, value in itertools.islice(stamps.items(), max(0, _MAX_FILES - len(self._stamps))):
            self._stamps.setdefault(path, value)
            if are_own:
                self._own.add(path)

    def begin_check(self) -> asyncio.Task[bool]:
        check = self._check
        if check is None or (check.done() and time.monotonic() > self._checked_at + _VALID_S):
            self._check = check = asyncio.create_task(self._compare())
        return check

    async def check(self) -> bool:
        """Brings `paths` up to date. Returns False if the file system did not answer."""
        return await asyncio.shield(self.begin_check())

    def expire(self) -> None:
        """Makes the next check look at the files again."""
        self._check = None

    def accept(self) -> None:
        """Forgets the changes, since new workers are about to import the files as they are."""
        self._changed.clear()

    async def _compare(self) -> bool:
        known = dict(self._stamps)

        def new_stamps() -> dict[str, int]:
            return {path: now for path, old in known.items() if (now := stamp(path)) != old}

        try:
            changed = await in_thread(new_stamps, _CHECK_S, "checking the code") if known else {}
        except TimeoutError:
            return False
        finally:
            self._checked_at = time.monotonic()
        self._stamps.update(changed)
        # An own file that has gone was generated, and its maker has cleaned up.
        self._changed.update(path for path, now in changed.items() if now or path not in self._own)
        return True
