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

from elasticd.agent.snapshots import lease
from elasticd.trainer.checkpoint.errors import CheckpointError, Damaged
from elasticd.trainer.checkpoint.folder import DCP_METADATA, SEAL, read_seal, verify

KEPT_DAMAGED = 3
_STEP = re.compile(r"step-(\d{8,})")
_DAMAGED = re.compile(r"damaged-step-\d{8,}(-[0-9a-f]{4})?")
_STAGING = re.compile(r"\.staging-(\w+)-(\d+)-[0-9a-f]+")


def step_folder(directory: Path, step: int) -> Path:
    return directory / f"step-{step:08d}"


def after_step_folder(directory: Path, step: int) -> Path:
    return directory / f"after-step-{step:08d}"


def newest_after_step(directory: Path) -> tuple[int, Path] | None:
    found = ((step_of(path), path) for path in directory.glob("after-step-*"))
    return max(((step, path) for step, path in found if step is not None), default=None)


def step_of(folder: Path) -> int | None:
    """Returns the step of a checkpoint's folder, or None if it is something else."""
    found = _STEP.search(folder.name)
    return int(found[1]) if found and (folder / SEAL).exists() else None


def steps_in(directory: Path) -> list[int]:
    """The steps that have anything like a checkpoint, whole or not. The newest comes first."""
    steps = []
    for path in directory.iterdir():
        found = _STEP.fullmatch(path.name)
        if found and path == step_folder(directory, int(found[1])) and path.is_dir():
            names = os.listdir(path)
            if not names or any(n in (SEAL, DCP_METADATA) or n.endswith(".distcp") for n in names):
                steps.append(int(found[1]))
    return sorted(steps, reverse=True)


def staging_folder(directory: Path, run: str, generation: int) -> Path:
    return directory / f".staging-{run}-{generation}-{secrets.token_hex(4)}"


def take_over(staging: Path, run: str, generation: int, first_step: int | None) -> None:
    """Fences every earlier writer off, and makes the new staging folder with its lease.

    `first_step` is the newest step on disk when this run first used the directory, if it has.
    """
    directory = staging.parent
    earlier = _stagings_in(directory)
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
    for found in _stagings_in(directory):  # any other one has been made in the meantime
        if found[0] == staging.name:
            continue
        if found[1] != run or int(found[2]) >= generation:
            remove_staging(staging)
            raise CheckpointError(_in_use(directory, "a job that started at the same time"))
        remove_staging(directory / found[0])


def remove_staging(staging: Path) -> None:
    """The rename comes first, so that nobody renews a lease in a folder that is half deleted."""
    with contextlib.suppress(OSError):
        staging = _fence_off(staging)
    shutil.rmtree(staging, ignore_errors=True)


def restore_staging(staging: Path) -> None:
    """Makes the staging folder again if the directory was emptied, rather than taken over."""
    directory = staging.parent
    is_missing = _STAGING.fullmatch(staging.name) and is_fenced(staging)
    if is_missing and not (_stagings_in(directory) or steps_in(directory)):
        staging.mkdir(exist_ok=True)
        if len(_stagings_in(directory)) > 1:  # the directory was empty in the midst of a takeover
            remove_staging(staging)


def check_held(staging: Path) -> None:
    """Raises if this generation is fenced off, after which none of its saves can succeed."""
    with contextlib.suppress(OSError):  # the save reports it
        restore_staging(staging)
    if is_fenced(staging):
        raise CheckpointError(why_fenced(staging))


def is_fenced(staging: Path) -> bool:
    """A file server's trouble, or a directory that has gone with its mount, may pass."""
    with contextlib.suppress(OSError):
        return staging.name not in os.listdir(staging.parent)
    return False


def why_fenced(staging: Path) -> str:
    return f"{staging.parent} has lost this job's staging folder: another job has taken it over"


def commit(folder: Path, step: int, run: str) -> None:
    """Turns a finished folder in staging into the checkpoint of its step."""
    staging = folder.parent
    target = step_folder(staging.parent, step)
    sync(folder)
    if _is_by(run, target, step):  # a new leader has ordered the same save again
        return
    if target.exists():  # nothing that could be restored, or the job would be past this step
        set_aside(staging, step)
    folder.rename(target)
    sync(staging.parent)


def commit_after_step(folder: Path, step: int) -> None:
    staging = folder.parent
    target = after_step_folder(staging.parent, step)
    sync(folder)
    if target.exists():
        _delete(staging, target)
    folder.rename(target)
    sync(staging.parent)


def set_aside(staging: Path, step: int) -> None:
    source = step_folder(staging.parent, step)
    target = source.with_name(f"damaged-{source.name}")
    if target.exists():
        target = target.with_name(f"{target.name}-{secrets.token_hex(2)}")
    source.rename(staging / target.name).rename(target)
    ours = [p for p in staging.parent.iterdir() if _DAMAGED.fullmatch(p.name) and _is_ours(p)]
    for path in sorted(ours, key=lambda path: path.stat().st_ctime_ns)[:-KEPT_DAMAGED]:
        _delete(staging, path)


def retain(staging: Path, newest: int, keep: int) -> None:
    folders = [step_folder(staging.parent, s) for s in steps_in(staging.parent) if s <= newest]
    for folder in [folder for folder in folders if _is_ours(folder)][keep:]:
        _delete(staging, folder)


def sync(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # some file systems cannot sync a directory
            os.fsync(fd)
    finally:
        os.close(fd)


def _fence_off(staging: Path) -> Path:
    fenced = staging.with_name(f".fenced{staging.name}")
    with contextlib.suppress(FileNotFoundError):
        staging.rename(fenced)
    return fenced


def _stagings_in(directory: Path) -> list[re.Match[str]]:
    return [found for name in os.listdir(directory) if (found := _STAGING.fullmatch(name))]


def _check_not_in_use(directory: Path, stagings: list[re.Match[str]], run: str) -> None:
    """Without an agent there is no run id, so only a lease tells a restart from another job."""
    others = [directory / found[0] for found in stagings if found[1] != run or run == "alone"]
    if holder := lease.live_holder(others):
        raise CheckpointError(_in_use(directory, f"another job ({holder})"))


def _in_use(directory: Path, user: str) -> str:
    return (
        f"{user} is using {directory}: choose another directory, or stop that job. To read its "
        "checkpoints, use elasticd.trainer.load()"
    )


def _check_no_other_writer(directory: Path, run: str, first_step: int) -> None:
    """Another job can get in while this one cannot renew its lease, as in a network partition."""
    newest = max(steps_in(directory), default=0)
    with contextlib.suppress(Damaged):
        if newest > first_step and read_seal(step_folder(directory, newest), newest).run != run:
            raise CheckpointError(
                f"another job has saved step {newest} in {directory} since this job began: give "
                "each job its own directory. To continue from that step, start this job anew"
            )


def _is_by(run: str, folder: Path, step: int) -> bool:
    with contextlib.suppress(Damaged, CheckpointError):
        verify(folder, seal := read_seal(folder, step))
        return seal.run == run != "alone"
    return False


def _is_ours(folder: Path) -> bool:
    return not folder.is_symlink() and (folder / SEAL).exists()


def _delete(staging: Path, folder: Path) -> None:
    shutil.rmtree(folder.rename(staging / f"deleting-{folder.name}"))
