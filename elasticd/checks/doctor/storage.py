"""Checks the file systems that a job writes to."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from elasticd.agent import mounts
from elasticd.agent.snapshots.memory_budget import format_bytes
from elasticd.checks.doctor.base import LOW_FREE_BYTES, CheckContext, CheckResult

_LOCAL_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "overlay", "zfs")


def check_checkpoint_dir(context: CheckContext) -> Iterator[CheckResult]:
    if context.checkpoint_dir is None:
        yield CheckResult.warning("not checked", "name their directory with --checkpoint-dir")
        return
    wanted = context.checkpoint_dir.absolute()
    directory = next(path for path in (wanted, *wanted.parents) if path.exists()).resolve()
    try:
        problem = mounts.find_rename_problem(directory)
    except OSError as error:
        text = f"cannot write and sync in {directory} ({error.strerror})"
        yield CheckResult.error(text, "correct its permissions, or choose another directory")
        return
    if problem:
        text = f"cannot commit checkpoints in {directory} ({problem})"
        yield CheckResult.error(text, mounts.RENAME_FIX)
        return
    if doubt := mounts.find_rename_doubt(directory):
        yield CheckResult.warning(doubt, f"otherwise, {mounts.RENAME_FIX}")
        return
    file_system = _file_system_type(directory)
    free = psutil.disk_usage(str(directory)).free
    text = f"{directory} is on {file_system}, with {format_bytes(free)} free"
    if file_system == "tmpfs" or free < LOW_FREE_BYTES:
        yield CheckResult.warning(text, "choose a disk with enough free space")
    elif file_system in _LOCAL_FILE_SYSTEMS and not context.spec.rendezvous.is_standalone:
        yield CheckResult.warning(text, "choose storage that all nodes share")
    else:
        yield CheckResult.ok(text)


def _file_system_type(directory: Path) -> str:
    # Of several mounts at one point, the last one hides the others.
    types = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    paths = map(str, (directory, *directory.parents))
    return next((types[path] for path in paths if path in types), "unknown")
