"""`load`: reads a checkpoint without changing its directory, which a live job may be using."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.load.loader import CheckpointLoader
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.checkpoint.storage import paths
from elasticd.trainer.client.phases import phase
from elasticd.trainer.collectives import Collectives

_MAX_ATTEMPTS = 5


@phase("loading a checkpoint", 3600)
def load(path: str | os.PathLike[str], state: Mapping[str, Any], *, step: int | None = None) -> int:
    """Loads a verified checkpoint into `state`, and returns its step.

        step = load("runs/a", {"model": model})

    `path` is a Checkpointer's directory, or one checkpoint in it. `state` may name only some of
    the saved objects. The default is the newest good checkpoint. The global random generators are
    left alone. If there is a process group, every rank makes this call.
    """
    directory, objects, ranks = (
        Path(path).absolute(),
        StatefulObjects(state),
        Collectives([CheckpointError]),
    )
    try:
        for _ in range(_MAX_ATTEMPTS):
            if (loaded := _try_to_load(directory, step, objects, ranks)) is not None:
                return loaded
    finally:
        ranks.close()
    raise CheckpointError(
        f"the checkpoints in {directory} are deleted faster than they can be read: raise `keep`"
    )


def _try_to_load(
    directory: Path, step: int | None, state: StatefulObjects, ranks: Collectives
) -> int | None:
    """Returns None if the job that owns the directory has deleted a checkpoint meanwhile."""
    listed = ranks.run_on_rank0(lambda: _list_checkpoints(directory, step))
    folders = [(found_step, Path(folder)) for found_step, folder in listed]
    restorer = CheckpointLoader(state, ranks, snapshot_client=None, restore_rng=False)
    try:
        restored = restorer.restore([], folders)
        if restored is None:
            raise CheckpointError(
                f"no checkpoint in {directory} is good ({restorer.describe_corrupt()})"
            )
    except CheckpointError:
        if ranks.run_on_rank0(lambda: all(folder.exists() for _, folder in folders)):
            raise
        return None
    restorer.warn_about_corrupt()
    return restored.step


def _list_checkpoints(directory: Path, wanted: int | None) -> list[tuple[int, str]]:
    try:
        if (own_step := paths.checkpoint_step(directory)) is not None:
            folders = {own_step: directory}
        else:
            folders = {n: paths.step_dir(directory, n) for n in paths.list_steps(directory)}
    except OSError as error:
        raise CheckpointError(f"cannot read {directory} ({error.strerror})") from None
    last_state = paths.newest_after_step(directory)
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
