"""A log file with a size limit."""

import contextlib
import logging
import os
import threading
from pathlib import Path
from typing import ClassVar

from elasticd.agent import files

log = logging.getLogger(__name__)


class RotatingFile:
    """Keeps the newest output. At half of `max_bytes`, the file is renamed to NAME.1."""

    # Shared by all files, so that each cause is logged once.
    _warned_errnos: ClassVar[set[int | None]] = set()

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._rotate_at_bytes = max(1, max_bytes // 2)
        self._lock = threading.Lock()
        self._fd: int | None = None
        self._size = 0

    def write(self, data: bytes) -> None:
        with self._lock:
            try:
                self._write(data)
            except OSError as error:
                if error.errno not in self._warned_errnos:
                    self._warned_errnos.add(error.errno)
                    log.warning(
                        "cannot write %s (%s), so the logs will have gaps",
                        self._path,
                        error.strerror,
                    )

    def close(self) -> None:
        with self._lock:
            self._close()

    def _write(self, data: bytes) -> None:
        while True:
            if self._fd is None:
                files.make_private_dir(self._path.parent)
                self._fd = files.open_private(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                self._size = os.fstat(self._fd).st_size
            if not data:
                return
            if self._size >= self._rotate_at_bytes:
                self._close()
                self._path.replace(f"{self._path}.1")
                continue
            written = os.write(self._fd, data[: self._rotate_at_bytes - self._size])
            self._size += written
            data = data[written:]

    def _close(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.close(self._fd)
            self._fd = None
