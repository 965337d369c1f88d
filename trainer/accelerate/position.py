"""`TrainingPosition`: the part of a loop's state that `save_state` does not restore."""

import contextlib
from collections.abc import Sequence
from typing import Any

from accelerate import Accelerator

from elasticd.trainer import data_position
from elasticd.trainer.accelerate.folders import FolderPosition
from elasticd.trainer.frameworks.ddp_buckets import DdpBuckets


class TrainingPosition:
    """The epoch, the place in it and its order, the accumulation counter, and DDP's buckets."""

    def __init__(self, accelerator: Accelerator, loader: Any, models: Sequence[Any]) -> None:
        self.epoch = 0  # the current one, or the next one if the loop is between two
        self.is_in_epoch = False
        self._accelerator = accelerator
        self._loader = loader
        self._data = data_position.DataPosition(loader)
        self._buckets = [DdpBuckets(model) for model in models]
        self._reservation = contextlib.ExitStack()

    @property
    def batches_done(self) -> int:
        return self._data.batches_done

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "is_in_epoch": self.is_in_epoch,
            "accumulated": self._accelerator.step,
            "data": self._data.state_dict(),
            "buckets": [buckets.state_dict() for buckets in self._buckets],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.epoch, self.is_in_epoch = saved["epoch"], saved["is_in_epoch"]
        self._accelerator.step = saved["accumulated"]
        self._data.load_state_dict(saved["data"])
        if not self.is_in_epoch:  # the script may have left the last epoch early
            self._data.start_new_epoch()
        for buckets, state in zip(self._buckets, saved["buckets"], strict=False):
            buckets.load_state_dict(state)

    def go_to(self, found: FolderPosition) -> None:
        """Takes a folder's position. Without a saved one, the epoch's order is a new one."""
        if found.saved:
            self.load_state_dict(found.saved)
            return
        self.epoch = found.epoch
        self._loader.set_epoch(found.epoch)
        self._data.skip(found.batches)

    def finish_restore(self) -> None:
        """Runs collectives, so all ranks must call it."""
        for buckets in self._buckets:
            buckets.rebuild()
        if self.batches_done:  # the script may read a sample from the loader before it trains
            self._reservation.enter_context(self._data.reserved())

    def begin_batches(self) -> None:
        self._reservation.close()
        self.is_in_epoch = True

    def close(self) -> None:
        self._reservation.close()
        for buckets in self._buckets:
            buckets.close()
