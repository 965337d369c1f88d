"""Follows the kernel's log from now on. A pipe with one message a line does as well."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

_LINE_PREFIX = re.compile(rb"(\d+),\d+,\d+,[^;]*;")
_MAX_READS_PER_CALL = 200
_MAX_LINE_BYTES = 8192


class KernelLog:
    def __init__(self, path: Path, on_line: Callable[[str], None]) -> None:
        self._on_line = on_line
        self._partial_line = b""
        self._fd: int | None = None
        with contextlib.suppress(OSError):
            # With a writer of its own, a pipe does not end when another's has gone.
            self._fd = os.open(path, (os.O_RDWR if path.is_fifo() else os.O_RDONLY) | os.O_NONBLOCK)
            with contextlib.suppress(OSError):
                os.lseek(self._fd, 0, os.SEEK_END)
            try:
                asyncio.get_running_loop().add_reader(self._fd, self.read)
            except OSError:  # a plain file
                self.close()

    @property
    def is_readable(self) -> bool:
        return self._fd is not None

    def read(self) -> None:
        for _ in range(_MAX_READS_PER_CALL):
            if self._fd is None:
                return
            try:
                data = os.read(self._fd, _MAX_LINE_BYTES)
            except BrokenPipeError:  # records were overwritten
                continue
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self.close()
            *lines, self._partial_line = (self._partial_line[-_MAX_LINE_BYTES:] + data).split(b"\n")
            for line in lines:
                record = _LINE_PREFIX.match(line)
                # Any program can write to the log, but only the kernel as facility 0.
                if not line.startswith(b" ") and (record is None or int(record[1]) < 8):
                    text = line[record.end() if record else 0 :].decode(errors="replace")
                    self._on_line(text.replace("\\x0a", " ")[:500])

    def close(self) -> None:
        if self._fd is not None:
            asyncio.get_running_loop().remove_reader(self._fd)
            os.close(self._fd)
        self._fd = None
