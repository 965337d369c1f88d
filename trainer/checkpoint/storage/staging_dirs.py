"""The directory of checkpoints. Whatever changes it is a rename into or out of a staging folder.

    step-00000100/             a checkpoint
    .staging-RUN-3-1f0c/       generation 3's unfinished saves
    damaged-step-00000120/     one that a restore passed over
    after-step-00000130/       the state at an exit that may have come after step 130

That is also the fence. Before it restores, a generation renames all other staging folders away.
Their owners' renames then fail, so a superseded generation can neither commit nor delete. Another
job may do that only if nobody holds a lease in those folders.
"""

import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path

from elasticd.agent import lease
from elasticd.trainer.checkpoint.errors import CheckpointError, CorruptCheckpoint
from elasticd.trainer.checkpoint.storage.disk_format import (
    read_manifest,
)
from elasticd.trainer.checkpoint.storage.paths import (
    list_steps,
    step_dir,
)

_STAGING_PATTERN = re.compile(r"\.staging-(\w+)-(\d+)-[0-9a-f]+")


def new_staging_dir(directory: Path, run: str, generation: int) -> Path:
    return directory / f".staging-{run}-{generation}-{secrets.token_hex(4)}"


def take_over(staging: Path, run: str, generation: int, first_step: int | None) -> None:
    """Fences every earlier writer off, and makes the new staging folder with its lease.

    `first_step` is the newest step on disk when this run first used the directory, if it has.
    """
    directory = staging.parent
    earlier = _list_staging_dirs(directory)
    for found in earlier:
        if found[1] == run and int(found[2]) > generation:
            raise CheckpointError(f"generation {found[2]} has taken {directory} over")
    _check_not_in_use(directory, earlier, run)
    if first_step is not None:
        _check_no_other_writer(directory, run, first_step)
    # Renaming and deleting come first, since they make room on a full disk.
    for found in earlier:
        _fence_off(directory / found[0])
    for fenced in directory.glob(".fenced.staging-*"):
        shutil.rmtree(fenced, ignore_errors=True)
    staging.mkdir()
    lease.renew(staging)
    for found in _list_staging_dirs(directory):  # any other one has been made in the meantime
        if found[0] == staging.name:
            continue
        if found[1] != run or int(found[2]) >= generation:
            remove_staging_dir(staging)
            raise CheckpointError(_in_use_message(directory, "a job that started at the same time"))
        remove_staging_dir(directory / found[0])


def remove_staging_dir(staging: Path) -> None:
    """The rename comes first, so that nobody renews a lease in a folder that is half deleted."""
    with contextlib.suppress(OSError):
        staging = _fence_off(staging)
    shutil.rmtree(staging, ignore_errors=True)


def recreate_if_deleted(staging: Path) -> None:
    """Makes the staging folder again if the directory was emptied, rather than taken over."""
    directory = staging.parent
    is_missing = _STAGING_PATTERN.fullmatch(staging.name) and is_fenced(staging)
    if is_missing and not (_list_staging_dirs(directory) or list_steps(directory)):
        staging.mkdir(exist_ok=True)
        if (
            len(_list_staging_dirs(directory)) > 1
        ):  # the directory was empty in the midst of a takeover
            remove_staging_dir(staging)


def check_not_fenced(staging: Path) -> None:
    """Raises if this generation is fenced off, after which none of its saves can succeed."""
    with contextlib.suppress(OSError):  # the save reports it
        recreate_if_deleted(staging)
    if is_fenced(staging):
        raise CheckpointError(fenced_message(staging))


def is_fenced(staging: Path) -> bool:
    """A file server's trouble, or a directory that has gone with its mount, may pass."""
    with contextlib.suppress(OSError):
        return staging.name not in os.listdir(staging.parent)
    return False


def fenced_message(staging: Path) -> str:
    return f"{staging.parent} has lost this job's staging folder: another job has taken it over"


def _fence_off(staging: Path) -> Path:
    fenced = staging.with_name(f".fenced{staging.name}")
    with contextlib.suppress(FileNotFoundError):
        staging.rename(fenced)
    return fenced


def _list_staging_dirs(directory: Path) -> list[re.Match[str]]:
    return [found for name in os.listdir(directory) if (found := _STAGING_PATTERN.fullmatch(name))]


def _check_not_in_use(directory: Path, stagings: list[re.Match[str]], run: str) -> None:
    """Without an agent there is no run id, so only a lease tells a restart from another job."""
    others = [directory / found[0] for found in stagings if found[1] != run or run == "alone"]
    if holder := lease.find_live_holder(others):
        raise CheckpointError(_in_use_message(directory, f"another job ({holder})"))


def _in_use_message(directory: Path, user: str) -> str:
    return (
        f"{user} is using {directory}: choose another directory, or stop that job. To read its "
        "checkpoints, use elasticd.trainer.load()"
    )


def _check_no_other_writer(directory: Path, run: str, first_step: int) -> None:
    """Another job can get in while this one cannot renew its lease, as in a network partition."""
    newest = max(list_steps(directory), default=0)
    with contextlib.suppress(CorruptCheckpoint):
        if newest > first_step and read_manifest(step_dir(directory, newest), newest).run != run:
            raise CheckpointError(
                f"another job has saved step {newest} in {directory} since this job began: give "
                "each job its own directory. To continue from that step, start this job anew"
            )
