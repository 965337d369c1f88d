"""Finds out whether the file system of a checkpoint directory renames directories atomically.

A checkpoint is committed, and an earlier generation is fenced off, by renaming a directory. Mounts
of object stores refuse that, or copy the files one by one. All functions in this module block.
"""

import ctypes
import errno
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from elasticd.agent import files

RENAME_FIX = (
    "keep checkpoints on a file system with atomic renames, such as a local disk, NFS, Lustre, "
    "GPFS, CephFS, Weka or JuiceFS, and copy any existing ones there"
)
_COPYING_DRIVERS = ("s3fs", "goofys", "geesefs", "ossfs", "cosfs")
# These copy too, unless the bucket has a hierarchical namespace. The mount does not show that.
_SOMETIMES_COPYING_DRIVERS = ("gcsfuse", "blobfuse", "blobfuse2")
_TRIAL_RENAMES = 3
_CLOCK_TICK_S = 0.01  # the coarsest resolution of the kernel's file times
_AT_FDCWD = -100
_AT_STATX_FORCE_SYNC = 0x2000
_STATX_BASIC_STATS = 0x7FF
_STATX_BYTES = 256


class Mount(NamedTuple):
    type: str = ""
    source: str = ""

    @property
    def is_nfs(self) -> bool:
        return self.type in ("nfs", "nfs4")

    @property
    def fuse_driver(self) -> str | None:
        """The program behind a FUSE mount, which names itself in the type or in the source."""
        kind, _, subtype = self.type.partition(".")
        return (subtype or self.source) if kind == "fuse" else None


def find_mount(path: Path) -> Mount:
    """Returns the mount of an existing path. Its fields are empty if the kernel lists none."""
    device = path.stat().st_dev
    wanted = f"{os.major(device)}:{os.minor(device)}"
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").split("\n"):
        mount, _, file_system = line.partition(" - ")
        if mount.split(" ")[2:3] == [wanted]:
            return Mount(*file_system.split(" ")[:2])
    return Mount()


def find_rename_problem(directory: Path) -> str | None:
    """Returns why a commit in `directory` would fail or not be atomic, after trying one.

    Raises OSError if the directory cannot be written at all.
    """
    driver = find_mount(directory).fuse_driver
    if driver in _COPYING_DRIVERS or (driver == "rclone" and _reports_no_usage(directory)):
        return f"{driver} renames a directory by copying its files one by one"
    scratch = Path(tempfile.mkdtemp(prefix=".rename-trial-", dir=directory))
    try:
        return _try_renames(scratch, is_fuse=driver is not None)
    finally:
        files.discard_dir(scratch)


def find_rename_doubt(directory: Path) -> str | None:
    """Describes a condition for atomic renames in `directory` that only the user can check."""
    driver = find_mount(directory).fuse_driver
    if driver in _SOMETIMES_COPYING_DRIVERS:
        return (
            f"{directory} is on {driver}, which commits a checkpoint atomically only if the bucket "
            "has a hierarchical namespace"
        )
    return None


def _reports_no_usage(directory: Path) -> bool:
    """Tells rclone's buckets, which have no size, from its disks and servers, which can rename."""
    status = os.statvfs(directory)
    return status.f_bfree == status.f_blocks


def _try_renames(scratch: Path, is_fuse: bool) -> str | None:
    """Renames a directory with a file in it. A real rename leaves the file's change time as it is.

    Other events, such as a delayed flush, may change that time once, but not at every rename.
    """
    directory = scratch / "0"
    directory.mkdir()
    with (directory / "file").open("wb", buffering=0) as file:
        file.write(b"\n")
        os.fsync(file.fileno())
    for number in range(1, _TRIAL_RENAMES + 1):
        changed_at = _read_stable_change_time(directory / "file") if is_fuse else None
        try:
            directory = directory.rename(scratch / str(number))
        except OSError as error:
            if error.errno in (errno.ENOENT, *files.DISK_FULL_ERRORS):
                raise
            return f"its file system cannot rename a directory: {error.strerror}"
        if changed_at is None or _read_change_time(directory / "file") == changed_at:
            return None
    return "its file system renames a directory by copying its files one by one"


def _read_stable_change_time(path: Path) -> int | None:
    """Returns None if the time changes by itself, as with a driver that stores no such time."""
    changed_at = _read_change_time(path)
    time.sleep(_CLOCK_TICK_S)
    return changed_at if _read_change_time(path) == changed_at else None


def _read_change_time(path: Path) -> int:
    """Makes the kernel ask the FUSE driver first, because `stat` alone answers from a cache."""
    result = ctypes.create_string_buffer(_STATX_BYTES)
    ctypes.CDLL(None).statx(
        _AT_FDCWD, os.fsencode(path), _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, result
    )
    return path.stat().st_ctime_ns
