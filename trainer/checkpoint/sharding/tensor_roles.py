"""Distinguishes the weights in a state from its buffers and other tensors.

A weight is a parameter or a tensor of an optimizer's state. Only weights must be finite, and only
weights are assumed to be equal across replicas.
"""

from collections.abc import Iterable, Iterator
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
    parameter: torch.Tensor | None = None  # the parameter that the tensor is, or is the state of
    is_interchangeable: bool = False  # at another world size, any rank's copy is acceptable


class TensorClassifier:
    """Inspects the objects once, at construction. Create a new one if they may have changed."""

    def __init__(self, state: StatefulObjects) -> None:
        self._state = state
        self._parameters = {
            name: module.named_parameters() for name, module in state.modules.items()
        }
        self._parameters |= {name: state.optimizer_parameters(name) for name in state.optimizers}
        weights: list[torch.Tensor] = []
        self._buffers: set[int] = set()
        self._interchangeable: set[int] = set()
        for value in reachable_objects(state.objects.values()):
            if isinstance(value, nn.Module):
                weights += value.parameters()
                self._buffers |= _storage_ids(value.buffers())
                self._interchangeable |= _storage_ids(_interchangeable_buffers(value))
            elif isinstance(value, Optimizer):
                weights += optimizers.parameters(value)
            elif isinstance(value, torch.Tensor) and value.requires_grad:
                weights.append(value)
        self._weights = _storage_ids(weights)
        self._matrix_shapes = {w.shape for w in weights if not is_lazy(w) and w.dim() > 1}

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
        if engine := self._state.engines.get(name):
            is_parameter = isinstance(tensor, nn.Parameter) and not _is_frozen_mask(tensor)
            is_weight = is_parameter or path[1] == "optimizer"
            # An export would otherwise give rank 0's partition under the full weight's name.
            is_partition = is_weight and not engine.is_replicated(path[1:])
            return TensorRole(is_weight, None, is_interchangeable and not is_partition)
        return TensorRole(self._looks_like_weight(name, tensor), None, is_interchangeable)

    def _looks_like_weight(self, name: str, tensor: torch.Tensor) -> bool:
        """Classifies a tensor of a user's own class, whose metrics and masks may be infinite."""
        if storage_id(tensor) in self._buffers:
            return False
        if tensor.requires_grad or storage_id(tensor) in self._weights:
            return True
        if self._weights:  # a copy, an average or a moment has the shape of its parameter
            may_be_weight = tensor.shape in self._matrix_shapes
        else:
            may_be_weight = tensor.dim() > 1 and has_state_dict(self._state.objects[name])
        return may_be_weight and not _is_mask(local_shard(tensor))


def _storage_ids(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {storage_id(tensor) for tensor in tensors if not is_lazy(tensor)}


def _is_frozen_mask(parameter: torch.Tensor) -> bool:
    """Detects a constant, such as an attention mask, that a model keeps as a parameter."""
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return is_plain and not parameter.requires_grad and _is_mask(parameter)


def _is_mask(tensor: torch.Tensor) -> bool:
    return tensor.itemsize > 1 and bool(tensor.isinf().any() and not tensor.isnan().any())


def _interchangeable_buffers(root: nn.Module) -> Iterator[torch.Tensor]:
    """Yields the buffers of which any rank's copy is acceptable.

    These are the buffers that DDP overwrites with rank 0's before each forward pass, and the
    running statistics of normalization layers, which each rank estimates from its own batches.
    """
    for module in root.modules():
        if isinstance(module, DistributedDataParallel) and module.broadcast_buffers:
            named = module.module.named_buffers()
            yield from (buffer for name, buffer in named if name not in module.parameters_to_ignore)
        elif getattr(module, "track_running_stats", False):
            named = module.named_buffers(recurse=False)
            yield from (buffer for name, buffer in named if name in _RUNNING_STATISTICS)
