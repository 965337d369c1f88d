"""The agent's stdout or stderr, behind a bounded buffer so that a slow reader stalls nobody."""

import os
import select
import threading
from collections import deque

_LIMIT_BYTES = 4 << 20
_RESERVE_BYTES = 1 << 20  # for the agent's own words
_PATIENCE_S = 1.0


class Console:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._chunks: deque[bytes] = deque()
        self._bytes = 0
        self._dropped = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_forever, name="console", daemon=True).start()

    def relay(self, data: bytes) -> None:
        """A worker's output. A reader that keeps up gets all of it; a slow one is skipped ahead."""
        with self._changed:
            if self._bytes > _LIMIT_BYTES and not self._dropped:
                self._changed.wait_for(self._has_room, _PATIENCE_S)
            if (self._dropped or self._bytes > _LIMIT_BYTES) and not self._has_room():
                self._dropped += len(data)
            else:
                self._own_up()
                self._append(data)

    def say(self, text: str) -> None:
        """Never waits."""
        with self._changed:
            if self._bytes < _LIMIT_BYTES + _RESERVE_BYTES:
                self._append(text.encode(errors="replace"))

    def flush(self, timeout_s: float) -> None:
        with self._changed:
            self._own_up()
            self._changed.wait_for(lambda: not self._bytes, timeout_s)

    def _has_room(self) -> bool:
        return self._bytes <= _LIMIT_BYTES // 2

    def _own_up(self) -> None:
        if self._dropped:
            notice = f"\nelasticd: the console is slow: {self._dropped} bytes went to the logs only"
            self._append(notice.encode() + b"\n")
            self._dropped = 0

    def _append(self, data: bytes) -> None:
        self._chunks.append(data)
        self._bytes += len(data)
        self._changed.notify_all()

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                data = self._chunks.popleft()
            self._write(data)
            with self._changed:
                self._bytes -= len(data)
                self._changed.notify_all()

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self.fd, data) :]
            except BlockingIOError:
                select.select([], [self.fd], [])
            except OSError:
                return  # nobody is reading any more, which is no reason to stop training
