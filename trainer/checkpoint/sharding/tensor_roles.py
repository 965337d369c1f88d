"""Tells the weights in a state from its buffers and other tensors.

A weight is a parameter, or an optimizer's state. Weights must be finite, and only weights can be
the same on several ranks by construction.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from elasticd.trainer.checkpoint.state import optimizers, tree
from elasticd.trainer.checkpoint.state.plain_values import storage_id
from elasticd.trainer.checkpoint.state.reachable import reachable_objects
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects, has_state_dict
from elasticd.trainer.checkpoint.state.wrappers import Interchangeable
from elasticd.trainer.torch_private import local_shard

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True)
class TensorRole:
    is_weight: bool
    parameter: torch.Tensor | None = None  # that it is or belongs to, in a module or an optimizer
    is_interchangeable: bool = False  # at another world size, any rank's copy will do


class TensorClassifier:
    """Reflects the objects as they are when it is made."""

    def __init__(self, state: StatefulObjects) -> None:
        self._state = state
        self._parameters = {
            name: module.named_parameters() for name, module in state.modules.items()
        }
        self._parameters |= {name: state.optimizer_parameters(name) for name in state.optimizers}
        weights: list[torch.Tensor] = []
        self._buffers: set[int] = set()
        self._interchangeable: set[int] = set()
        for member in reachable_objects(state.objects.values()):
            if isinstance(member, nn.Module):
                weights += member.parameters()
                self._buffers.update(
                    storage_id(one) for one in member.buffers() if not is_lazy(one)
                )
                buffers = _interchangeable_buffers(member)
                self._interchangeable.update(storage_id(one) for one in buffers if not is_lazy(one))
            elif isinstance(member, Optimizer):
                weights += optimizers.parameters(member)
            elif isinstance(member, torch.Tensor) and member.requires_grad:
                weights.append(member)
        weights = [weight for weight in weights if not is_lazy(weight)]
        self._weights = set(map(storage_id, weights))
        self._matrix_shapes = {weight.shape for weight in weights if weight.dim() > 1}

    def classify(self, path: tree.KeyPath, tensor: torch.Tensor) -> TensorRole:
        name = str(path[0])
        is_interchangeable = (
            Interchangeable in self._state.wrappers[name]
            or storage_id(tensor) in self._interchangeable
        )
        if name in self._state.optimizers:
            is_of_parameter = len(path) > 3 and path[1] == "state"
            parameter = self._parameters[name].get(str(path[2])) if is_of_parameter else None
            return TensorRole(True, parameter, is_interchangeable)
        if name in self._state.modules:
            parameter = self._parameters[name].get(str(path[1]))
            if parameter is None or _is_frozen_mask(parameter):
                return TensorRole(False, None, is_interchangeable)
            return TensorRole(True, parameter, is_interchangeable)
        return TensorRole(self._looks_like_weight(name, tensor), None, is_interchangeable)

    def _looks_like_weight(self, name: str, tensor: torch.Tensor) -> bool:
        """Judges a tensor of a user's own object, where a metric or a mask may be infinite."""
        if storage_id(tensor) in self._buffers:
            return False
        if tensor.requires_grad or storage_id(tensor) in self._weights:
            return True
        if self._weights:  # a copy, an average or a moment has the shape of its parameter
            may_be_weight = tensor.shape in self._matrix_shapes
        else:
            may_be_weight = tensor.dim() > 1 and has_state_dict(self._state.objects[name])
        return may_be_weight and not _is_mask(local_shard(tensor))


def _is_frozen_mask(parameter: torch.Tensor) -> bool:
    """Some models keep a constant such as an attention mask as a parameter, not as a buffer."""
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return is_plain and not parameter.requires_grad and _is_mask(parameter)


def _is_mask(tensor: torch.Tensor) -> bool:
    return tensor.itemsize > 1 and bool(tensor.isinf().any() and not tensor.isnan().any())


def _interchangeable_buffers(root: nn.Module) -> Iterator[torch.Tensor]:
    """Yields the buffers that DDP overwrites with the first rank's before each forward pass, and
    the running statistics of normalization layers, which each rank estimates from its batches."""
    for module in root.modules():
        if isinstance(module, DistributedDataParallel) and module.broadcast_buffers:
            named = module.module.named_buffers()
            yield from (one for name, one in named if name not in module.parameters_to_ignore)
        elif getattr(module, "track_running_stats", False):
            named = module.named_buffers(recurse=False)
            yield from (one for name, one in named if name in _RUNNING_STATISTICS)
