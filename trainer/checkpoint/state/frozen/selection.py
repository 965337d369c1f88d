"""Decides which entries of a module's state dict may be left out. All ranks decide the same."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from elasticd.trainer.checkpoint.state import subclasses, tree
from elasticd.trainer.torch_private import local_shard

# A script may initialize a frozen head without a seed. Saving that costs almost nothing.
_ALWAYS_SAVED_BYTES = 1 << 20


def select_omitted(state: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the frozen weights, except for those that are cheap to save."""
    tensors = {key: value for key, value in state.items() if _is_initialized_tensor(value)}
    parameters = {key: value for key, value in tensors.items() if isinstance(value, nn.Parameter)}
    frozen_keys = {key for key, parameter in parameters.items() if not parameter.requires_grad}
    frozen = {
        key: tensor
        for key, tensor in tensors.items()
        if _belongs_to(key, frozen_keys) and all(map(_can_digest, inner_tensors(tensor)))
    }
    trainable = [parameter for parameter in parameters.values() if parameter.requires_grad]
    if _total_bytes(frozen.values()) <= _total_bytes(trainable):
        return []
    saved_ids = set()
    budget = _ALWAYS_SAVED_BYTES
    # Matrices come first, because a large model's normalization weights would use up the budget.
    for tensor in sorted(frozen.values(), key=lambda t: (t.dim() < 2, _total_bytes([t]))):
        if id(tensor) not in saved_ids and (size := _total_bytes([tensor])) <= budget:
            saved_ids.add(id(tensor))
            budget -= size
    return [key for key, tensor in frozen.items() if id(tensor) not in saved_ids]


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the codes and scales of a quantized weight, and otherwise the tensor itself."""
    return [leaf for leaf in tree.flatten(tensor).values() if isinstance(leaf, torch.Tensor)]


def shard_offset(tensor: torch.Tensor) -> int | None:
    """Returns where this rank's shard begins in the full tensor, in bytes.

    Returns None unless every rank has one range of rows. A rank with an empty shard could not
    notice a change, so that gives None too.
    """
    match subclasses.shard_position(tensor):
        case []:
            return 0
        case [[0, 1, shards, index]] if index >= 0:
            rows_per_shard = -(-len(tensor) // shards)
            if rows_per_shard * (shards - 1) < len(tensor):
                return index * rows_per_shard * (_total_bytes([tensor]) // len(tensor))
    return None


def _is_initialized_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)


def _belongs_to(key: str, weight_keys: set[str]) -> bool:
    """bitsandbytes saves a weight's scales under longer keys, such as `weight.absmax`."""
    while key and key not in weight_keys:
        key = key.rpartition(".")[0]
    return bool(key)


def _can_digest(tensor: torch.Tensor) -> bool:
    local = local_shard(tensor)
    is_dense = local.layout == torch.strided and not (local.is_quantized or local.is_meta)
    is_opaque = subclasses.wrapper_class(tensor) is not None
    is_supported = not isinstance(tensor, DTensor) or shard_offset(tensor) is not None
    return is_dense and is_supported and not is_opaque


def _total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Returns the size of the full tensors. Tied weights count once."""
    return sum({id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors}.values())
