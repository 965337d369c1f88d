"""Follows new messages in /dev/kmsg, or in a named pipe that has one message on each line."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

# The first number is the syslog priority: 8 times the facility, plus the level.
_LINE_PREFIX = re.compile(rb"(\d+),\d+,\d+,[^;]*;")
_MAX_READS_PER_CALL = 200
_MAX_LINE_BYTES = 8192
_MAX_MESSAGE_CHARS = 500


class KernelLog:
    def __init__(self, path: Path, on_line: Callable[[str], None]) -> None:
        self._on_line = on_line
        self._partial_line = b""
        self._fd: int | None = None
        with contextlib.suppress(OSError):
            # Open a pipe for writing too, so that it does not end when its last writer exits.
            access = os.O_RDWR if path.is_fifo() else os.O_RDONLY
            self._fd = os.open(path, access | os.O_NONBLOCK)
            with contextlib.suppress(OSError):
                os.lseek(self._fd, 0, os.SEEK_END)
            try:
                asyncio.get_running_loop().add_reader(self._fd, self.read)
            except OSError:  # a regular file cannot be polled
                self.close()

    @property
    def is_readable(self) -> bool:
        return self._fd is not None

    def read(self) -> None:
        """Passes the messages that have arrived to `on_line`, without blocking."""
        for _ in range(_MAX_READS_PER_CALL):
            if self._fd is None:
                return
            try:
                data = os.read(self._fd, _MAX_LINE_BYTES)
            except BrokenPipeError:  # the kernel has overwritten unread messages
                continue
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self.close()
            *lines, self._partial_line = (self._partial_line[-_MAX_LINE_BYTES:] + data).split(b"\n")
            for line in lines:
                self._handle_line(line)

    def close(self) -> None:
        if self._fd is not None:
            asyncio.get_running_loop().remove_reader(self._fd)
            os.close(self._fd)
        self._fd = None

    def _handle_line(self, line: bytes) -> None:
        if line.startswith(b" "):  # a KEY=value line that continues the previous message
            return
        if prefix := _LINE_PREFIX.match(line):
            # Programs can write to the log too, but only the kernel can use facility 0.
            if int(prefix[1]) >= 8:
                return
            line = line[prefix.end() :]
        text = line.decode(errors="replace").replace("\\x0a", " ")
        self._on_line(text[:_MAX_MESSAGE_CHARS])
