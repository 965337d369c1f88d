"""The library's only global optimizer hook, which runs before the step of every optimizer.

The hook records which optimizers have stepped, and which DDP models were updated with gradients
that were not all-reduced. It is global because an optimizer need not be in a Checkpointer's state.
Running before the step, it also sees a step that a signal handler interrupts.
"""

import functools
import weakref
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elasticd.trainer import torch_private
from elasticd.trainer.checkpoint.state import optimizers

_recorders: weakref.WeakSet["OptimizerRecorder"] = weakref.WeakSet()
_synced_models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_unsynced_models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


class OptimizerRecorder:
    """Adds each optimizer that takes a step to `stepped`, until `close` is called."""

    def __init__(self) -> None:
        self.stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        _register_hook()
        _recorders.add(self)

    def close(self) -> None:
        _recorders.discard(self)


def track_gradient_sync(model: DistributedDataParallel) -> None:
    """Starts to watch `model` for optimizer steps under `no_sync`."""
    _register_hook()
    if model not in _unsynced_models:
        _synced_models.add(model)


def has_always_synced(model: DistributedDataParallel) -> bool:
    """Returns whether every step since `track_gradient_sync` used all-reduced gradients."""
    return model in _synced_models


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    for recorder in list(_recorders):
        recorder.stepped.add(optimizer)
    for model in list(_synced_models):
        if torch_private.last_pass_was_synced(model):
            continue
        updated_ids = {id(p) for p in optimizers.parameters(optimizer) if p.grad is not None}
        if not updated_ids.isdisjoint(map(id, model.parameters())):
            _synced_models.discard(model)
            _unsynced_models.add(model)
