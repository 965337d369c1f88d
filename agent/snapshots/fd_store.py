"""Keeps snapshots' memory beyond an engine's life. With systemd, it outlives a crash too."""

import os
from collections.abc import Callable

# Called with a name and its descriptor, or with None once that is no longer to be kept.
FdStoreCallback = Callable[[str, int | None], None]


class FdStore:
    def __init__(self, inherited: dict[str, int], keep: FdStoreCallback) -> None:
        self._fds = inherited
        self._notify = keep
        self._prefix = ""

    def select_job(self, job: str) -> None:
        """Gives up what any other job has left."""
        self._prefix = f"{job}-"
        for name in [name for name in self._fds if not name.startswith(self._prefix)]:
            self._close_entry(name)

    def descriptors(self) -> dict[str, int]:
        """The descriptors stay the depot's."""
        return {name.removeprefix(self._prefix): fd for name, fd in self._fds.items()}

    def add(self, name: str, fd: int) -> None:
        self._fds[self._prefix + name] = os.dup(fd)
        self._notify(self._prefix + name, fd)

    def remove(self, name: str) -> None:
        self._close_entry(self._prefix + name)

    def _close_entry(self, name: str) -> None:
        if (fd := self._fds.pop(name, None)) is not None:
            self._notify(name, None)
            os.close(fd)
