"""The iterator that a script gets from a recorded loader."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elasticd.trainer.data_position.tracker import LoaderTracker

log = logging.getLogger("elasticd")

_NO_BLOCK = contextlib.nullcontext()


class TrackedIterator(Iterator[Any]):
    """Makes its epoch the loader's position whenever it is used.

    A script may read the loader in the middle of an epoch, to log a batch or to estimate the loss.
    Once that inner iterator is freed, the position is again that of the interrupted one.
    """

    def __init__(self, tracker: "LoaderTracker", loader: Any, original_iter: Callable[[], Any]):
        self._outer: weakref.ref[TrackedIterator] | None = None
        self._is_just_resumed = False
        self._tracker = tracker
        self._loader = loader
        self._original_iter = original_iter
        outer = tracker.iterator
        self._begin()
        # These loaders have a single position, which a new iterator replaces.
        if not (loader.persistent_workers or tracker.has_state):
            self._outer = outer

    def __next__(self) -> Any:
        tracker = self._tracker
        if tracker.pending:  # the script has called `iter()` before the restore
            self._begin()
        self._make_current()
        is_just_resumed, self._is_just_resumed = self._is_just_resumed, False
        replay = self._replay
        try:
            # The saved run had fetched these batches ahead, and has drawn their random numbers.
            with replay.running() if replay and not replay.is_finished else _NO_BLOCK:
                return tracker.fetch(self._loader, self._recorder, self._batches)
        except StopIteration:
            if not (is_just_resumed and tracker.skips_empty_rest):
                raise
        log_next_epoch()
        self._begin()
        return next(self)

    def __del__(self) -> None:
        outer = self._outer() if self._outer else None
        if outer is None or self._tracker.recorder is not self._recorder:
            return
        # The outer one may instead be left over from a look at the first batch.
        is_whole_epoch = self._recorder.history.is_exhausted
        is_outer_unused = outer._recorder.history.fetched <= 1
        if not (self._recorder.is_saved or (is_whole_epoch and is_outer_unused)):
            outer._make_current()

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def __reduce__(self) -> Any:
        """Pickles as an empty iterator. Lightning's trainer drops torch's own in the same way."""
        return iter, ((),)

    def _begin(self) -> None:
        begun = self._tracker.begin(self._loader, self._original_iter)
        self._recorder, self._batches, self._replay = begun
        self._is_just_resumed = self._replay is not None
        self._make_current()

    def _make_current(self) -> None:
        self._tracker.recorder, self._tracker.iterator = self._recorder, weakref.ref(self)


def log_next_epoch() -> None:
    log.warning(
        "the state was saved at an epoch's last batch and holds no epoch number, so the next epoch "
        "begins now. To run the code that follows an epoch first, keep the epoch in the state"
    )
