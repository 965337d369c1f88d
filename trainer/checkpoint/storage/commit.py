import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path

from elasticd.trainer.checkpoint.errors import CheckpointError, CorruptCheckpoint
from elasticd.trainer.checkpoint.storage.disk_format import (
    MANIFEST_FILE,
    read_manifest,
    verify_files,
)
from elasticd.trainer.checkpoint.storage.paths import (
    after_step_dir,
    list_steps,
    step_dir,
)

MAX_CORRUPT_KEPT = 3
_CORRUPT_PATTERN = re.compile(r"damaged-step-\d{8,}(-[0-9a-f]{4})?")


def commit_checkpoint(folder: Path, step: int, run: str) -> None:
    """Turns a finished folder in staging into the checkpoint of its step."""
    staging = folder.parent
    target = step_dir(staging.parent, step)
    fsync_directory(folder)
    if _is_committed_by(run, target, step):  # a new leader has ordered the same save again
        return
    if target.exists():  # nothing that could be restored, or the job would be past this step
        set_aside_corrupt(staging, step)
    folder.rename(target)
    fsync_directory(staging.parent)


def commit_after_step(folder: Path, step: int) -> None:
    staging = folder.parent
    target = after_step_dir(staging.parent, step)
    fsync_directory(folder)
    if target.exists():
        _delete(staging, target)
    folder.rename(target)
    fsync_directory(staging.parent)


def set_aside_corrupt(staging: Path, step: int) -> None:
    source = step_dir(staging.parent, step)
    target = source.with_name(f"damaged-{source.name}")
    if target.exists():
        target = target.with_name(f"{target.name}-{secrets.token_hex(2)}")
    source.rename(staging / target.name).rename(target)
    ours = [
        p
        for p in staging.parent.iterdir()
        if _CORRUPT_PATTERN.fullmatch(p.name) and _is_elasticd_checkpoint(p)
    ]
    for path in sorted(ours, key=lambda path: path.stat().st_ctime_ns)[:-MAX_CORRUPT_KEPT]:
        _delete(staging, path)


def apply_retention(staging: Path, newest: int, keep: int) -> None:
    folders = [step_dir(staging.parent, s) for s in list_steps(staging.parent) if s <= newest]
    for folder in [folder for folder in folders if _is_elasticd_checkpoint(folder)][keep:]:
        _delete(staging, folder)


def fsync_directory(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # some file systems cannot sync a directory
            os.fsync(fd)
    finally:
        os.close(fd)


def _is_committed_by(run: str, folder: Path, step: int) -> bool:
    with contextlib.suppress(CorruptCheckpoint, CheckpointError):
        verify_files(folder, seal := read_manifest(folder, step))
        return seal.run == run != "alone"
    return False


def _is_elasticd_checkpoint(folder: Path) -> bool:
    return not folder.is_symlink() and (folder / MANIFEST_FILE).exists()


def _delete(staging: Path, folder: Path) -> None:
    shutil.rmtree(folder.rename(staging / f"deleting-{folder.name}"))
