"""Records one epoch of a loader, or repeats a part of a saved one."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from elasticd.trainer.data_position.generators import LoaderGenerators, States
from elasticd.trainer.data_position.saved import EpochHistory
from elasticd.trainer.data_position.workers import WorkerBatch, WorkerStates

log = logging.getLogger("elasticd")

_MAX_INDICES_CHARS = 200


class BatchMark(NamedTuple):
    """The states before a batch, from which loading can begin again at that batch."""

    worker_states: WorkerStates
    loader_state: Any


class EpochRecorder:
    """Counts the batches of one `iter(loader)`, and keeps what the latest ones depended on.

    `window` is the number of batches for which it keeps that.
    """

    def __init__(self, history: EpochHistory, generators: LoaderGenerators, window: int) -> None:
        self.history = history
        self.generators = generators
        self.worker_states: WorkerStates = {}
        self.marks: dict[int, BatchMark] = {}
        self.is_replaying = False  # the generators follow `history`, instead of adding to it
        self.is_saved = False  # a position in this epoch has been saved
        self._window = window
        self._began_at = time.monotonic() - history.elapsed_s

    def fetch(self, batches: Iterator[Any], loader_state: Any, is_drawn_here: bool) -> Any:
        """Returns the next batch. `is_drawn_here` is False if workers load the batches."""
        history = self.history
        if history.is_exhausted:
            raise StopIteration
        number = history.fetched
        self.marks[number] = BatchMark(self.worker_states, loader_state)
        if number > self._window:
            self.marks.pop(number - self._window, None)
        try:
            batch = self.draw(number, batches) if is_drawn_here else next(batches)
        except StopIteration:
            history.is_exhausted = True
            raise
        history.fetched += 1
        history.elapsed_s = time.monotonic() - self._began_at
        if type(batch) is WorkerBatch:
            self.worker_states = self.worker_states | {batch.worker_id: batch.states}
            return batch.batch
        return batch

    def draw(self, number: int, source: Iterator[Any]) -> Any:
        """Returns `next(source)`, and records or repeats the random numbers that it draws."""
        draws = self.history.draws
        if self.is_replaying:
            if number in draws:
                self.generators.set(draws[number])
            return next(source)
        before = self.generators.get()
        try:
            return next(source)
        finally:
            if number == 0:
                # A sampler usually reads its seed and its epoch now, and not in `iter()`.
                draws[0] = before
                self.generators.search()
            elif used := _changed(before, self.generators.get()):
                draws[number] = used
                if len(draws) > self._window:
                    del draws[min(draws.keys() - {0})]

    def check_order(self, first_indices: Any) -> None:
        text = repr(first_indices)[:_MAX_INDICES_CHARS]
        is_comparable = self.history.first_indices and " at 0x" not in text
        if is_comparable and text != self.history.first_indices:
            log.warning(
                "the sampler did not repeat its order, so the rest of this epoch may repeat or "
                "miss samples. Make its order depend only on a seed and on set_epoch()"
            )
        self.history.first_indices = text


class EpochReplay:
    """Repeats the fetches of a saved epoch, with generators that run apart from the script's."""

    def __init__(self, recorder: EpochRecorder, saved: EpochHistory) -> None:
        self._recorder = recorder
        self._states: States = saved.start
        self._fetches = saved.fetched + saved.is_exhausted

    @property
    def is_finished(self) -> bool:
        history = self._recorder.history
        return history.is_exhausted or history.fetched >= self._fetches

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        recorder = self._recorder
        with recorder.generators.preserved():
            recorder.generators.set(self._states)
            recorder.is_replaying = True
            try:
                yield
            finally:
                recorder.is_replaying = False
                self._states = recorder.generators.get()


class RecordedSampler:
    """Stands in for a loader's source of indices, so that batches can be skipped without loading.

    Persistent workers keep one of these for all their epochs.
    """

    def __init__(self, sampler: Any, has_workers: bool) -> None:
        self._sampler = sampler
        self._has_workers = has_workers
        self._indices: _RecordedIndices | None = None
        # Called once `iter()` has reached the sampler, just before torch draws the workers' seed.
        self.on_first_iter: Callable[[], None] | None = None
        self.ignores_first_iter = False  # new workers call `iter()` twice, and reused ones once

    def prepare(self, recorder: EpochRecorder, skipped: int, placeholders: int) -> None:
        """Makes the next epoch begin at batch `skipped`, after so many placeholders."""
        self._arguments = (recorder, skipped, placeholders)

    def skip_now(self) -> None:
        """Skips at once. A loader without workers would only get there at its first batch."""
        if self._indices:
            self._indices.skip()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self.ignores_first_iter:
            self.ignores_first_iter = False
            return iter(())
        self._indices = _RecordedIndices(iter(self._sampler), self._has_workers, *self._arguments)
        if on_first_iter := self.on_first_iter:
            self.on_first_iter = None
            on_first_iter()
        return self._indices


class _RecordedIndices(Iterator[Any]):
    def __init__(
        self,
        indices: Iterator[Any],
        has_workers: bool,
        recorder: EpochRecorder,
        skipped: int,
        placeholders: int,
    ) -> None:
        self._indices = indices
        self._has_workers = has_workers
        self._recorder = recorder
        self._skipped = skipped
        self._placeholders = placeholders
        self._number = 0

    def skip(self) -> None:
        with contextlib.suppress(StopIteration):
            while self._number < self._skipped:
                # Recording each draw would make a long skip slow, and only the first is needed.
                self._take(is_recorded=self._recorder.is_replaying or self._number == 0)

    def __next__(self) -> Any:
        self.skip()
        if self._placeholders:
            self._placeholders -= 1
            return None
        # Without workers, the recorder covers the indices together with the loading of the batch.
        return self._take(is_recorded=self._has_workers)

    def _take(self, is_recorded: bool) -> Any:
        recorder = self._recorder
        indices = recorder.draw(self._number, self._indices) if is_recorded else next(self._indices)
        if self._number == 0:
            recorder.check_order(indices)
        self._number += 1
        return indices


def _changed(before: States, after: States) -> States:
    return {key: state for key, state in before.items() if state != after.get(key)}
