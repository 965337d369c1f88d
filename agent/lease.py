"""Leases, which show other jobs that a checkpoint directory is in use.

A holder renews its lease by touching a file. An observer does not use the file's age, because
hosts' clocks differ. It watches whether the modification time changes: see `RenewalWatch`.

For a Checkpointer's directory, the lease is an empty file in the staging directory, named after
the process that holds it. Rank 0 holds one. So does the leading agent, which covers restarts and
pauses. A holder with the same kernel, PID namespace and user needs no watching: it is alive if its
process is. Any other holder is remote, even a pod with the same host name and process id. For
another trainer's directory, the lease is the run marker (`external_checkpoints/run_marker.py`).

All functions in this module block.
"""

import errno
import hashlib
import os
import re
import socket
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

RENEW_INTERVAL_S = 2.0
EXPIRY_S = 15.0
_PREDECESSOR_TIMEOUT_S = 120.0
_POLL_S = 0.2
_FILE_GLOB = "lease-*"
_FILE_NAME_PATTERN = re.compile(
    r"lease-(?P<scope>[0-9a-f]+)-(?P<pid>\d+)-(?P<started>\d+)-(?P<host>[\w.-]*)"
)


class _LeaseHolder(NamedTuple):
    pid: str
    host: str
    is_remote: bool  # its process cannot be looked up from here


class RenewalWatch:
    """Detects renewals of lease files, from the time that the watch is created."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._first_times = _read_modification_times(paths)
        self._began = time.monotonic()

    @property
    def has_expired(self) -> bool:
        """Whether enough time has passed for a live holder to have renewed its lease."""
        return time.monotonic() >= self._began + EXPIRY_S

    def find_renewed(self, paths: Iterable[Path]) -> list[Path]:
        """Returns those of the files that have been touched or created since the watch began."""
        times = _read_modification_times(paths)
        return [path for path in times if times[path] != self._first_times.get(path)]


def renew(staging_dir: Path) -> None:
    (staging_dir / _own_file_name()).touch()


def release(staging_dir: Path) -> None:
    (staging_dir / _own_file_name()).unlink(missing_ok=True)


def release_all(staging_dir: Path) -> None:
    """Removes all leases at the end of a job, whose killed workers could not release theirs."""
    for path in staging_dir.glob(_FILE_GLOB):
        path.unlink(missing_ok=True)


def find_live_holder(staging_dirs: Sequence[Path]) -> str | None:
    """Describes a live process, other than this one, that holds a lease in these directories.

    The call takes `EXPIRY_S` if a holder on another host has died. A remote holder with this
    host's name is usually a pod that this one replaces, and that is still saving its last step. It
    gets some time to end.
    """
    deadline = time.monotonic() + _PREDECESSOR_TIMEOUT_S
    while holder := _watch_holders(staging_dirs):
        may_be_predecessor = holder.is_remote and holder.host == _host_name()
        if not may_be_predecessor or time.monotonic() >= deadline:
            return f"process {holder.pid} on {holder.host}"
    return None


def _watch_holders(staging_dirs: Sequence[Path]) -> _LeaseHolder | None:
    watch = RenewalWatch(_list_leases(staging_dirs))
    while True:
        # Expiry counts only if the files are read after it, however slow that read is.
        has_expired = watch.has_expired
        paths = _list_leases(staging_dirs)
        renewed = watch.find_renewed(paths)
        has_remote_holder = False
        for path in paths:
            holder = _FILE_NAME_PATTERN.fullmatch(path.name)
            if holder is None or path.name == _own_file_name():
                continue
            if is_remote := holder["scope"] != _pid_scope():
                is_alive = path in renewed
                has_remote_holder = True
            else:
                is_alive = _start_time(int(holder["pid"])) == holder["started"]
            if is_alive:
                return _LeaseHolder(holder["pid"], holder["host"], is_remote)
        if not has_remote_holder or has_expired:
            return None
        time.sleep(_POLL_S)


def _list_leases(staging_dirs: Sequence[Path]) -> list[Path]:
    return [path for directory in staging_dirs for path in directory.glob(_FILE_GLOB)]


def _read_modification_times(paths: Iterable[Path]) -> dict[Path, int]:
    times = {}
    for path in paths:
        try:
            # Opening a file makes an NFS client ask the server, which `stat` alone may not.
            with path.open("rb") as file:
                times[path] = os.fstat(file.fileno()).st_mtime_ns
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                raise
    return times


def _own_file_name() -> str:
    return f"lease-{_pid_scope()}-{os.getpid()}-{_start_time(os.getpid())}-{_host_name()}"


def _host_name() -> str:
    return re.sub(r"[^\w.-]", "_", socket.gethostname())


def _pid_scope() -> str:
    """Returns an id that is equal for two processes that can look each other up by process id."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    scope = (boot_id, os.readlink("/proc/self/ns/pid"), os.geteuid())
    return hashlib.sha256(repr(scope).encode()).hexdigest()[:16]


def _start_time(pid: int) -> str | None:
    """Returns the process's start time, which differs if the id is reused, or None if it exited."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    state, started = fields[0], fields[19]
    return None if state in (b"Z", b"X") else started.decode()
