"""Follows a loader that Accelerate has prepared, which wraps a `DataLoader` and reads ahead.

Accelerate's iterator is a Python generator, which cannot be set to a position. So the wrapped
loader resumes a little early, and the batches up to the saved one pass through it unused.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from elasticd.trainer.data_position import hooks
from elasticd.trainer.data_position.epoch import EpochRecorder
from elasticd.trainer.data_position.generators import global_generators_preserved
from elasticd.trainer.data_position.iterator import log_next_epoch
from elasticd.trainer.data_position.saved import EpochHistory, LoaderPosition
from elasticd.trainer.data_position.tracker import LoaderTracker, resuming_phase

_ANY_EPOCH = sys.maxsize  # a skip applies to whichever epoch the trainer sets


def wrapped_loader(loader: Any) -> DataLoader[Any] | None:
    """Returns the loader inside one that Accelerate has prepared, or None for any other."""
    wrapped = getattr(loader, "__dict__", {}).get("base_dataloader")
    return wrapped if isinstance(wrapped, DataLoader) else None


class PreparedTracker:
    """Counts the batches that a `DataLoaderShard` or a `DataLoaderDispatcher` has yielded."""

    def __init__(self, loader: Any) -> None:
        self.done = 0  # also 0 between epochs
        self.to_discard: int | None = None  # by the next iteration, if it resumes an epoch
        self.skips_empty_rest = False  # see `DataPosition.skip_empty_rest`
        self._iteration = 0  # the epoch that it resumes
        self._wrapped = loader.base_dataloader
        self._tracker = hooks.track(self._wrapped, LoaderTracker)
        # A dispatcher loads on rank 0 only, and sends each batch in a collective.
        self._is_dispatcher = "slice_fn" in vars(loader)
        is_tensor_parallel = getattr(loader, "submesh_tp", None)
        joins_batches = self._is_dispatcher and not (loader.split_batches or is_tensor_parallel)
        self._fetches_per_batch = loader.state.num_processes if joins_batches else 1
        self._tracker.look_ahead = 2 * self._fetches_per_batch

    def iterate(self, loader: Any, original_iter: Callable[[], Any]) -> Iterator[Any]:
        interrupted = self._tracker.recorder, self.done
        self._choose_epoch(loader)
        return self._batches(loader, original_iter, interrupted)

    def _choose_epoch(self, loader: Any) -> None:
        if self.to_discard is None:
            self.done = 0
        elif loader.iteration > self._iteration:
            self.start_new_epoch()

    def _batches(
        self,
        loader: Any,
        original_iter: Callable[[], Any],
        interrupted: tuple[EpochRecorder | None, int],
    ) -> Iterator[Any]:
        self._choose_epoch(loader)  # the restore may have come after `iter()`
        to_discard, self.to_discard = self.to_discard, None
        batches = original_iter()
        if to_discard is not None:
            self._discard(batches, to_discard)
        done = first = self.done
        try:
            for batch in batches:
                self.done = done = done + 1
                yield batch
                if self._tracker.pending:  # the script has kept this iterator through a restore
                    loader.end()
                    break
            else:
                self.done = 0
                if to_discard is None or done > first or not self.skips_empty_rest:
                    return
                log_next_epoch()
        finally:
            del batches  # frees the wrapped loader's iterator, which may hand the position back
            if interrupted[0] and interrupted[0] is self._tracker.recorder:
                self.done = self.done if self._tracker.pending else interrupted[1]
        yield from self.iterate(loader, original_iter)

    def save(self, loader: Any, done: int) -> tuple[LoaderPosition, Any]:
        recorder = self._tracker.recorder
        fetched = recorder.history.fetched if recorder else 0
        first = min(self._first_needed(done, self._tracker.has_state), fetched)
        return self._tracker.save(self._wrapped, first if done else fetched)

    def load(self, loader: Any, point: LoaderPosition, state: Any, done: int) -> None:
        self._tracker.load(self._wrapped, point, state)
        self._resume_at(loader, done, self._tracker.has_state)
        if not self._tracker.pending:  # the saved run had not begun to iterate
            self.to_discard = None

    def skip(self, loader: Any, batches: int, like: EpochHistory | None) -> None:
        self._tracker.skip(self._wrapped, self._first_needed(batches, uses_state=False), like)
        self._resume_at(loader, batches, uses_state=False)
        if like is None:
            self._iteration = _ANY_EPOCH

    def start_new_epoch(self) -> None:
        if self.to_discard is not None:
            self._tracker.start_new_epoch()
            self.done, self.to_discard = 0, None

    def _first_needed(self, done: int, uses_state: bool) -> int:
        """Returns the batch of the wrapped loader at which to resume after `done` batches."""
        # A dispatcher pads its last batch with its first, and a long replay on rank 0 alone would
        # make the other ranks' collective time out.
        if self._is_dispatcher and not uses_state:
            return 0
        # Accelerate ends an epoch properly only if it has yielded the last batch.
        return max(done - 1, 0) * self._fetches_per_batch

    def _resume_at(self, loader: Any, done: int, uses_state: bool) -> None:
        self.done, self._iteration = done, loader.iteration
        self.to_discard = done - self._first_needed(done, uses_state) // self._fetches_per_batch
        if not done and self._tracker.pending and self._tracker.pending.history:
            self.start_new_epoch()

    def _discard(self, batches: Iterator[Any], count: int) -> None:
        history = self._tracker.pending.history if self._tracker.pending else None
        preserved = global_generators_preserved() if history else contextlib.nullcontext()
        with resuming_phase(self.done, history.elapsed_s if history else 0), preserved:
            for _ in itertools.islice(batches, count):
                pass
