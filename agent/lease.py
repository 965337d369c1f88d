"""The lease that shows other jobs that a checkpoint directory is in use.

A lease is an empty file in the job's staging folder, named after the process that holds it. The
first rank holds one, and so does the leading agent, which covers restarts and pauses. A holder on
this host is alive if its process is. A holder elsewhere is alive if the file's modification time
changes while we watch it, so no two clocks are compared. All functions here block.
"""

import contextlib
import hashlib
import os
import re
import socket
import time
from collections.abc import Sequence
from pathlib import Path

RENEW_INTERVAL_S = 2.0
EXPIRY_S = 15.0
_POLL_S = 0.2
_FILE_NAME_PATTERN = re.compile(
    r"lease-(?P<scope>[0-9a-f]+)-(?P<pid>\d+)-(?P<started>\d+)-(?P<host>[\w.-]*)"
)


def renew(staging: Path) -> None:
    (staging / _own_file_name()).touch()


def release(staging: Path) -> None:
    (staging / _own_file_name()).unlink(missing_ok=True)


def release_all(staging: Path) -> None:
    """For the end of a job, whose killed workers could not release theirs."""
    for path in staging.glob("lease-*"):
        path.unlink(missing_ok=True)


def find_live_holder(stagings: Sequence[Path]) -> str | None:
    """Names a live process, other than this one, that holds a lease in one of these folders.

    Takes up to `EXPIRY_S` if a holder on another host has died.
    """
    deadline = time.monotonic() + EXPIRY_S
    first_seen = _modification_times(stagings)
    while True:
        has_remote_holder = False
        for name, modified in _modification_times(stagings).items():
            holder = _FILE_NAME_PATTERN.fullmatch(name)
            if holder is None or name == _own_file_name():
                continue
            if holder["scope"] == _pid_scope():
                is_alive = _start_time(int(holder["pid"])) == holder["started"]
            else:
                is_alive = modified != first_seen.get(name)
                has_remote_holder = True
            if is_alive:
                return f"process {holder['pid']} on {holder['host']}"
        if not has_remote_holder or time.monotonic() > deadline:
            return None
        time.sleep(_POLL_S)


def _modification_times(stagings: Sequence[Path]) -> dict[str, int]:
    times = {}
    for staging in stagings:
        for path in staging.glob("lease-*"):
            # Opening a file makes an NFS client ask the server, which `stat` alone may not.
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                times[path.name] = os.fstat(file.fileno()).st_mtime_ns
    return times


def _own_file_name() -> str:
    host = re.sub(r"[^\w.-]", "_", socket.gethostname())
    return f"lease-{_pid_scope()}-{os.getpid()}-{_start_time(os.getpid())}-{host}"


def _pid_scope() -> str:
    """Is equal for two processes that can look each other up by process id."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    scope = (boot, os.readlink("/proc/self/ns/pid"), os.geteuid())
    return hashlib.sha256(repr(scope).encode()).hexdigest()[:16]


def _start_time(pid: int) -> str | None:
    """Returns None if the process has exited. The value tells it from a later one with its id."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    state, started = fields[0], fields[19]
    return None if state in (b"Z", b"X") else started.decode()
