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
    is_automatic: bool  # the copy is in the state directory, which may not outlive the node


class DirectoryHistory(Struct, frozen=True):
    path: str
    generation: int = 0  # the last generation that restored from the directory
    saved_step: int | None = None  # the newest step that the job has seen on disk there
    first_step: int | None = None  # the newest step on disk when this run first used the directory
    # Kept until the directory has that step or a later one.
    rescued: RescuedCheckpoint | None = None


DirectoryHistories = tuple[DirectoryHistory, ...]


def find(histories: DirectoryHistories, path: str) -> DirectoryHistory:
    """Returns the history of the directory, which is empty if the job has not used it."""
    return next((history for history in histories if history.path == path), DirectoryHistory(path))


def upsert(histories: DirectoryHistories, history: DirectoryHistory) -> DirectoryHistories:
    if find(histories, history.path) == history:
        return histories
    others = [other for other in histories if other.path != history.path]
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
    """Notes the copy, unless it is automatic and there already is a copy of that step."""
    if rescued.is_automatic and history.rescued and history.rescued.step >= rescued.step:
        return history
    return replace(history, rescued=rescued)


def for_next_run(histories: DirectoryHistories) -> DirectoryHistories:
    return tuple(replace(history, first_step=None) for history in histories)
