import os
import re
from pathlib import Path

from elasticd.trainer.checkpoint.storage.disk_format import (
    DCP_METADATA_FILE,
    MANIFEST_FILE,
)

_STEP_PATTERN = re.compile(r"step-(\d{8,})")


def step_dir(directory: Path, step: int) -> Path:
    return directory / f"step-{step:08d}"


def after_step_dir(directory: Path, step: int) -> Path:
    return directory / f"after-step-{step:08d}"


def newest_after_step(directory: Path) -> tuple[int, Path] | None:
    found = ((checkpoint_step(path), path) for path in directory.glob("after-step-*"))
    return max(((step, path) for step, path in found if step is not None), default=None)


def checkpoint_step(folder: Path) -> int | None:
    """Returns the step of a checkpoint's folder, or None if it is something else."""
    found = _STEP_PATTERN.search(folder.name)
    return int(found[1]) if found and (folder / MANIFEST_FILE).exists() else None


def list_steps(directory: Path) -> list[int]:
    """The steps that have anything like a checkpoint, whole or not. The newest comes first."""
    steps = []
    for path in directory.iterdir():
        found = _STEP_PATTERN.fullmatch(path.name)
        if found and path == step_dir(directory, int(found[1])) and path.is_dir():
            names = os.listdir(path)
            if not names or any(
                n in (MANIFEST_FILE, DCP_METADATA_FILE) or n.endswith(".distcp") for n in names
            ):
                steps.append(int(found[1]))
    return sorted(steps, reverse=True)
