"""The stored format of a position. Field names are part of that format."""

import msgspec

from elasticd.trainer.data_position.generators import States
from elasticd.trainer.data_position.workers import WorkerStates


class EpochHistory(msgspec.Struct):
    """What it takes to repeat an epoch up to its latest batch."""

    start: States  # before `iter(loader)`
    reuses_workers: bool = False  # the persistent workers of an earlier epoch load this one
    # By batch number: the earlier states of the generators from which the batch drew in the main
    # process. Only the first batch and the latest ones are kept.
    draws: dict[int, States] = {}
    first_indices: str = ""  # shows whether the sampler has repeated its order
    fetched: int = 0  # the batches that the loader has yielded
    is_exhausted: bool = False
    elapsed_s: float = 0.0


class LoaderPosition(msgspec.Struct):
    """Where the next iteration of a loader begins."""

    history: EpochHistory | None = None  # without it, the generators decide as in any new epoch
    done: int = 0  # the first batch to yield
    load_from: int = 0  # the first batch to load. Those before `done` are discarded
    is_over: bool = False  # the next iteration is a new epoch
    uses_loader_state: bool = False  # the loader's own state leads to `load_from`
    # A `StatefulDataLoader` does not count batches that were skipped by index.
    ignores_loader_state: bool = False
    worker_states: WorkerStates = {}  # before the batch `load_from`
    # At the time of the snapshot:
    own_states: States = {}
    persistent_worker_states: WorkerStates = {}
    persistent_seed_state: bytes = b""  # of the generator that seeded the persistent workers


class SavedPosition(msgspec.Struct):
    world_size: int
    num_workers: int
    length: int | None  # in batches
    done: int  # as the script counts, which differs from `point.done` under Accelerate
    point: LoaderPosition
    iteration: int = 0  # the epoch of a loader that Accelerate has prepared


def scale_position(saved: SavedPosition, world_size: int, length: int | None) -> int:
    """Returns the batch that lies at the same share of the epoch as the saved one.

    A loader whose length is unknown is taken to have its data divided among the ranks.
    """
    by_world_size = saved.done * saved.world_size // world_size
    if not length or not saved.length:
        return by_world_size
    if saved.done >= saved.length or length == saved.length or world_size == saved.world_size:
        return min(saved.done * length // saved.length, length)
    return min(by_world_size, length)
