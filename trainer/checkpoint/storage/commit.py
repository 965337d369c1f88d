"""Commits a checkpoint: one rename moves a complete save out of the staging directory.

A restore never looks into a staging directory, so a checkpoint is either complete or invisible. A
generation that has been fenced off has lost its staging directory, and its rename fails.
"""

import contextlib
import os
from pathlib import Path

from elasticd.trainer.checkpoint.errors import CheckpointError, CorruptCheckpoint
from elasticd.trainer.checkpoint.storage import disk_format, paths, retention


def commit_checkpoint(save_dir: Path, step: int, run: str) -> None:
    """Renames a complete save to `step-N`."""
    staging = save_dir.parent
    target = paths.step_dir(staging.parent, step)
    _fsync_directory(save_dir)
    if _is_committed_by(run, target, step):  # a new leader has requested the same save again
        return
    if target.exists():
        # The job would be past this step if it had been able to restore that checkpoint.
        retention.set_aside_corrupt(staging, step)
    save_dir.rename(target)
    _fsync_directory(staging.parent)


def commit_after_step(save_dir: Path, step: int) -> None:
    """Renames a complete save to `after-step-N`, replacing any earlier one of that name."""
    staging = save_dir.parent
    target = paths.after_step_dir(staging.parent, step)
    _fsync_directory(save_dir)
    if target.exists():
        retention.delete_checkpoint(staging, target)
    save_dir.rename(target)
    _fsync_directory(staging.parent)


def _is_committed_by(run: str, path: Path, step: int) -> bool:
    """Returns whether `path` is an intact checkpoint of `step` that `run` wrote."""
    with contextlib.suppress(CorruptCheckpoint, CheckpointError):
        manifest = disk_format.read_manifest(path, step)
        disk_format.verify_files(path, manifest)
        return manifest.run == run and run != disk_format.STANDALONE_RUN
    return False


def _fsync_directory(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # some file systems cannot sync a directory
            os.fsync(fd)
    finally:
        os.close(fd)
