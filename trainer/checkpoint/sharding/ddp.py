"""Finds the parameters that DDP keeps equal on its ranks."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elasticd.trainer import torch_private
from elasticd.trainer.checkpoint.state import optimizers

# These communication hooks of torch's give every rank the same gradients.
_SYMMETRIC_HOOKS = {
    "allreduce_hook",
    "batched_powerSGD_hook",
    "bf16_compress_hook",
    "fp16_compress_hook",
    "powerSGD_hook",
}

_synced_models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_unsynced_models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def track_gradient_sync(model: DistributedDataParallel) -> None:
    """From now on, notices an optimizer step with gradients that were not all-reduced."""
    _register_hook()
    if model not in _unsynced_models:
        _synced_models.add(model)


def keeps_replicas_equal(model: DistributedDataParallel) -> bool:
    """Returns False under local SGD: by `no_sync`, or by a communication hook."""
    return model in _synced_models and all(
        getattr(hook, "__qualname__", None) in _SYMMETRIC_HOOKS
        and hook.__module__.startswith("torch.")
        for hook in torch_private.communication_hooks(model)
    )


def replicated_parameters(model: DistributedDataParallel) -> Iterator[torch.Tensor]:
    # With `max_norm`, the forward pass rescales the rows that this rank's batch looks up.
    rescaled = {
        id(module.weight)
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
    }
    for name, parameter in model.module.named_parameters():
        if name not in model.parameters_to_ignore and id(parameter) not in rescaled:
            yield parameter


@functools.cache
def _register_hook() -> None:
    """The hook is global, since a stateless optimizer need not be in a Checkpointer's state."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    for model in [one for one in _synced_models if not torch_private.last_pass_was_synced(one)]:
        updated = {id(p) for p in optimizers.parameters(optimizer) if p.grad is not None}
        if not updated.isdisjoint(map(id, model.parameters())):
            _synced_models.discard(model)
            _unsynced_models.add(model)
