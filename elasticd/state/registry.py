"""Assigns state directories to daemons, and finds them for `elasticctl`.

Each user has a root directory with one entry for each job. The entry is either the state directory
itself, or a link to a directory elsewhere. The root is in the home directory if a daemon can run
there, and otherwise in a temporary directory. `elasticctl` searches all possible roots.
"""

import contextlib
import errno
import hashlib
import itertools
import os
import re
import shutil
import socket
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from elasticd.errors import UsageError
from elasticd.state.directory import StateDir

if TYPE_CHECKING:
    from elasticd.agent.spec import Entrypoint

MAX_STATE_DIRS = 100
SERVICE_STATE_ROOT = Path("/var/lib/elasticd")  # used by the systemd units
# These are the same in every shell, unlike TMPDIR. A container with a read-only root file system
# may have only the last.
_LOCAL_DIRS = (Path("/tmp"), Path("/var/tmp"), Path("/dev/shm"))


def command_key(working_dir: str, node_name: str, entrypoint: "Entrypoint") -> str:
    """Returns the text whose hash names a job's default state directory.

    This is a stored format: with any other text, a job would not find its state after an upgrade.
    """
    kind = entrypoint.kind
    return (
        f"({working_dir!r}, {node_name!r}, Command(entry=<Entry.{kind.name}: {kind.value!r}>, "
        f"target={entrypoint.target!r}, args={entrypoint.args!r}, python={entrypoint.python!r}))"
    )


def acquire_state_dir(
    chosen: Path | None, job_name: str, identity: str, setting: str = "--state-dir"
) -> StateDir:
    """Locks a state directory until this process exits.

    Without `chosen`, the directory is named after the job and a hash of `identity`. If another
    daemon holds that one, the name gets a numeric suffix. Errors name `setting` as the fix.
    """
    if chosen:
        return _acquire_chosen_dir(chosen, setting)
    try:
        first = _choose_root() / _entry_name(job_name, identity)
        candidates = (StateDir(Path(f"{first}-{n}") if n else first) for n in itertools.count())
        state_dir = next(candidate for candidate in candidates if candidate.lock() is not None)
    except OSError as error:
        raise UsageError(
            f"cannot create a state directory ({error.strerror}): choose one on a local disk with "
            f"{setting}"
        ) from None
    _link_from_root(state_dir.path)
    return state_dir


def _acquire_chosen_dir(path: Path, setting: str) -> StateDir:
    state_dir = StateDir(path)
    try:
        if state_dir.lock() is None:
            raise UsageError(f"another elasticd is using {path}: give this one its own {setting}")
        state_dir.check_socket_support()
    except OSError as error:
        fix = f"choose another with {setting}"
        if error.errno == errno.EOPNOTSUPP:
            fix = f"choose one on a local disk with {setting}"
        elif error.errno == errno.EPERM and os.access(path, os.W_OK):  # such as a pod's volume
            fix = f"choose a subdirectory, such as {path / 'elasticd'}, with {setting}"
        raise UsageError(
            f"cannot use the state directory {path} ({error.strerror}): {fix}"
        ) from None
    _link_from_root(path)
    return state_dir


def _link_from_root(path: Path) -> None:
    """Lets `elasticctl` find the directory without --state-dir, even with another TMPDIR."""
    roots = [*_home_roots(), *map(_root_in, _LOCAL_DIRS)]
    if path.parent in (SERVICE_STATE_ROOT, *roots):
        return
    for root in roots:
        with contextlib.suppress(OSError):
            link = _make_root(root) / _entry_name(path.name, str(path))
            if not link.is_symlink():
                link.symlink_to(path)
            return


def default_state_dir(job_name: str, identity: str) -> Path:
    try:
        return _choose_root() / _entry_name(job_name, identity)
    except OSError as error:
        raise UsageError(
            f"cannot create a state directory ({error.strerror}): choose a node.state_dir"
        ) from None


def temporary_root() -> Path:
    """Returns this user's private directory under the temporary directory. Raises OSError."""
    return _make_root(_root_in(Path(tempfile.gettempdir())))


def service_state_dirs() -> list[Path]:
    with contextlib.suppress(OSError):
        return list(SERVICE_STATE_ROOT.iterdir())
    return []


def list_state_dirs(on_any_host: bool = False) -> list[StateDir]:
    """Returns this user's and the services' state directories, most recently used first."""
    entries = [*_list_entries(on_any_host), *service_state_dirs()]
    found = {StateDir(entry.resolve()) for entry in entries}
    return sorted(filter(StateDir.last_used, found), key=StateDir.last_used, reverse=True)


def prune_state_dirs(keep: StateDir) -> None:
    """Deletes the oldest default state directories, and old links to user-chosen ones."""
    others = [entry for entry in _list_entries() if entry.resolve() != keep.path.resolve()]
    entries = sorted(others, key=lambda entry: StateDir(entry).last_used(), reverse=True)
    for entry in entries[MAX_STATE_DIRS - 1 :]:
        with contextlib.suppress(OSError):
            if entry.is_symlink():
                if not StateDir(entry).is_live():
                    entry.unlink()
            elif any(entry.glob("rescued/*/step-*")):
                continue  # this may be the only copy of a job's last step
            elif (fd := StateDir(entry).lock()) is not None:
                shutil.rmtree(entry, ignore_errors=True)
                os.close(fd)


def _entry_name(name: str, identity: str) -> str:
    digest = hashlib.sha256(os.fsencode(identity)).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:40]}-{digest}"


def _home_roots() -> list[Path]:
    """Returns this host's root in the home directory, or nothing for a user who has no home."""
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    if state_home.startswith("~"):
        return []
    return [Path(state_home, "elasticd", socket.gethostname())]


def _temporary_roots() -> list[Path]:
    parents = [Path(os.environ["TMPDIR"]).absolute()] if os.environ.get("TMPDIR") else []
    return [_root_in(parent) for parent in (*parents, *_LOCAL_DIRS) if os.path.isdir(parent)]


def _root_in(temporary_dir: Path) -> Path:
    return temporary_dir / f"elasticd-{os.geteuid()}"


def _is_owned_and_writable(root: Path) -> bool:
    try:
        return root.lstat().st_uid == os.geteuid() and os.access(root, os.W_OK)
    except OSError:
        return False


def _make_root(root: Path) -> Path:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_owned_and_writable(root):
        raise PermissionError(errno.EACCES, "it is read-only, or belongs to another user")
    return root


def _choose_root() -> Path:
    """Returns the first root in which a daemon can run. The OSError names each one's problem."""
    problems = []
    for root in dict.fromkeys([*_home_roots(), *_temporary_roots()]):
        try:
            _try_root(root)
            return root
        except OSError as error:
            problems.append(f"{root}: {error.strerror}")
    raise OSError(errno.EACCES, "; ".join(problems) or "there is no home or temporary directory")


def _try_root(root: Path) -> None:
    """Creates the root, and raises OSError unless locks and sockets work in it."""
    trial = StateDir(Path(tempfile.mkdtemp(prefix=".trial", dir=_make_root(root))))
    try:
        if (fd := trial.lock()) is not None:
            os.close(fd)
        trial.check_socket_support()
    finally:
        shutil.rmtree(trial.path, ignore_errors=True)


def _list_entries(on_any_host: bool = False) -> list[Path]:
    roots = _home_roots()
    if on_any_host and roots:
        with contextlib.suppress(OSError):
            roots += roots[0].parent.iterdir()
    entries: list[Path] = []
    for root in filter(_is_owned_and_writable, dict.fromkeys([*roots, *_temporary_roots()])):
        with contextlib.suppress(OSError):
            entries += root.iterdir()
    return [entry for entry in entries if re.search(r"-[0-9a-f]{8}(-\d+)?$", entry.name)]
