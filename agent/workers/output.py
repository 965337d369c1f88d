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

from elasticd.agent.workers.capped_file import CappedFile

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 16
_TAIL_BYTES = 4096
# How long an unfinished line waits for its end, so that two ranks do not mix within one.
_LINE_MS = 50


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
    scan: Callable[[bytes], None] | None = None  # in the thread; by lines, unless one is slow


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
