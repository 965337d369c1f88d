"""Finds, creates and reads the secret with which a job's agents authenticate each other."""

import contextlib
import errno
import os
import secrets
import shlex
import stat
from collections.abc import Mapping
from pathlib import Path

from elasticd.agent import files
from elasticd.agent.core.model import replace
from elasticd.agent.spec import RendezvousSpec
from elasticd.config.settings import FLAG_NAMES
from elasticd.errors import UsageError
from elasticd.state import registry

SERVICE_SECRET_NAME = "elasticd.secret"  # a service's secret, beside its config file
_MIN_BYTES = 16
_MAX_BYTES = 4096


def with_secret(spec: RendezvousSpec, names: Mapping[str, str] = FLAG_NAMES) -> RendezvousSpec:
    """Returns the spec with its secret read. Creates the user's own secret at its first use."""
    if spec.is_standalone or spec.insecure:
        return spec
    path = spec.secret_file or _ensure_default_secret(names)
    return replace(spec, secret_file=path, secret=read(names["secret_file"], path))


def check(spec: RendezvousSpec, names: Mapping[str, str]) -> None:
    """Raises UsageError if the secret would be refused. Creates nothing."""
    if spec.is_standalone or spec.insecure:
        return
    if spec.secret_file or os.path.exists(user_secret_path()):
        read(names["secret_file"], spec.secret_file or user_secret_path())


def user_secret_path() -> Path:
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(config_home, "elasticd", "secret").absolute()


def read(setting: str, path: str | Path, min_bytes: int = _MIN_BYTES) -> bytes:
    """Returns the file's contents without surrounding white space."""
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            is_read_only = os.fstatvfs(file.fileno()).f_flag & os.ST_RDONLY
            secret = file.read(_MAX_BYTES).strip()
    except OSError as error:
        raise UsageError(f"{setting}: cannot read {path} ({error.strerror})") from None
    if len(secret) < min_bytes:
        raise UsageError(f"{setting}: {path} must hold a secret of {min_bytes} bytes or more")
    if is_read_only and status.st_uid == 0:
        # This is how Kubernetes mounts a Secret. A pod's user can read it only through its group.
        if status.st_mode & stat.S_IRWXO:
            raise UsageError(
                f"{setting}: all users have access to {path}. Mount it with mode 0440: in a pod, "
                "set the volume's defaultMode, and fsGroup if the pod does not run as root"
            )
    elif status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise UsageError(
            f"{setting}: other users have access to {path}. Run: chmod 600 {shlex.quote(str(path))}"
        )
    return secret


def create(path: Path) -> None:
    """Writes a new secret unless the file exists. Of several racing callers, the first one wins."""
    if os.path.lexists(path):
        return
    files.make_private_dir(path.parent)
    candidate = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        files.write_atomically(candidate, f"{secrets.token_hex(32)}\n", private=True)
        # Unlike a rename, a link never replaces the file of another node, even on NFS.
        with contextlib.suppress(FileExistsError):
            os.link(candidate, path)
        files.fsync_dir(path.parent)
    finally:
        candidate.unlink(missing_ok=True)


def _ensure_default_secret(names: Mapping[str, str]) -> Path:
    """Creates the user's secret if it is missing, and returns its path."""
    try:
        if "~" in user_secret_path().parts:  # the user has neither HOME nor an account
            raise FileNotFoundError(errno.ENOENT, "there is no home directory")
        create(user_secret_path())
        return user_secret_path()
    except OSError as error:
        cause = error.strerror
    # A container's home directory is often read-only. The nodes of one host can still share /tmp.
    try:
        path = registry.temporary_root() / "secret"
        create(path)
    except OSError:
        raise UsageError(
            f"cannot create the secret {user_secret_path()} ({cause}): give every node the same "
            f"{names['secret_file']}, or {names['insecure']} to run without authentication"
        ) from None
    return path
