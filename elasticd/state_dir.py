"""Where a daemon keeps its control socket, journal and logs, and how `elasticctl` finds it.

Each user has a root folder with an entry for every job: the state directory itself, or a link to
the one that --state-dir named.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from elasticd.errors import UsageError

KEPT_JOBS = 100
SERVICES = Path("/var/lib/elasticd")  # where the shipped units keep theirs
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


def claim(chosen: Path | None, job_name: str, identity: str) -> StateDir:
    """Locks a state directory for the life of this process. Equal identities share a default."""
    if chosen:
        try:
            locked = StateDir(chosen).lock()
        except OSError as error:
            raise UsageError(
                f"cannot use the state directory {chosen} ({error.strerror}): "
                "choose another with --state-dir"
            ) from None
        if locked is None:
            raise UsageError(
                f"another elasticd is using {chosen}: give this one its own --state-dir"
            )
        with contextlib.suppress(OSError):  # only `elasticctl` without --state-dir needs the link
            if chosen.parent != SERVICES and chosen.parent != _root():
                (_root() / _entry_name(chosen.name, str(chosen))).symlink_to(chosen)
        return StateDir(chosen)
    try:
        name = _entry_name(job_name, identity)
        candidates = (StateDir(_root() / (f"{name}-{n}" if n else name)) for n in itertools.count())
        return next(candidate for candidate in candidates if candidate.lock() is not None)
    except OSError as error:
        raise UsageError(
            f"cannot make a state directory ({error.filename}: {error.strerror}): "
            "choose one with --state-dir"
        ) from None


def default(job_name: str, identity: str) -> Path:
    try:
        return _root() / _entry_name(job_name, identity)
    except OSError as error:
        raise UsageError(f"cannot write in {error.filename}: choose a --state-dir") from None


def services() -> list[Path]:
    with contextlib.suppress(OSError):
        return list(SERVICES.iterdir())
    return []


def known() -> list[StateDir]:
    """This user's state directories and the services', the most recently used first."""
    found = {StateDir(entry.resolve()) for entry in (*_entries(), *services())}
    return sorted(filter(StateDir.last_used, found), key=StateDir.last_used, reverse=True)


def prune() -> None:
    """Forgets the oldest jobs. A directory that the user chose only loses its link."""
    entries = sorted(_entries(), key=lambda entry: StateDir(entry).last_used(), reverse=True)
    for entry in entries[KEPT_JOBS:]:
        with contextlib.suppress(OSError):
            if entry.is_symlink():
                if not StateDir(entry).is_live():
                    entry.unlink()
            elif (fd := StateDir(entry).lock()) is not None:
                shutil.rmtree(entry, ignore_errors=True)
                os.close(fd)


def _entry_name(name: str, identity: str) -> str:
    digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:40]}-{digest}"


def _roots() -> list[Path]:
    # A home folder is often shared between hosts, and in a container it may not be writable.
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    at_home = Path(state_home, "elasticd", socket.gethostname())
    return [at_home, Path(tempfile.gettempdir(), f"elasticd-{os.geteuid()}")]


def _is_mine(root: Path) -> bool:
    try:
        return root.lstat().st_uid == os.geteuid() and os.access(root, os.W_OK)
    except OSError:
        return False


def _root() -> Path:
    for root in _roots():
        with contextlib.suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_mine(root):
            return root
    raise PermissionError(13, "not a folder that only you can write to", str(root))


def _entries() -> list[Path]:
    entries = (entry for root in _roots() if _is_mine(root) for entry in root.iterdir())
    return [entry for entry in entries if re.search(r"-[0-9a-f]{8}(-\d+)?$", entry.name)]
