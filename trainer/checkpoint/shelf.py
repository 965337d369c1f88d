"""The directory of checkpoints. Whatever changes it is a rename into or out of a staging folder.

    step-00000100/             a checkpoint
    .staging-RUN-3-1f0c/       generation 3's unfinished saves
    damaged-step-00000120/     one that a restore passed over

That is also the fence. Before it restores, a generation renames all other staging folders away.
Their owners' renames then fail, so a superseded generation can neither commit nor delete.
"""

import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path

from elasticd.trainer.checkpoint.errors import CheckpointError, Damaged
from elasticd.trainer.checkpoint.folder import DCP_METADATA, SEAL, read_seal, verify

KEPT_DAMAGED = 3
_STEP = re.compile(r"step-(\d{8,})")
_DAMAGED = re.compile(r"damaged-step-\d{8,}(-[0-9a-f]{4})?")
_STAGING = re.compile(r"\.staging-(\w+)-(\d+)-[0-9a-f]+")


def step_folder(directory: Path, step: int) -> Path:
    return directory / f"step-{step:08d}"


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


def take_over(staging: Path, run: str, generation: int) -> None:
    """Fences every earlier writer off, and makes the new staging folder."""
    directory = staging.parent
    earlier = [found for name in os.listdir(directory) if (found := _STAGING.fullmatch(name))]
    for found in earlier:
        if found[1] == run and int(found[2]) > generation:
            raise CheckpointError(f"generation {found[2]} has taken {directory} over")
    # Renaming and deleting come first, since they make room on a full disk.
    for found in earlier:
        with contextlib.suppress(FileNotFoundError):
            (directory / found[0]).rename(directory / f".fenced{found[0]}")
    for fenced in directory.glob(".fenced.staging-*"):
        shutil.rmtree(fenced, ignore_errors=True)
    staging.mkdir()


def check_held(staging: Path) -> None:
    """Raises if this generation is fenced off, after which none of its saves can succeed."""
    if is_fenced(staging):
        raise CheckpointError(why_fenced(staging))


def is_fenced(staging: Path) -> bool:
    """A file server's trouble, or a directory that has gone with its mount, may pass."""
    with contextlib.suppress(OSError):
        return staging.name not in os.listdir(staging.parent)
    return False


def why_fenced(staging: Path) -> str:
    return f"{staging.parent} was emptied, or another job or a later generation has taken it over"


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


def _is_by(run: str, folder: Path, step: int) -> bool:
    with contextlib.suppress(Damaged, CheckpointError):
        verify(folder, seal := read_seal(folder, step))
        return seal.run == run != "alone"
    return False


def _is_ours(folder: Path) -> bool:
    return not folder.is_symlink() and (folder / SEAL).exists()


def _delete(staging: Path, folder: Path) -> None:
    shutil.rmtree(folder.rename(staging / f"deleting-{folder.name}"))
