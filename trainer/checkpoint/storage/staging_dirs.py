"""Staging directories, which hold uncommitted saves and fence off earlier generations.

Each generation has its own staging directory inside the checkpoint directory. Every change to the
checkpoints is a rename into or out of it. Before a generation restores, it renames all other
staging directories away. Their owners' renames then fail, so a superseded generation can neither
commit nor delete. A job may fence off another job only if that job holds no live lease.
"""

import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import NamedTuple

from elasticd.agent import lease
from elasticd.trainer.checkpoint.errors import CheckpointError, CorruptCheckpoint
from elasticd.trainer.checkpoint.storage.disk_format import STANDALONE_RUN, read_manifest
from elasticd.trainer.checkpoint.storage.paths import list_steps, step_dir

_STAGING_PATTERN = re.compile(r"\.staging-(?P<run>\w+)-(?P<generation>\d+)-[0-9a-f]+")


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
    None if the run has not used it yet.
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
    if first_step is not None:
        _check_no_other_writer(directory, run, first_step)
    # Delete before creating anything, in case the disk is full.
    for other in earlier:
        _fence_off(other.path)
    for fenced in directory.glob(".fenced.staging-*"):
        shutil.rmtree(fenced, ignore_errors=True)
    staging.mkdir()
    lease.renew(staging)
    # Any other staging directory that exists now belongs to a concurrent takeover.
    for other in _list_staging_dirs(directory):
        if other.path == staging:
            continue
        if other.run != run or other.generation >= generation:
            remove_staging_dir(staging)
            raise CheckpointError(_in_use_message(directory, "a job that started at the same time"))
        remove_staging_dir(other.path)


def remove_staging_dir(staging: Path) -> None:
    """Renames the directory first, so that no process renews a lease in it during the deletion."""
    with contextlib.suppress(OSError):
        staging = _fence_off(staging)
    shutil.rmtree(staging, ignore_errors=True)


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


def _fence_off(staging: Path) -> Path:
    fenced = staging.with_name(f".fenced{staging.name}")
    with contextlib.suppress(FileNotFoundError):
        staging.rename(fenced)
    return fenced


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
