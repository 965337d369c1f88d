"""Carries one output stream of one process to its files and the console, in a thread."""

import contextlib
import fcntl
import logging
import os
import select
import termios
import threading
import tty
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 16
_TAIL_BYTES = 4096
# How long an unfinished line waits for its end, so that two ranks do not mix within one.
_LINE_MS = 50


class CappedFile:
    """At half its cap, the file becomes NAME.1 and starts again: the newest lines are kept."""

    _warned: set[int | None] = set()  # noqa: RUF012 - one warning a cause, not one a file

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._half = max(1, max_bytes // 2)
        self._lock = threading.Lock()
        self._fd: int | None = None
        self._size = 0

    def write(self, data: bytes) -> None:
        with self._lock:
            try:
                self._write(data)
            except OSError as error:
                if error.errno not in self._warned:
                    self._warned.add(error.errno)
                    log.warning("cannot write %s (%s): logs have gaps", self._path, error.strerror)

    def close(self) -> None:
        with self._lock:
            self._close()

    def _write(self, data: bytes) -> None:
        while True:
            if self._fd is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                self._size = os.fstat(self._fd).st_size
            if not data:
                return
            if self._size >= self._half:
                self._close()
                self._path.replace(f"{self._path}.1")
                continue
            written = os.write(self._fd, data[: self._half - self._size])
            self._size += written
            data = data[written:]

    def _close(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.close(self._fd)
            self._fd = None


@dataclass(frozen=True)
class Route:
    """Where a stream goes."""

    files: Sequence[CappedFile] = ()
    show: Callable[[bytes], None] | None = None
    prefix: bytes = b""
    # Lines with any of the needles are copied here.
    filtered: CappedFile | None = None
    needles: Sequence[bytes] = ()
    terminal_fd: int | None = None  # the process should see a terminal like this one
    scan: Callable[[bytes], None] | None = None  # gets whole lines, in the thread


class Output:
    def __init__(self, route: Route) -> None:
        self._route = route
        self._fd, self.write_fd = _open(route.terminal_fd)
        self._next_route = route
        self._tail = b""
        self._at_line_start = True
        self.ended = threading.Event()
        threading.Thread(target=self._pump, name="output", daemon=True).start()

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    def reroute(self, route: Route) -> None:
        """From the next output on."""
        self._next_route = route

    def log_only(self, text: str) -> None:
        """Adds to the files, but not to the console. May block."""
        for file in self._next_route.files:
            file.write(text.encode(errors="replace"))
            file.close()

    def _pump(self) -> None:
        self.log_only("")  # a silent stream still has its file
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        unfinished = b""
        while True:
            if not poller.poll(_LINE_MS if unfinished else None):
                self._show(unfinished)
                unfinished = b""
                continue
            try:
                data = os.read(self._fd, _CHUNK_BYTES)
            except OSError:  # how a pseudo-terminal ends
                data = b""
            if not data:
                break
            if self._route is not self._next_route:
                self._close_files()
                self._route = self._next_route
            self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            for file in self._route.files:
                file.write(data)
            data = unfinished + data
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            end = len(data) if len(data) - end >= _CHUNK_BYTES else end
            self._show(data[:end])
            unfinished = data[end:]
        self._show(unfinished)
        os.close(self._fd)
        self._close_files()
        self.ended.set()

    def _close_files(self) -> None:
        for file in filter(None, (*self._route.files, self._route.filtered)):
            file.close()

    def _show(self, data: bytes) -> None:
        route = self._route
        if data and route.scan:
            route.scan(data)
        if not data or route.show is None:
            return
        if route.prefix:
            lines = data.splitlines(keepends=True)
            prefixed = [route.prefix + line for line in lines]
            if route.filtered:
                pairs = zip(lines, prefixed, strict=True)
                wanted = [shown for line, shown in pairs if any(n in line for n in route.needles)]
                route.filtered.write(b"".join(wanted))
            if not self._at_line_start:
                prefixed[0] = lines[0]
            self._at_line_start = data.endswith((b"\n", b"\r"))
            data = b"".join(prefixed)
        route.show(data)


def _open(terminal_fd: int | None) -> tuple[int, int]:
    if terminal_fd is not None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(terminal_fd, termios.TIOCGWINSZ, bytes(8))
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, size)
            return ours, theirs
    return os.pipe()
