"""Writes to the agent's stdout or stderr through a bounded buffer, in a thread.

A slow reader therefore stalls neither the workers nor the agent.
"""

import os
import select
import threading
from collections import deque

_LIMIT_BYTES = 4 << 20
_RESERVE_BYTES = 1 << 20  # extra room for the agent's own messages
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
        """Queues output. If the buffer stays full, drops output until it is half empty."""
        with self._condition:
            if self._buffered_bytes > _LIMIT_BYTES and not self._dropped_bytes:
                self._condition.wait_for(self._has_room, _DRAIN_TIMEOUT_S)
            is_overflowing = self._dropped_bytes > 0 or self._buffered_bytes > _LIMIT_BYTES
            if is_overflowing and not self._has_room():
                self._dropped_bytes += len(data)
            else:
                self._report_dropped()
                self._append(data)

    def write_agent_message(self, text: str) -> None:
        """Queues a message without waiting, or drops it if the reserve is full too."""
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
            notice = f"the console is slow: {self._dropped_bytes} bytes went to the logs only"
            self._append(f"\nelasticd: {notice}\n".encode())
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
                return  # a closed console must not stop training
