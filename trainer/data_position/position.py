"""`DataPosition`: where a `DataLoader` is in its epoch, as a value for a Checkpointer's state."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch.distributed as dist
from torch.utils.data import DataLoader

from elasticd.trainer import torch_private
from elasticd.trainer.data_position import hooks
from elasticd.trainer.data_position.prepared import PreparedTracker, wrapped_loader
from elasticd.trainer.data_position.saved import EpochHistory, SavedPosition, scale_position
from elasticd.trainer.data_position.stateful import has_state
from elasticd.trainer.data_position.tracker import LoaderTracker

log = logging.getLogger("elasticd")

MAX_PREFETCHED = 2
_POSITION_KEY = "elasticd_position"
_LOADER_KEY = "loader"


def is_data_loader(value: Any) -> bool:
    """Returns False also for a subclass that does not call `DataLoader.__init__`."""
    return isinstance(value, DataLoader) and "collate_fn" in vars(_base_of(value))


def unsupported_reason(loader: Any) -> str | None:
    """Returns why `DataPosition` cannot resume this loader exactly, or None if it can."""
    if not is_data_loader(loader):
        return f"the training data is a {type(loader).__name__}, and not an ordinary DataLoader"
    if loader.num_workers > 1 and not loader.in_order:
        return "the DataLoader has in_order=False, so the order of its batches cannot be repeated"
    base = _base_of(loader)
    samplers = (base.sampler, base.batch_sampler, getattr(base.batch_sampler, "sampler", None))
    if not has_state(base) and any(map(has_state, samplers)):
        return "the DataLoader's sampler has a state of its own, which the script may restore"
    return None


class DataPosition:
    """Records the iteration of a loader, which it changes in place.

    After `load_state_dict`, the loader's next iteration yields the rest of the saved epoch. It
    draws nothing from the global generators to get there.

    `prefetched` returns how many batches the trainer has fetched but not yet trained on, at most
    `MAX_PREFETCHED`. A resumed iteration yields those again. It is not for a loader that Accelerate
    has prepared. With `is_state_interchangeable`, a loader that has a state of its own loads it at
    any world size.
    """

    def __init__(
        self,
        loader: Any,
        prefetched: Callable[[], int] | None = None,
        is_state_interchangeable: bool = False,
    ) -> None:
        self.is_resized = False  # whether the restored position is from another world size
        self._loader = loader
        self._prefetched = prefetched
        self._base = _base_of(loader)
        self._tracker = hooks.track(self._base, LoaderTracker)
        self._prepared = None if self._base is loader else hooks.track(loader, PreparedTracker)
        self._is_state_interchangeable = is_state_interchangeable
        if prefetched and not self._prepared:
            self._tracker.look_ahead = MAX_PREFETCHED

    @property
    def batches_done(self) -> int:
        """The number of batches of the current epoch that have been trained on."""
        if self._prepared:
            return self._prepared.done
        if pending := self._tracker.pending:
            return 0 if pending.is_over else pending.done
        if recorder := self._tracker.recorder:
            return max(recorder.history.fetched - (self._prefetched or int)(), 0)
        return 0

    @property
    def batches_to_replay(self) -> int:
        """The number of batches that the next iteration loads only to reach its position."""
        pending = self._tracker.pending
        if pending is None or pending.is_over:
            return 0
        discarded = self._prepared.to_discard if self._prepared else 0
        return pending.done - pending.load_from + (discarded or 0)

    def skip(self, batches: int) -> None:
        """Makes the next iteration a new epoch that lacks its first `batches` batches."""
        self._skip(batches, like=None)

    def start_new_epoch(self) -> None:
        """Drops the rest of the restored epoch, if it has not been resumed yet."""
        (self._prepared or self._tracker).start_new_epoch()

    def skip_empty_rest(self, is_on: bool = True) -> None:
        """Makes a resumed iteration go on with the next epoch, if no batch is left of its own."""
        (self._prepared or self._tracker).skips_empty_rest = is_on

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Keeps a restored position for the first iteration after the block.

        A trainer's callbacks may read the loader before its loop does.
        """
        if not self._tracker.pending or self._tracker.has_custom_state:
            yield
            return
        torch_private.drop_kept_iterator(self._base)
        with hooks.untracked(self._loader), hooks.untracked(self._base):
            # Accelerate counts each whole pass as an epoch.
            counter = {"iteration": self._loader.iteration} if self._prepared else {}
            with hooks.replaced(self._loader, counter):
                yield
        self._tracker.reset_generators()

    def state_dict(self) -> dict[str, Any]:
        done = self.batches_done
        point, loader_state = (self._prepared or self._tracker).save(self._loader, done)
        iteration = getattr(self._loader, "iteration", 0) if self._prepared else 0
        saved = SavedPosition(
            _world_size(), self._base.num_workers, self._length(), done, point, iteration
        )
        # A Checkpointer plans its snapshot again whenever the structure of the state changes. It
        # takes a string or a deque as one value, whatever they hold.
        return {
            _POSITION_KEY: msgspec.json.encode(saved).decode(),
            _LOADER_KEY: None if loader_state is None else deque([loader_state]),
        }

    def load_state_dict(self, state: Any) -> None:
        if not isinstance(state, dict) or _POSITION_KEY not in state:
            self._loader.load_state_dict(state)  # earlier releases saved the loader's own state
            return
        saved = msgspec.json.decode(state[_POSITION_KEY], type=SavedPosition)
        loader_state = state[_LOADER_KEY][0] if state[_LOADER_KEY] else None
        self._warn_of_untracked_iterator()
        self.is_resized = saved.world_size != _world_size()
        if self._prepared:
            self._loader.iteration = saved.iteration
            self._prepared.load(self._loader, saved.point, loader_state, saved.done)
        else:
            self._tracker.load(self._loader, saved.point, loader_state)
        if not self._fits(saved):
            self._approximate(saved)

    def _fits(self, saved: SavedPosition) -> bool:
        """Returns whether the saved position applies to this loader as it is."""
        if self._tracker.has_custom_state:  # the loader's own class decides what a change means
            return True
        if saved.num_workers != self._base.num_workers:
            return False
        if self._is_state_interchangeable and saved.point.uses_loader_state:
            return True
        return not self.is_resized and saved.length == self._length()

    def _approximate(self, saved: SavedPosition) -> None:
        """Continues at the same share of the epoch, when the saved batches cannot be repeated."""
        pending = self._tracker.pending
        if pending is None or pending.is_over:
            self._tracker.forget_pending(self._base)
            if self._prepared:
                self._prepared.start_new_epoch()
            return
        done = scale_position(saved, _world_size(), self._length())
        self._skip(done, like=saved.point.history)
        if not dist.is_initialized() or dist.get_rank() == 0:
            log.warning(
                "the world size, the loader's length or its number of workers has changed, so the "
                "epoch continues after batch %d (saved: %d), and may repeat or miss some samples",
                done,
                saved.done,
            )

    def _skip(self, batches: int, like: EpochHistory | None) -> None:
        (self._prepared or self._tracker).skip(self._loader, batches, like)

    def _length(self) -> int | None:
        # The length of a stream is only a hint, and asking for it makes torch check it.
        if self._tracker.is_stream:
            return None
        try:
            return len(self._loader)
        except (TypeError, NotImplementedError):  # the sampler has none
            return None

    def _warn_of_untracked_iterator(self) -> None:
        is_tracked = self._prepared or self._tracker.recorder
        if not is_tracked and torch_private.has_kept_iterator(self._base):
            log.warning(
                "iter(loader) was called before the Checkpointer was created, and that iterator "
                "does not continue from the restored position: call iter(loader) after restore()"
            )


def _base_of(loader: Any) -> Any:
    wrapped = wrapped_loader(loader)
    return loader if wrapped is None else wrapped


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1
