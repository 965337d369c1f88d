"""All that the library needs of torch's private API."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

# Attributes under which torch.compile and activation checkpointing keep the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")

StridedShard = _StridedShard


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `to_local`, this costs nothing."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def has_custom_shard_order(tensor: DTensor) -> bool:
    """Returns whether the mesh's dimensions split the tensor in another order than their own."""
    order = getattr(tensor._spec, "shard_order", None) or ()  # torch 2.8 has no such attribute
    return any(list(entry.mesh_dims) != sorted(entry.mesh_dims) for entry in order)


def buffer_names(module: nn.Module) -> list[str]:
    """Unlike `named_buffers`, this includes those that are None."""
    names = dict(module._buffers.items())  # a ScriptModule's cannot be iterated directly
    return [name for name in names if name not in module._non_persistent_buffers_set]


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, this lists a module under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def communication_hooks(model: DistributedDataParallel) -> list[Callable[..., Any]]:
    return [hook for hook, _ in model._comm_hooks]


def last_pass_was_synced(model: DistributedDataParallel) -> bool:
    """Returns False if the last forward pass ran under `no_sync` or without gradients."""
    return model.require_forward_param_sync


class Unplanned(TorchFunctionMode):
    """Within this, what builds, loads or updates a sharded model goes straight to the shards.

    DTensor would plan each such operation for each shape, and again after each fault.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch._fused_adamw_ and _is_shardwise(args, kwargs):
            args = tuple([local_shard(tensor) for tensor in tensors] for tensors in args)
        elif args and isinstance(tensor := args[0], DTensor):
            if function is torch.Tensor.copy_ and len(args) > 1 and args[1] is tensor:
                return tensor
            is_alike = function is torch.empty_like and kwargs.keys() <= {"device", "dtype"}
            if function is torch.Tensor.detach or (is_alike and tensor.is_contiguous()):
                shard = function(tensor._local_tensor, **kwargs)
                if shard.dtype == tensor.dtype:
                    return DTensor(shard, tensor._spec, requires_grad=False)
        return function(*args, **kwargs)


def _is_shardwise(lists: tuple[list[torch.Tensor], ...], options: dict[str, Any]) -> bool:
    """Is each gradient laid out like its parameter, as an optimizer's state is?"""
    return not any(isinstance(option, DTensor) for option in options.values()) and all(
        getattr(parameter, "placements", None) == getattr(gradient, "placements", None)
        for parameter, gradient in zip(*lists[:2], strict=True)
    )


def storage_info(file: str, start: int, length: int) -> object:
    """The record by which DCP's own reader finds an item."""
    return _StorageInfo(file, start, length)


def abort_nccl() -> None:
    """From any thread. It also destroys the groups."""
    groups = list(distributed_c10d._world.pg_names)
    with contextlib.suppress(RuntimeError, ValueError, AssertionError):  # they were just destroyed
        if any("nccl" in dist.get_backend(group) for group in groups):
            distributed_c10d._abort_process_group()


def reset_distributed_state() -> None:
    """Meshes of one shape are equal, so a cached plan would bring the old groups back."""
    if dist.is_initialized():
        dist.destroy_process_group()
    distributed_c10d._world.group_count = 0  # also after a first group that was never finished
    with contextlib.suppress(AttributeError):
        torch._C._clear_DTensor_sharding_propagator_cache()
    modules = [m for name, m in sys.modules.items() if name.startswith("torch.distributed.tensor")]
    things = [thing for module in modules for thing in vars(module).values()]
    owners = [thing for thing in things if type(thing) is type]
    owners.append(DTensor._op_dispatcher.sharding_propagator)  # type: ignore[arg-type]
    things += [getattr(v, "__func__", v) for owner in owners for v in vars(owner).values()]
    for thing in things:
        if hasattr(type(thing), "cache_clear"):
            thing.cache_clear()
    for module in modules:
        vars(module).get("_planner_cache", {}).clear()
        if "_rng_tracker" in vars(module):
            vars(module)["_rng_tracker"] = None
    torch.distributed.device_mesh._mesh_resources.mesh_stack.clear()
