"""Finds, creates and reads the secret with which a job's agents authenticate each other."""

import contextlib
import os
import secrets
import shlex
import stat
from pathlib import Path

from elasticd.agent import files
from elasticd.agent.core.model import replace
from elasticd.agent.spec import RendezvousSpec
from elasticd.errors import UsageError
from elasticd.state import registry

SERVICE_SECRET_NAME = "elasticd.secret"  # the name of a service's secret, in its config's folder
_MIN_BYTES, _MAX_BYTES = 16, 4096


def with_secret(cluster: RendezvousSpec) -> RendezvousSpec:
    """Returns the spec with its secret read. Creates the user's own secret at its first use."""
    if cluster.is_standalone or cluster.insecure:
        return cluster
    path = cluster.secret_file or _ensure_default_secret()
    return replace(cluster, secret_file=path, secret=read("--secret-file", path))


def check(cluster: RendezvousSpec) -> None:
    """Raises UsageError if the secret would be refused. Creates nothing."""
    if cluster.is_standalone or cluster.insecure:
        return
    if cluster.secret_file or os.path.exists(user_secret_path()):
        read("--secret-file", cluster.secret_file or user_secret_path())


def user_secret_path() -> Path:
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(config_home, "elasticd", "secret").absolute()


def read(setting: str, path: str | Path, min_bytes: int = _MIN_BYTES) -> bytes:
    """Returns the file's contents without surrounding white space."""
    try:
        with open(path, "rb") as file:
            mode = os.fstat(file.fileno()).st_mode
            secret = file.read(_MAX_BYTES).strip()
    except OSError as error:
        raise UsageError(f"{setting}: cannot read {path} ({error.strerror})") from None
    if len(secret) < min_bytes:
        raise UsageError(f"{setting}: {path} must hold a secret of {min_bytes} bytes or more")
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise UsageError(
            f"{setting}: other users have access to {path}. Run: chmod 600 {shlex.quote(str(path))}"
        )
    return secret


def create(path: Path) -> None:
    """Writes a new secret unless the file exists. Of several racing callers, the first one wins."""
    if os.path.lexists(path):
        return
    files.make_private_dir(path.parent)
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        with open(unfinished, "x", opener=files.open_private) as file:
            file.write(f"{secrets.token_hex(32)}\n")
            file.flush()
            os.fsync(file.fileno())
        # A link appears complete and never replaces another node's file, also on NFS.
        with contextlib.suppress(FileExistsError):
            os.link(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def _ensure_default_secret() -> Path:
    """A container's home folder is often read-only. The nodes of one host can still share /tmp."""
    try:
        create(user_secret_path())
        return user_secret_path()
    except OSError as error:
        cause = error.strerror
    try:
        create(path := registry.temporary_root() / "secret")
    except OSError:
        raise UsageError(
            f"cannot create the secret {user_secret_path()} ({cause}): give every node the same "
            "--secret-file, or --insecure to run without authentication"
        ) from None
    return path
