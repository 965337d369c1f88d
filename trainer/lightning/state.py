"""The state of a Trainer other than its weights, optimizers, schedulers and data."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

import torch

from elasticd.trainer.lightning import lightning_private, support

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The script gives the hyperparameters again, and they may be of any class.
_HYPERPARAMETER_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")
_SAVED_ELSEWHERE = ("optimizer_states", "lr_schedulers")


class TrainerState:
    """Saves Lightning's checkpoint dictionary, and what an exact resume needs in addition.

    The dictionary passes through the script's `on_save_checkpoint` and `on_load_checkpoint` hooks.
    The model must be restored before this object, because those hooks get its live weights.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._restored: dict[str, Any] = {}
        self.is_ready = False  # the script's hooks may fail until training has begun
        self.is_dumping = False

    def state_dict(self) -> dict[str, Any]:
        if not self.is_ready:
            return {}
        trainer = self._trainer
        parameters = dict(self._module.named_parameters())
        savers = support.callbacks_of(trainer, "ModelCheckpoint")
        small_state = {
            "metrics": lightning_private.get_metrics(trainer),
            "savers": [lightning_private.get_saver_fields(saver) for saver in savers],
        }
        state = {
            **self._dump_checkpoint(),
            # A deque is stored as one value, so new metrics do not change the snapshot's layout.
            "small_state": deque([small_state]),
            "should_stop": trainer.should_stop,
            "requires_grad": [parameter.requires_grad for parameter in parameters.values()],
        }
        if not self._module.automatic_optimization:  # the next step may add to these gradients
            state["gradients"] = {n: p.grad for n, p in parameters.items() if p.grad is not None}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        checkpoint = self._rebuild_checkpoint(state)
        self._module.on_load_checkpoint(checkpoint)
        lightning_private.restore_callbacks_and_precision(trainer, checkpoint)
        savers = support.callbacks_of(trainer, "ModelCheckpoint")
        for saver, fields in zip(savers, state["small_state"][0]["savers"], strict=False):
            vars(saver).update(fields)
        flags = zip(self._module.parameters(), state["requires_grad"], strict=True)
        for parameter, requires_grad in flags:
            parameter.requires_grad_(requires_grad)
        trainer.should_stop = state["should_stop"]
        self._restored = {
            "loops": checkpoint["loops"],
            "datamodule": checkpoint.get(type(datamodule_of(trainer)).__qualname__),
            "metrics": state["small_state"][0]["metrics"],
            "gradients": state.get("gradients", {}),
        }
        self._set_progress_and_metrics()

    def restore_datamodule(self) -> None:
        if saved := self._restored["datamodule"]:
            datamodule_of(self._trainer).load_state_dict(saved)

    def finish_restore(self) -> None:
        """Sets again what Lightning and the script's hooks reset when training begins."""
        self._set_progress_and_metrics()
        for name, gradient in self._restored["gradients"].items():
            self._module.get_parameter(name).grad = gradient
        self._restored = {}

    def _set_progress_and_metrics(self) -> None:
        lightning_private.set_progress(self._trainer, self._restored["loops"])
        lightning_private.set_metrics(self._trainer, self._restored["metrics"])

    def _dump_checkpoint(self) -> dict[str, Any]:
        """Returns the dictionary, with only the names of the model's own weights.

        A hook may have moved those weights to another key, as WeightAveraging does.
        """
        weights = self._module.state_dict()
        originals = dict(weights)
        self.is_dumping = True
        try:
            with torch.random.fork_rng(devices=[]):  # a loader's `state_dict` may draw a seed
                checkpoint = lightning_private.dump_checkpoint(self._trainer, weights)
        finally:
            self.is_dumping = False
        for key in (*_HYPERPARAMETER_KEYS, *_SAVED_ELSEWHERE):
            checkpoint.pop(key, None)
            checkpoint.pop(f"{key}_type", None)
        checkpoint["loops"]["fit_loop"]["state_dict"] = {}  # the loaders' states
        weight_names = {}
        for key, section in checkpoint.items():
            if not isinstance(section, dict):
                continue
            names = [n for n, value in section.items() if n in originals and originals[n] is value]
            if names:
                weight_names[key] = "\n".join(names)
                checkpoint[key] = {n: section[n] for n in sorted(section.keys() - names)}
        return {"checkpoint": checkpoint, "weight_names": weight_names}

    def _rebuild_checkpoint(self, state: dict[str, Any]) -> dict[str, Any]:
        trainer = self._trainer
        checkpoint = dict(state["checkpoint"])
        weights = self._module.state_dict()
        for key, names in state["weight_names"].items():
            checkpoint[key] = {name: weights[name] for name in names.split("\n")} | checkpoint[key]
        owners = (self._module, datamodule_of(trainer))
        for key, owner in zip(_HYPERPARAMETER_KEYS, owners, strict=True):
            if owner is not None and owner.hparams:
                checkpoint[key] = dict(owner.hparams)
        return checkpoint | {
            "optimizer_states": list(map(lightning_private.local_state, trainer.optimizers)),
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
        }


def datamodule_of(trainer: Trainer) -> Any:
    return getattr(trainer, "datamodule", None)
