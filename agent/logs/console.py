"""The agent's stdout or stderr, behind a bounded buffer so that a slow reader stalls nobody."""

import os
import select
import threading
from collections import deque

_LIMIT_BYTES = 4 << 20
_RESERVE_BYTES = 1 << 20  # for the agent's own words
_DRAIN_TIMEOUT_S = 1.0


class Console:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._chunks: deque[bytes] = deque()
        self._buffered_bytes = 0
        self._dropped_bytes = 0
        self._condition = threading.Condition()
        threading.Thread(target=self._write_loop, name="console", daemon=True).start()

    def write_worker_output(self, data: bytes) -> None:
        """A worker's output. A reader that keeps up gets all of it; a slow one is skipped ahead."""
        with self._condition:
            if self._buffered_bytes > _LIMIT_BYTES and not self._dropped_bytes:
                self._condition.wait_for(self._has_room, _DRAIN_TIMEOUT_S)
            if (
                self._dropped_bytes or self._buffered_bytes > _LIMIT_BYTES
            ) and not self._has_room():
                self._dropped_bytes += len(data)
            else:
                self._report_dropped()
                self._append(data)

    def write_agent_message(self, text: str) -> None:
        """Never waits."""
        with self._condition:
            if self._buffered_bytes < _LIMIT_BYTES + _RESERVE_BYTES:
                self._append(text.encode(errors="replace"))

    def flush(self, timeout_s: float) -> None:
        with self._condition:
            self._report_dropped()
            self._condition.wait_for(lambda: not self._buffered_bytes, timeout_s)

    def _has_room(self) -> bool:
        return self._buffered_bytes <= _LIMIT_BYTES // 2

    def _report_dropped(self) -> None:
        if self._dropped_bytes:
            notice = f"\nelasticd: the console is slow: {self._dropped_bytes} bytes went to the logs only"
            self._append(notice.encode() + b"\n")
            self._dropped_bytes = 0

    def _append(self, data: bytes) -> None:
        self._chunks.append(data)
        self._buffered_bytes += len(data)
        self._condition.notify_all()

    def _write_loop(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._chunks)
                data = self._chunks.popleft()
            self._write(data)
            with self._condition:
                self._buffered_bytes -= len(data)
                self._condition.notify_all()

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self.fd, data) :]
            except BlockingIOError:
                select.select([], [self.fd], [])
            except OSError:
                return  # nobody is reading any more, which is no reason to stop training
