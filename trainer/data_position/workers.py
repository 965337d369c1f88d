"""Reports and restores the generators of a loader's worker processes.

A worker's generators run on from batch to batch. Each batch therefore brings their states to the
main process, and a restored worker starts from those instead of loading its earlier batches again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from elasticd.trainer.data_position.generators import LoaderGenerators, States, epochs_of

WorkerStates = dict[int, States]  # by the worker's id


class WorkerBatch(NamedTuple):
    """A batch on its way from a worker. torch pins the tensors in a named tuple as usual."""

    batch: Any
    worker_id: int
    states: States  # after the batch, of those generators that the worker has used


class WorkerHooks:
    """Stands in for a loader's `worker_init_fn` and `collate_fn`. Each worker has its own copy."""

    def __init__(
        self,
        worker_init_fn: Callable[[int], None] | None,
        collate_fn: Callable[[Any], Any],
        restored: WorkerStates,
    ) -> None:
        self._worker_init_fn = worker_init_fn
        self._collate_fn = collate_fn
        self._restored = restored
        self._has_collated = False

    def initialize(self, worker_id: int) -> None:
        if self._worker_init_fn:
            self._worker_init_fn(worker_id)
        worker = get_worker_info()
        assert worker is not None
        parts = {"dataset": worker.dataset, "collate_fn": self._collate_fn}
        self._worker_id = worker_id
        self._generators = LoaderGenerators(parts, is_in_worker=True)
        # A persistent worker keeps the epoch at which it was started, so epochs are always sent.
        states = self._generators.get()
        self._unused = {key: states[key] for key in states.keys() - epochs_of(states).keys()}
        self._generators.set(self._restored.get(worker_id, {}))

    def collate(self, samples: Any) -> WorkerBatch:
        batch = self._collate_fn(samples)
        if not self._has_collated:
            self._has_collated = True
            self._generators.search()
        states = self._generators.get()
        used = {key: state for key, state in states.items() if state != self._unused.get(key)}
        return WorkerBatch(batch, self._worker_id, used)
