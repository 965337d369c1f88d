"""Adds the loop's position to each folder of `save_state`, and reads it back.

The position is not a registered object. Accelerate would save only rank 0's, and would refuse every
folder that has another number of such objects.
"""

import contextlib
import math
import re
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import load

from elasticd.agent.runtime.ipc.accelerate_manifest import AccelerateManifest
from elasticd.trainer.accelerate import accelerate_private, state

_POSITION_NAME = "elasticd_position_{}.pkl"
_OF_RANK_0 = _POSITION_NAME.format(0)
_MAX_UNCHECKED = 16


class FolderPosition(NamedTuple):
    """Where a folder resumes. `saved` is None for a folder that was written without the loop."""

    step: int
    saved: dict[str, Any] | None = None
    epoch: int = 0
    batches: int = 0


class PositionWriter:
    """Writes this rank's position into each folder, and on rank 0 the manifest for the agent.

    With DDP, a script may call `save_state` on rank 0 alone. The manifest must then not ask for the
    other ranks' files, or the agent would take each folder for an interrupted save.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._ranks = accelerator.num_processes  # those that save
        self._unchecked: deque[tuple[int, Path]] = deque(maxlen=_MAX_UNCHECKED)

    def write(self, folder: Path, step: int, saved: dict[str, Any]) -> None:
        rank = self._accelerator.process_index
        # `weights_only=True` refuses a deque.
        data = {k: list(v) if isinstance(v, deque) else v for k, v in saved["data"].items()}
        torch.save(saved | {"data": data}, folder / _POSITION_NAME.format(rank))
        if rank == 0:
            self._write_manifest(folder, step)
            self._unchecked.append((step, folder))

    def check_other_ranks(self, step: int) -> None:
        """Looks at the folders from two steps ago, which every rank has passed by now."""
        while self._ranks > 1 and self._unchecked and self._unchecked[0][0] + 2 <= step:
            _, folder = self._unchecked[0]
            with contextlib.suppress(OSError):  # the script may have moved the folder
                if [path.name for path in folder.glob(_POSITION_NAME.format("*"))] == [_OF_RANK_0]:
                    self._ranks = 1
                    for saved_step, folder in self._unchecked:
                        self._write_manifest(folder, saved_step)
            self._unchecked.popleft()

    def _write_manifest(self, folder: Path, step: int) -> None:
        registered = len(accelerate_private.prepared_objects(self._accelerator).registered)
        AccelerateManifest(step, self._ranks, registered).write(folder)


def read_position(
    accelerator: Accelerator, folder: Path, loader: Any, step: int | None
) -> FolderPosition:
    """`step` is the script's own count, for a folder that tells it neither by file nor by name."""
    if not folder.is_dir():
        raise ValueError(f"there is no folder {folder} to resume from: correct the path")
    if manifest := AccelerateManifest.read(folder):
        path = folder / _POSITION_NAME.format(accelerator.process_index)
        path = path if path.exists() else folder / _OF_RANK_0
        return FolderPosition(manifest.step, load(path, "cpu", weights_only=True))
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
