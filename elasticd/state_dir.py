"""Where a daemon keeps its control socket, journal and logs."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_SOCKET = "control.sock"


@dataclass(frozen=True)
class StateDir:
    path: Path

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def job(self) -> Path:
        return self.path / "job.json"

    @property
    def goodput(self) -> Path:
        return self.path / "goodput.json"

    @property
    def history(self) -> Path:
        return self.path / "history.json"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def lock(self) -> int | None:
        """Returns the descriptor that holds the lock, or None if another daemon has it."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        fd = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        return fd

    def listen(self) -> socket.socket:
        """Only for the holder of the lock."""
        self.remove_socket()
        listener = socket.socket(socket.AF_UNIX)
        with self._socket_address() as address:
            listener.bind(address)
        os.chmod(self.path / _SOCKET, 0o600)  # nobody can connect before `listen`
        listener.listen()
        return listener

    def remove_socket(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / _SOCKET).unlink()

    def connect(self, timeout_s: float) -> socket.socket | None:
        """Returns None if no daemon is running here."""
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(timeout_s)
        try:
            with self._socket_address() as address:
                sock.connect(address)
        except OSError as error:
            sock.close()
            if isinstance(error, FileNotFoundError | NotADirectoryError | ConnectionRefusedError):
                return None
            raise
        return sock

    def is_live(self) -> bool:
        try:
            sock = self.connect(timeout_s=1)
        except OSError as error:
            return isinstance(error, BlockingIOError | TimeoutError)  # there, but too busy
        if sock:
            sock.close()
        return sock is not None

    def last_used(self) -> float:
        try:
            return self.journal.stat().st_mtime
        except OSError:
            return 0.0

    @contextlib.contextmanager
    def _socket_address(self) -> Iterator[str]:
        """A socket's path may have 107 bytes, and a state directory's is often longer."""
        fd = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{fd}/{_SOCKET}"
        finally:
            os.close(fd)
