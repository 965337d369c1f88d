"""Staging directories, which hold uncommitted saves and fence off earlier generations.

Each generation has its own staging directory inside the checkpoint directory. Every change to the
checkpoints is a rename into or out of it. Before a generation restores, it renames all other
staging directories away. Their owners' renames then fail, so a superseded generation can neither
commit nor delete. A job may fence off another job only if that job holds no live lease.

An NFS client keeps a directory's handle through a rename on another host, and caches its old name.
The handle becomes invalid only when the directory is removed, so a takeover ensures that too.
"""

import contextlib
import errno
import logging
import os
import re
import secrets
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from elasticd.agent import files, lease, mounts
from elasticd.trainer.checkpoint.errors import CheckpointError, CorruptCheckpoint
from elasticd.trainer.checkpoint.storage.disk_format import STANDALONE_RUN, read_manifest
from elasticd.trainer.checkpoint.storage.paths import list_steps, step_dir

log = logging.getLogger("elasticd")

_STAGING_PATTERN = re.compile(r"\.staging-(?P<run>\w+)-(?P<generation>\d+)-[0-9a-f]+")
_FENCED_PREFIX = ".fenced"
_REMOVAL_TIMEOUT_S = 10.0
_REMOVAL_RETRY_S = 0.05


class _StagingDir(NamedTuple):
    path: Path
    run: str
    generation: int


def new_staging_dir(directory: Path, run: str, generation: int) -> Path:
    """Returns a unique path for a staging directory. `take_over` creates it."""
    return directory / f".staging-{run}-{generation}-{secrets.token_hex(4)}"


def take_over(staging: Path, run: str, generation: int, first_step: int | None) -> None:
    """Fences off every earlier writer, and creates `staging` with a lease in it.

    `first_step` is the newest step that was on disk when this run first used the directory, or
    None if the run has not used it yet. Only then is the file system checked, and not at a restart.
    """
    directory = staging.parent
    earlier = _list_staging_dirs(directory)
    for other in earlier:
        if other.run == run and other.generation > generation:
            raise CheckpointError(
                f"generation {other.generation} of this job has taken over {directory}, so the "
                f"workers of generation {generation} must stop"
            )
    _check_not_in_use(directory, earlier, run)
    if first_step is None:
        _check_file_system(directory)
    else:
        _check_no_other_writer(directory, run, first_step)
    # Delete before creating anything, in case the disk is full.
    for other in earlier:
        _rename_away(other.path)
    _remove_fenced(directory)
    staging.mkdir()
    lease.renew(staging)
    # Any other staging directory that exists now belongs to a concurrent takeover.
    for other in _list_staging_dirs(directory):
        if other.path == staging:
            continue
        if other.run != run or other.generation >= generation:
            remove_staging_dir(staging)
            raise CheckpointError(_in_use_message(directory, "a job that started at the same time"))
        _rename_away(other.path)
        _remove_fenced(directory)


def remove_staging_dir(staging: Path) -> None:
    """Removes the caller's own staging directory. The next takeover removes what remains."""
    with contextlib.suppress(OSError):
        staging = _rename_away(staging)
    with contextlib.suppress(OSError):
        _remove_by_moving_entries(staging)
        _empty_trash(staging.parent)


def recreate_if_deleted(staging: Path) -> None:
    """Creates `staging` again if the checkpoint directory was emptied rather than taken over."""
    directory = staging.parent
    is_missing = _STAGING_PATTERN.fullmatch(staging.name) and is_fenced(staging)
    if is_missing and not (_list_staging_dirs(directory) or list_steps(directory)):
        staging.mkdir(exist_ok=True)
        # The directory is also empty for a moment during a takeover.
        if len(_list_staging_dirs(directory)) > 1:
            remove_staging_dir(staging)


def check_not_fenced(staging: Path) -> None:
    """Raises `CheckpointError` if this generation is fenced off, so that no save can succeed."""
    with contextlib.suppress(OSError):  # the save itself will report the error
        recreate_if_deleted(staging)
    if is_fenced(staging):
        raise CheckpointError(fenced_message(staging))


def is_fenced(staging: Path) -> bool:
    """Returns whether `staging` is missing from a checkpoint directory that can be listed.

    A failure to list it, as with a file server outage or a lost mount, may be temporary.
    """
    with contextlib.suppress(OSError):
        return staging.name not in os.listdir(staging.parent)
    return False


def fenced_message(staging: Path) -> str:
    return (
        f"this job can no longer save in {staging.parent}, because another job has taken it over: "
        "give each job its own directory"
    )


def _check_file_system(directory: Path) -> None:
    try:
        problem = mounts.find_rename_problem(directory)
    except OSError as error:
        if error.errno in files.DISK_FULL_ERRORS:
            return  # the takeover may free some space, and saves report a full disk themselves
        raise
    if problem:
        raise CheckpointError(
            f"cannot commit checkpoints in {directory} ({problem}): {mounts.RENAME_FIX}"
        )
    if doubt := mounts.find_rename_doubt(directory):
        log.warning("%s. Otherwise, %s", doubt, mounts.RENAME_FIX)


def _rename_away(staging: Path) -> Path:
    fenced = staging.with_name(_FENCED_PREFIX + staging.name)
    with contextlib.suppress(FileNotFoundError):
        staging.rename(fenced)
    return fenced


def _remove_fenced(directory: Path) -> None:
    """Removes all renamed staging directories, including those of an interrupted takeover."""
    for name in os.listdir(directory):
        if not name.startswith(f"{_FENCED_PREFIX}.staging-"):
            continue
        try:
            _remove_by_moving_entries(directory / name)
        except OSError as error:
            # Except on NFS, the rename is enough. A directory that this user may not delete is
            # from another user's job, whose lease has ended.
            if not isinstance(error, PermissionError) and mounts.find_mount(directory).is_nfs:
                raise OSError(
                    error.errno,
                    f"an earlier writer's directory {name} must be deleted: {error.strerror}",
                ) from None
    _empty_trash(directory)


def _remove_by_moving_entries(fenced: Path) -> None:
    """Removes a directory in which a superseded writer may still be working, or raises OSError.

    Its entries move to the trash first. A deletion in place could damage a save that the writer is
    committing, and would fail for as long as the writer creates files or keeps one open on NFS.
    """
    deadline = time.monotonic() + _REMOVAL_TIMEOUT_S
    while True:
        try:
            for name in os.listdir(fenced):
                _move_to_trash(fenced / name, fenced.parent)
            fenced.rmdir()
            return
        except FileNotFoundError:
            return
        except OSError as error:
            is_in_use = error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY, errno.ESTALE)
            if not is_in_use or time.monotonic() > deadline:
                raise
        time.sleep(_REMOVAL_RETRY_S)


def _move_to_trash(path: Path, directory: Path) -> None:
    try:
        path.rename(files.new_trash_path(directory))
    except FileNotFoundError:
        pass
    except OSError as error:
        if error.errno not in files.DISK_FULL_ERRORS:
            raise
        _delete(path)  # on some file systems, even a rename needs space


def _empty_trash(directory: Path) -> None:
    for path in files.list_trash(directory):
        _delete(path)


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _list_staging_dirs(directory: Path) -> list[_StagingDir]:
    return [
        _StagingDir(directory / name, match["run"], int(match["generation"]))
        for name in os.listdir(directory)
        if (match := _STAGING_PATTERN.fullmatch(name))
    ]


def _check_not_in_use(directory: Path, stagings: list[_StagingDir], run: str) -> None:
    # Without an agent there is no unique run id, so only a lease tells a restart from another job.
    others = [other.path for other in stagings if other.run != run or run == STANDALONE_RUN]
    if holder := lease.find_live_holder(others):
        raise CheckpointError(_in_use_message(directory, f"another job ({holder})"))


def _in_use_message(directory: Path, user: str) -> str:
    return (
        f"{user} is using {directory}: choose another directory, or stop that job. To read its "
        "checkpoints, use elasticd.trainer.load()"
    )


def _check_no_other_writer(directory: Path, run: str, first_step: int) -> None:
    """Detects a job that used the directory while this job could not renew its lease."""
    newest = max(list_steps(directory), default=0)
    with contextlib.suppress(CorruptCheckpoint):
        if newest > first_step and read_manifest(step_dir(directory, newest), newest).run != run:
            raise CheckpointError(
                f"another job has saved step {newest} in {directory} since this job began: give "
                "each job its own directory. To continue from that step, launch this job again"
            )
