"""How a daemon gets its state directory, and how `elasticctl` finds it.

Each user has a root folder with an entry for every job: the state directory itself, or a link to
the one that --state-dir named.
"""

import contextlib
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
SERVICE_STATE_ROOT = Path("/var/lib/elasticd")  # where the shipped units keep theirs


def command_key(working_dir: str, node_name: str, entrypoint: "Entrypoint") -> str:
    """Returns the text whose hash names a job's default state directory.

    This is a stored format: with any other text, a job would not find its state after an upgrade.
    """
    kind = entrypoint.kind
    return (
        f"({working_dir!r}, {node_name!r}, Command(entry=<Entry.{kind.name}: {kind.value!r}>, "
        f"target={entrypoint.target!r}, args={entrypoint.args!r}, python={entrypoint.python!r}))"
    )


def acquire_state_dir(chosen: Path | None, job_name: str, identity: str) -> StateDir:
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
            if chosen.parent != SERVICE_STATE_ROOT and chosen.parent != _user_root():
                (_user_root() / _entry_name(chosen.name, str(chosen))).symlink_to(chosen)
        return StateDir(chosen)
    try:
        name = _entry_name(job_name, identity)
        candidates = (
            StateDir(_user_root() / (f"{name}-{n}" if n else name)) for n in itertools.count()
        )
        return next(candidate for candidate in candidates if candidate.lock() is not None)
    except OSError as error:
        raise UsageError(
            f"cannot make a state directory ({error.filename}: {error.strerror}): "
            "choose one with --state-dir"
        ) from None


def default_state_dir(job_name: str, identity: str) -> Path:
    try:
        return _user_root() / _entry_name(job_name, identity)
    except OSError as error:
        raise UsageError(f"cannot write in {error.filename}: choose a --state-dir") from None


def temporary_root() -> Path:
    """Returns this user's private folder under the temporary folder. Raises OSError."""
    return _first_usable_root([_temporary_root_path()])


def service_state_dirs() -> list[Path]:
    with contextlib.suppress(OSError):
        return list(SERVICE_STATE_ROOT.iterdir())
    return []


def list_state_dirs(on_any_host: bool = False) -> list[StateDir]:
    """This user's state directories and the services', the most recently used first."""
    found = {
        StateDir(entry.resolve()) for entry in (*_list_entries(on_any_host), *service_state_dirs())
    }
    return sorted(filter(StateDir.last_used, found), key=StateDir.last_used, reverse=True)


def prune_state_dirs(but: StateDir) -> None:
    """Forgets the oldest jobs. A directory that the user chose only loses its link."""
    others = [entry for entry in _list_entries() if entry.resolve() != but.path.resolve()]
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
    # A home folder is often shared between hosts, and in a container it may not be writable.
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    at_home = Path(state_home, "elasticd", socket.gethostname())
    return [at_home, _temporary_root_path()]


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
    raise PermissionError(13, "not a folder that only you can write to", str(root))


def _list_entries(on_any_host: bool = False) -> list[Path]:
    roots = _candidate_roots()
    roots += roots[0].parent.glob("*/") if on_any_host else ()
    entries = (
        entry
        for root in roots
        if root.is_dir() and _is_owned_and_writable(root)
        for entry in root.iterdir()
    )
    return [entry for entry in entries if re.search(r"-[0-9a-f]{8}(-\d+)?$", entry.name)]
