"""`load`: reads a checkpoint without changing its directory, which a live job may be using."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elasticd.trainer.checkpoint import shelf
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.restorer import Restorer
from elasticd.trainer.checkpoint.stateful import State
from elasticd.trainer.phases import phase

_ATTEMPTS = 5


@phase("loading a checkpoint", 3600)
def load(path: str | os.PathLike[str], state: Mapping[str, Any], *, step: int | None = None) -> int:
    """Loads a verified checkpoint into `state`, and returns its step.

        step = load("runs/a", {"model": model})

    `path` is a Checkpointer's directory, or one checkpoint in it. `state` may name only some of
    the saved objects. The default is the newest good checkpoint. The global random generators are
    left alone. If there is a process group, every rank makes this call.
    """
    directory, objects, ranks = Path(path).absolute(), State(state), Ranks()
    try:
        for _ in range(_ATTEMPTS):
            if (loaded := _try_to_load(directory, step, objects, ranks)) is not None:
                return loaded
    finally:
        ranks.close()
    raise CheckpointError(
        f"the checkpoints in {directory} are deleted faster than they can be read: raise `keep`"
    )


def _try_to_load(directory: Path, step: int | None, state: State, ranks: Ranks) -> int | None:
    """Returns None if the job that owns the directory has deleted a checkpoint meanwhile."""
    listed = ranks.on_first(lambda: _list_checkpoints(directory, step))
    folders = [(found_step, Path(folder)) for found_step, folder in listed]
    restorer = Restorer(state, ranks, desk=None, generators=False)
    try:
        restored = restorer.restore([], folders)
        if restored is None:
            raise CheckpointError(f"no checkpoint in {directory} is good ({restorer.problems()})")
    except CheckpointError:
        if ranks.on_first(lambda: all(folder.exists() for _, folder in folders)):
            raise
        return None
    restorer.warn_of_damage()
    return restored.step


def _list_checkpoints(directory: Path, wanted: int | None) -> list[tuple[int, str]]:
    try:
        if (own_step := shelf.step_of(directory)) is not None:
            folders = {own_step: directory}
        else:
            folders = {n: shelf.step_folder(directory, n) for n in shelf.steps_in(directory)}
    except OSError as error:
        raise CheckpointError(f"cannot read {directory} ({error.strerror})") from None
    last_state = shelf.newest_after_step(directory)
    if wanted is None and last_state and last_state[0] >= max(folders, default=0):
        raise CheckpointError(
            f"the newest state in {directory} is not that of a whole step: pass {last_state[1]} to "
            "read it, or `step=` for a checkpoint"
        )
    if not folders:
        raise CheckpointError(f"{directory} has no checkpoints")
    if wanted is not None and wanted not in folders:
        steps = ", ".join(map(str, list(folders)[:10]))
        raise CheckpointError(f"{directory} has no checkpoint of step {wanted}: it has {steps}")
    return [(step, str(folder)) for step, folder in folders.items() if wanted in (None, step)]
