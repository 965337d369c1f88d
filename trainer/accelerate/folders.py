"""Adds the loop's position to each folder of `save_state`, and reads it back.

The position is not a registered object. Accelerate would save only rank 0's, and would refuse every
folder that has another number of such objects.
"""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator

from elasticd.agent.runtime.ipc.accelerate_manifest import AccelerateManifest
from elasticd.trainer.accelerate import accelerate_private, state

_POSITION_NAME = "elasticd_position_{}.pkl"


class FolderPosition(NamedTuple):
    """Where a folder resumes. `saved` is None for a folder that was written without the loop."""

    step: int
    saved: dict[str, Any] | None = None
    epoch: int = 0
    batches: int = 0


def write_position(accelerator: Accelerator, folder: Path, step: int, saved: object) -> None:
    rank = accelerator.process_index
    torch.save(saved, folder / _POSITION_NAME.format(rank))
    if rank == 0:
        registered = len(accelerate_private.prepared_objects(accelerator).registered)
        AccelerateManifest(step, accelerator.num_processes, registered).write(folder)


def read_position(
    accelerator: Accelerator, folder: Path, loader: Any, step: int | None
) -> FolderPosition:
    """`step` is the script's own count, for a folder that tells it neither by file nor by name."""
    if not folder.is_dir():
        raise ValueError(f"there is no folder {folder} to resume from: correct the path")
    if manifest := AccelerateManifest.read(folder):
        path = folder / _POSITION_NAME.format(accelerator.process_index % manifest.world_size)
        # `load_state` unpickles this folder's registered objects in the same way.
        return FolderPosition(manifest.step, torch.load(path, "cpu", weights_only=False))
    named = re.fullmatch(r"(step_|checkpoint-|epoch_)(\d+)", folder.name)
    accumulation = accelerator.gradient_accumulation_steps
    steps_per_epoch = _count_steps_per_epoch(loader, accumulation)
    if step is None and named and named[1] != "epoch_":
        step = int(named[2])
    elif step is None and named and steps_per_epoch:
        step = (int(named[2]) + 1) * steps_per_epoch
    if step is None:
        raise ValueError(
            f"{folder} was saved without ElasticLoop, and its name does not tell the step: pass "
            "ElasticLoop the number of optimizer steps as resume_step"
        )
    epoch, steps = divmod(step, steps_per_epoch) if steps_per_epoch else (0, step)
    return FolderPosition(step, None, epoch, steps * accumulation)


def continue_numbering(accelerator: Accelerator) -> None:
    """Makes automatic naming go on after the existing folders. `load_state` leaves it at 0."""
    if directory := state.automatic_directory(accelerator):
        numbers = (path.name.partition("_")[2] for path in directory.glob("checkpoint_*"))
        following = [int(number) + 1 for number in numbers if number.isdecimal()]
        project = accelerator.project_configuration
        project.iteration = max([project.iteration, *following])


def _count_steps_per_epoch(loader: Any, accumulation: int) -> int | None:
    try:
        return math.ceil(len(loader) / accumulation)
    except TypeError:  # a stream has no length
        return None
