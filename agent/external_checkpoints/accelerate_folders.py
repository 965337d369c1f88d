"""Inspects the folders that Accelerate's `save_state` writes. The functions block.

Such a folder has no file that marks it as complete. Each rank writes its random states after its
other files, and rank 0 then writes one file for each registered object.
"""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

from elasticd.agent.external_checkpoints import file_formats
from elasticd.agent.runtime.ipc.accelerate_manifest import AccelerateManifest
from elasticd.agent.spec import Framework, ResumeSpec

# With automatic naming, Accelerate takes each entry of this directory for a checkpoint.
_AUTOMATIC_DIRECTORY = "checkpoints"
_STATE_FILE = re.compile(
    r"random_states_\d+\.pkl|optimizer.*|pytorch_model(_fsdp.*|_\d+)?|elasticd_.*"
)
_REGISTERED_OBJECTS = "custom_checkpoint_*.pkl"
_MAX_COUNT = 1 << 20


def is_state_folder(path: Path, names: Collection[str]) -> bool:
    """Returns False for a model or samples that the script has saved under a similar name."""
    return is_automatic(path) or not names or any(map(_STATE_FILE.fullmatch, names))


def is_automatic(path: Path) -> bool:
    return path.parent.name == _AUTOMATIC_DIRECTORY and path.name.startswith("checkpoint_")


def allows_other_files(spec: ResumeSpec) -> bool:
    """Returns False if a file of elasticd's in the checkpoint directory could crash Accelerate."""
    is_accelerate = spec.layout.framework is Framework.ACCELERATE
    return not (is_accelerate and spec.directory.name == _AUTOMATIC_DIRECTORY)


def find_missing_part(path: Path, names: Collection[str]) -> str | None:
    """Describes what an interrupted save has left missing or truncated."""
    try:
        manifest = AccelerateManifest.read(path)
    except ValueError as error:
        return str(error)
    # Without a manifest the world size is unknown. `load_state` needs no other rank's file.
    ranks = manifest.world_size if manifest else 1
    objects = manifest.registered_objects if manifest else _count_objects_of_previous(path)
    for pattern, count in (("random_states_{}.pkl", ranks), ("custom_checkpoint_{}.pkl", objects)):
        for name in map(pattern.format, range(min(count, _MAX_COUNT))):
            if name not in names:
                return f"it has no {name}"
    for name in sorted(names):
        if name.endswith(".pkl") and not file_formats.is_complete(path / name):
            return f"{name} is truncated"
    return None


def read_step(path: Path) -> int | None:
    """Returns the step, if known. N counts epochs in `epoch_N`, and saves in `checkpoint_N`."""
    with contextlib.suppress(ValueError):
        if manifest := AccelerateManifest.read(path):
            return manifest.step
    found = re.fullmatch(r"(?:step_|checkpoint-)(\d{1,15})", path.name)
    return int(found[1]) if found else None


def are_numbered_alike(names: Collection[str]) -> bool:
    """Returns whether the numbers in the names all count the same thing, and so give an order."""
    return len({name.rstrip("0123456789") for name in names}) == 1


def _count_objects_of_previous(path: Path) -> int:
    """Returns the number of registered objects in the folder before this one, if this is the last.

    An interrupted save is always the last. Any other difference is a change to the script.
    """
    prefix = path.name.rstrip("0123456789")
    numbered = {
        int(number): other
        for other in path.parent.iterdir()
        if other.name.startswith(prefix) and (number := other.name[len(prefix) :]).isdecimal()
    }
    folders = [numbered[number] for number in sorted(numbered)]
    if len(folders) < 2 or folders[-1] != path:
        return 0
    return len(list(folders[-2].glob(_REGISTERED_OBJECTS)))
