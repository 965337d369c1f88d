"""The position in a Trainer's data, and what is needed to create its loaders again."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset

from elasticd.trainer import data_position
from elasticd.trainer.checkpoint.state.state_dict import get_rng_states, set_rng_states
from elasticd.trainer.lightning import lightning_private
from elasticd.trainer.lightning.state import datamodule_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

log = logging.getLogger("elasticd")

_MAX_REPLAYED_BATCHES = 2000


class TrainerLoaders:
    """Records the training loaders from their creation on.

    A restore calls `train_dataloader` with the epoch, the generators and the DataModule's state of
    the original call, so that the saved positions refer to the same data.
    """

    def __init__(self, trainer: Trainer, interceptor: lightning_private.Interceptor) -> None:
        self._trainer = trainer
        self._positions: list[data_position.DataPosition] = []
        self._creation: dict[str, Any] = {}
        self._epoch_generators: dict[str, Any] = {}  # as `on_train_epoch_start` found them
        self._are_new = False
        self._restored: dict[str, Any] = {}
        self.reason: str | None = "the training loader was created before elasticd could record it"
        self.is_in_epoch = False
        interceptor.wrap(trainer, lightning_private.SET_UP_LOADERS, self._set_up)
        interceptor.wrap(trainer, lightning_private.LOAD_LOADER_STATES, self._record_positions)

    def state_dict(self) -> dict[str, Any]:
        if not self._epoch_generators or self.reason:
            return {}
        validation_loaders = lightning_private.validation_loaders(self._trainer)
        return {
            "creation": self._creation,
            "epoch_generators": self._epoch_generators,
            "is_in_epoch": self.is_in_epoch,
            "size": self._size(),
            "positions": [position.state_dict() for position in self._positions],
            "validation": list(map(_get_validation_state, validation_loaders)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state
        self.is_in_epoch = state["is_in_epoch"]

    def recreate(self) -> None:
        """Creates the loaders of the restored state. It changes the global generators."""
        trainer, creation = self._trainer, self._restored["creation"]
        restored, self._restored = self._restored, {}
        if creation["datamodule"]:
            datamodule_of(trainer).load_state_dict(copy.deepcopy(creation["datamodule"]))
        set_rng_states(creation["generators"])
        lightning_private.recreate_loaders(trainer, creation["epoch"])
        self._restored = restored
        if restored["validation"]:
            lightning_private.set_up_validation_loaders(trainer)

    def finish_restore(self) -> None:
        """Makes the next `iter` of each loader continue from the restored position."""
        saved, self._restored = self._restored, {}
        self._epoch_generators = saved["epoch_generators"]
        validation_loaders = lightning_private.validation_loaders(self._trainer)
        for loader, state in zip(validation_loaders, saved["validation"], strict=False):
            _set_validation_state(loader, state)
        loaders = lightning_private.training_loaders(self._trainer)
        for loader, position, state in zip(
            loaders, self._positions, saved["positions"], strict=False
        ):
            # With other batches, a plain loader starts again, as from Lightning's own checkpoint.
            if saved["size"] == self._size() or hasattr(loader, "state_dict"):
                position.load_state_dict(state)
            if not self.is_in_epoch:
                position.start_new_epoch()
            elif position.batches_to_replay > _MAX_REPLAYED_BATCHES:
                log.warning(
                    "the training stream starts again, because skipping %d batches would take too "
                    "long: use torchdata's StatefulDataLoader, and give the dataset a state_dict",
                    position.batches_to_replay,
                )
                position.start_new_epoch()

    def _size(self) -> list[float]:
        trainer = self._trainer
        return [trainer.world_size, trainer.num_training_batches]

    def _set_up(self, set_up: Callable[[], None]) -> None:
        """Lightning makes this call before each epoch. Most calls keep the existing loaders."""
        if self._restored:  # the loaders must stay, and the epoch's hooks may be about to run again
            set_rng_states(self._restored["epoch_generators"])
            return
        creation = {
            "epoch": self._trainer.current_epoch,
            "generators": get_rng_states(),
            "datamodule": self._copy_datamodule_state(),
        }
        self._are_new = False
        set_up()
        if self._are_new:
            self._creation = creation
        self._epoch_generators = get_rng_states()

    def _copy_datamodule_state(self) -> dict[str, Any] | None:
        # There may be no DataModule, and its hook may need the loaders that do not exist yet.
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            return copy.deepcopy(dict(datamodule_of(self._trainer).state_dict()))
        return None

    def _record_positions(self, load_loader_states: Callable[[], None]) -> None:
        load_loader_states()
        self._are_new = True
        loaders = lightning_private.training_loaders(self._trainer)
        self.reason = self._find_reason(loaders)
        prefetched = functools.partial(lightning_private.prefetched_batches, self._trainer)
        self._positions = [
            data_position.DataPosition(loader, prefetched) for loader in loaders if not self.reason
        ]

    def _find_reason(self, loaders: list[Any]) -> str | None:
        if reason := next(filter(None, map(data_position.unsupported_reason, loaders)), None):
            return reason
        if len(loaders) > 1:
            mode = lightning_private.combination_mode(self._trainer)
            if mode == "max_size" or any(math.isinf(_length(loader)) for loader in loaders):
                return f"a CombinedLoader in mode {mode} may have loaders that have ended"
        if self._copy_datamodule_state() and any(map(_may_be_moved_by_script, loaders)):
            return (
                "the DataModule's state may hold a position in its own sampler or dataset: "
                "use torchdata's StatefulDataLoader"
            )
        return None


def _length(loader: Any) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return math.inf


def _may_be_moved_by_script(loader: Any) -> bool:
    if hasattr(loader, "state_dict"):
        return False
    samplers = [each for each in (loader.sampler, loader.batch_sampler) if each is not None]
    is_custom = any(not type(each).__module__.startswith("torch.") for each in samplers)
    return is_custom or isinstance(loader.dataset, IterableDataset)


def _get_validation_state(loader: Any) -> dict[str, Any]:
    generator = getattr(loader, "generator", None)
    return {
        "has_workers": lightning_private.has_persistent_workers_running(loader),
        "generator": generator and generator.get_state(),
    }


def _set_validation_state(loader: Any, state: dict[str, Any]) -> None:
    # Starting the workers draws a seed from the generator that dropout uses too.
    if state["has_workers"]:
        iter(loader)
    if state["generator"] is not None and getattr(loader, "generator", None):
        loader.generator.set_state(state["generator"])
