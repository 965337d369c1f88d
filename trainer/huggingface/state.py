"""Collects what a snapshot of a Trainer holds."""

import copy
import dataclasses
from collections import Counter
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from transformers import Trainer, TrainerState

from elasticd.trainer.checkpoint.state.wrappers import Interchangeable, TrainableOnly
from elasticd.trainer.frameworks.deepspeed import DeepSpeedState

# The fields of `TrainerState` that describe the process or the arguments, or are saved elsewhere.
_FIELDS_LEFT_OUT = frozenset(
    {
        "is_local_process_zero",
        "is_world_process_zero",
        "log_history",
        "max_steps",
        "num_train_epochs",
        "stateful_callbacks",
        "train_batch_size",
    }
)


def training_objects(trainer: Trainer) -> dict[str, Any]:
    """Returns the model, the optimizer and what belongs to them, once the Trainer has made them."""
    model: Any = trainer.model_wrapped
    if trainer.is_deepspeed_enabled:
        objects: dict[str, Any] = {"model": DeepSpeedState(model)}
        if model.lr_scheduler is None:
            objects["scheduler"] = trainer.lr_scheduler
    else:
        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        objects = {"model": model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}
    if leaves_out_frozen_weights(trainer):
        objects["model"] = TrainableOnly(objects["model"])
    # Buffers may differ between the ranks. The Trainer's own checkpoint has only those of rank 0.
    objects["model"] = Interchangeable(objects["model"])
    if trainer.accelerator.scaler is not None:
        objects["scaler"] = trainer.accelerator.scaler
    if (reference := changing_reference_model(trainer)) is not None:
        is_engine = trainer.is_deepspeed_enabled
        objects["reference"] = Interchangeable(
            DeepSpeedState(reference) if is_engine else reference
        )
    return objects


def leaves_out_frozen_weights(trainer: Trainer) -> bool:
    """Returns True for a PEFT model, whose own checkpoints lack the frozen weights too."""
    return bool(getattr(trainer.model, "peft_config", None))


def changing_reference_model(trainer: Trainer) -> Any:
    """Returns TRL's reference model if training changes it, and otherwise None."""
    is_synced = getattr(trainer.args, "sync_ref_model", False)
    return getattr(trainer, "ref_model", None) if is_synced else None


def exports_state(callback: object) -> bool:
    """Returns whether it is an `ExportableState`, a class that older versions do not have."""
    return any(kind.__name__ == "ExportableState" for kind in type(callback).__mro__)


class TrainerCounters:
    """The step, the epoch, the best metric and the other fields of a `TrainerState`."""

    def __init__(self, state: TrainerState) -> None:
        self._state = state
        self._names = [f.name for f in dataclasses.fields(state) if f.name not in _FIELDS_LEFT_OUT]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._state, name) for name in self._names}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self._state).update(saved)


class CallbackStates:
    """The callbacks that export their state, such as `EarlyStoppingCallback`.

    They are restored in place, because the script may refer to them.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            name: callback.state().get("attributes", {})
            for name, callback in self._callbacks().items()
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._loaded = saved

    def apply(self) -> None:
        """Gives the callbacks the state that was loaded."""
        for name, callback in self._callbacks().items():
            for attribute, value in self._loaded.get(name, {}).items():
                setattr(callback, attribute, copy.deepcopy(value))

    def _callbacks(self) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        named = {}
        for callback in self._trainer.callback_handler.callbacks:
            if exports_state(callback):
                kind = type(callback).__name__
                named[f"{kind}-{counts[kind]}"] = callback
                counts[kind] += 1
        return named
