"""Assigns state directories to daemons, and finds them for `elasticctl`.

Each user has a root directory with one entry for each job. The entry is either the state directory
itself, or a link to the directory given by --state-dir.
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
        name = _entry_name(job_name, identity)
        candidates = (
            StateDir(_user_root() / (f"{name}-{n}" if n else name)) for n in itertools.count()
        )
        return next(candidate for candidate in candidates if candidate.lock() is not None)
    except OSError as error:
        raise UsageError(
            f"cannot create a state directory ({error.filename}: {error.strerror}): "
            f"choose one with {setting}"
        ) from None


def _acquire_chosen_dir(path: Path, setting: str) -> StateDir:
    try:
        lock_fd = StateDir(path).lock()
    except OSError as error:
        raise UsageError(
            f"cannot use the state directory {path} ({error.strerror}): "
            f"choose another with {setting}"
        ) from None
    if lock_fd is None:
        raise UsageError(f"another elasticd is using {path}: give this one its own {setting}")
    with contextlib.suppress(OSError):  # only `elasticctl` without --state-dir needs the link
        if path.parent != SERVICE_STATE_ROOT and path.parent != _user_root():
            (_user_root() / _entry_name(path.name, str(path))).symlink_to(path)
    return StateDir(path)


def default_state_dir(job_name: str, identity: str) -> Path:
    try:
        return _user_root() / _entry_name(job_name, identity)
    except OSError as error:
        raise UsageError(f"cannot write in {error.filename}: choose a node.state_dir") from None


def temporary_root() -> Path:
    """Returns this user's private directory under the temporary directory. Raises OSError."""
    return _first_usable_root([_temporary_root_path()])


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


def _candidate_roots() -> list[Path]:
    # A home directory is often shared between hosts, and in a container it may not be writable.
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return [Path(state_home, "elasticd", socket.gethostname()), _temporary_root_path()]


def _temporary_root_path() -> Path:
    return Path(tempfile.gettempdir(), f"elasticd-{os.geteuid()}")


def _is_owned_and_writable(root: Path) -> bool:
    try:
        return root.lstat().st_uid == os.geteuid() and os.access(root, os.W_OK)
    except OSError:
        return False


def _user_root() -> Path:
    return _first_usable_root(_candidate_roots())


def _first_usable_root(roots: list[Path]) -> Path:
    for root in roots:
        with contextlib.suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_owned_and_writable(root):
            return root
    raise PermissionError(errno.EACCES, "not a directory that only you can write to", str(root))


def _list_entries(on_any_host: bool = False) -> list[Path]:
    roots = _candidate_roots()
    if on_any_host:
        roots += roots[0].parent.glob("*/")
    entries = (
        entry
        for root in roots
        if root.is_dir() and _is_owned_and_writable(root)
        for entry in root.iterdir()
    )
    return [entry for entry in entries if re.search(r"-[0-9a-f]{8}(-\d+)?$", entry.name)]
