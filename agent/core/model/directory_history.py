"""What a job remembers about each of its checkpoint directories.

A restore is checked against this, so that a job never starts from step 0 after it has saved, and
never continues from a checkpoint that another job wrote in the meantime.
"""

from msgspec import Struct

from elasticd.agent.core.model import replace

_MAX_DIRECTORIES = 16


class RescuedCheckpoint(Struct, frozen=True):
    """A snapshot that was saved outside the job's checkpoint directory."""

    directory: str
    step: int
    is_automatic: bool  # it is in the state directory, which may not outlive the node


class DirectoryHistory(Struct, frozen=True):
    path: str
    generation: int = 0  # the last one that restored from it
    saved_step: int | None = None  # the newest step that the job has seen on disk there
    first_step: int | None = None  # the newest step on disk when this run first used the directory
    rescued: RescuedCheckpoint | None = (
        None  # kept until the directory has that step or a later one
    )


DirectoryHistories = tuple[DirectoryHistory, ...]


def find(histories: DirectoryHistories, path: str) -> DirectoryHistory:
    return next((one for one in histories if one.path == path), DirectoryHistory(path))


def upsert(histories: DirectoryHistories, history: DirectoryHistory) -> DirectoryHistories:
    if find(histories, history.path) == history:
        return histories
    others = [one for one in histories if one.path != history.path]
    return (*others, history)[-_MAX_DIRECTORIES:]


def after_restore(
    history: DirectoryHistory, generation: int, step: int, disk_step: int | None
) -> DirectoryHistory:
    if generation <= history.generation:
        return history
    if step == 0:  # either nothing was ever saved, or --fresh allowed it
        return DirectoryHistory(history.path, generation, first_step=0)
    first_step = max(step, disk_step or 0) if history.first_step is None else history.first_step
    return replace(history, generation=generation, first_step=first_step)


def after_save(history: DirectoryHistory, step: int) -> DirectoryHistory:
    rescued = history.rescued if history.rescued and history.rescued.step > step else None
    return replace(history, saved_step=step, rescued=rescued)


def after_rescue(history: DirectoryHistory, rescued: RescuedCheckpoint) -> DirectoryHistory:
    """The automatic copy does not replace an operator's copy of the same step."""
    if rescued.is_automatic and history.rescued and history.rescued.step >= rescued.step:
        return history
    return replace(history, rescued=rescued)


def for_next_run(histories: DirectoryHistories) -> DirectoryHistories:
    return tuple(replace(history, first_step=None) for history in histories)
