"""Finds the parameters that DDP keeps equal on its ranks."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from elasticd.trainer import torch_private
from elasticd.trainer.checkpoint.state import optimizer_hook

# These built-in communication hooks give every rank the same gradients.
_SYMMETRIC_HOOKS = {
    "allreduce_hook",
    "batched_powerSGD_hook",
    "bf16_compress_hook",
    "fp16_compress_hook",
    "powerSGD_hook",
}


def keeps_replicas_equal(model: DistributedDataParallel) -> bool:
    """Returns False under local SGD, whether it uses `no_sync` or a communication hook."""
    return optimizer_hook.has_always_synced(model) and all(
        getattr(hook, "__qualname__", None) in _SYMMETRIC_HOOKS
        and hook.__module__.startswith("torch.")
        for hook in torch_private.communication_hooks(model)
    )


def unreduced_parameters(model: DistributedDataParallel) -> list[torch.Tensor]:
    """Returns the frozen parameters whose replicas may diverge if the script unfreezes them.

    DDP does not reduce the gradient of a parameter that was frozen when DDP was created.
    """
    parameters: list[torch.Tensor] = list(model.parameters())
    if torch_private.count_reduced_parameters(model) == len(parameters):
        return []
    return [parameter for parameter in parameters if not parameter.requires_grad]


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
