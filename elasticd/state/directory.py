"""The layout of a state directory, with its lock and its control socket."""

import contextlib
import errno
import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent import files

_SOCKET_NAME = "control.sock"
_TRIAL_SOCKET_NAME = "trial.sock"
_OWN_FILE_NAMES = frozenset(
    [
        _SOCKET_NAME,
        _TRIAL_SOCKET_NAME,
        "lock",
        "logs",
        "journal.jsonl",
        "journal.jsonl.1",
        "job.json",
        "goodput.json",
        "history.json",
        "claim.json",
        "rescued",
    ]
)
_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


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
        self.path.mkdir(mode=files.PRIVATE_DIR_MODE, parents=True, exist_ok=True)
        self._make_private()
        fd = files.open_private(self.path / "lock", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        except OSError as error:
            os.close(fd)
            raise _unsupported_error("file locks", error) from None
        return fd

    def check_socket_support(self) -> None:
        """Raises OSError unless a control socket works here. The caller must hold the lock.

        The trial has its own name, so that no client takes it for a running daemon.
        """
        try:
            with (
                self.listen(_TRIAL_SOCKET_NAME),
                socket.socket(socket.AF_UNIX) as client,
                self._socket_address(_TRIAL_SOCKET_NAME) as address,
            ):
                client.connect(address)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EROFS, *files.DISK_FULL_ERRORS):
                raise
            raise _unsupported_error("Unix sockets", error) from None
        finally:
            self.remove_socket(_TRIAL_SOCKET_NAME)

    def _make_private(self) -> None:
        """Removes other users' access. Raises PermissionError if another user controls the path.

        A directory that also holds the user's own files, such as a project directory, keeps its
        mode. Only elasticd's files in it become private.
        """
        status = self.path.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "it belongs to another user")
        names = set(os.listdir(self.path))
        is_only_ours = names <= _OWN_FILE_NAMES and not status.st_mode & stat.S_ISVTX
        if not is_only_ours and status.st_mode & stat.S_IWOTH:
            raise PermissionError(errno.EPERM, "every user can write in it")
        paths = [self.path] if is_only_ours else []
        paths += [self.path / name for name in names & _OWN_FILE_NAMES]
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # a running daemon may have rotated it
                mode = stat.S_IMODE(path.stat().st_mode)
                if mode & _GROUP_AND_OTHERS:
                    path.chmod(mode & ~_GROUP_AND_OTHERS)

    def listen(self, name: str = _SOCKET_NAME) -> socket.socket:
        """Creates the control socket. The caller must hold the lock."""
        self.remove_socket(name)
        listener = socket.socket(socket.AF_UNIX)
        try:
            with self._socket_address(name) as address:
                listener.bind(address)
            os.chmod(self.path / name, 0o600)  # nobody can connect before `listen`
            listener.listen()
        except OSError:
            listener.close()
            raise
        return listener

    def remove_socket(self, name: str = _SOCKET_NAME) -> None:
        with contextlib.suppress(OSError):
            (self.path / name).unlink()

    def connect(self, timeout_s: float) -> socket.socket | None:
        """Returns None if no daemon is running here."""
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(timeout_s)
        try:
            with self._socket_address(_SOCKET_NAME) as address:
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
            return isinstance(error, BlockingIOError | TimeoutError)  # running, but overloaded
        if sock:
            sock.close()
        return sock is not None

    def last_used(self) -> float:
        """Returns the time of the last journal write, or 0 if there is no journal."""
        try:
            return self.journal.stat().st_mtime
        except OSError:
            return 0.0

    @contextlib.contextmanager
    def _socket_address(self, name: str) -> Iterator[str]:
        """Yields a short path to the socket, because a socket address is limited to 107 bytes."""
        fd = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{fd}/{name}"
        finally:
            os.close(fd)


def _unsupported_error(feature: str, error: OSError) -> OSError:
    return OSError(errno.EOPNOTSUPP, f"its file system has no {feature}: {error.strerror}")
