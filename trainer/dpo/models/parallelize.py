import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from elasticd.trainer.dpo.config import DPOConfig
from elasticd.trainer.dpo.distributed import (
    DistributedContext,
)
from elasticd.trainer.dpo.models.policy import PolicyModel


def apply_fsdp(policy: PolicyModel, config: DPOConfig, world: DistributedContext) -> None:
    """Leaves each rank with room for its shards. Their values are still to be loaded."""
    strategy = config.sharding_strategy if config.fsdp else "no_shard"
    shards = {"hybrid_shard": _ranks_per_node(world), "no_shard": 1}.get(strategy, world.size)
    shape, names = (world.size // shards, shards), ("replicate", "shard")
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=names)
    options: dict[str, Any] = {"mesh": mesh["shard"] if shards == world.size else mesh}
    dtype = getattr(torch, config.dtype)
    # The inputs are cast already, but for positions and angles, which must keep their precision.
    options["mp_policy"] = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for block in policy.blocks:
        if config.compile:
            block.forward = torch.compile(block.forward, dynamic=True)
        if config.grad_checkpointing:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        fully_shard(block, reshard_after_forward=strategy != "shard_grad_op", **options)
    buffers = {name: buffer.to(world.device) for name, buffer in policy.named_buffers()}
    fully_shard(policy, **options)
    policy.to_empty(device=world.device)
    for name, buffer in buffers.items():
        policy.get_buffer(name).copy_(buffer)


@torch.no_grad()
def clip_gradients(policy: PolicyModel, limit: float) -> torch.Tensor:
    """Returns their norm. On the shards, since DTensor's planning is a fifth of a recovery."""
    gradients = [p.grad for p in policy.parameters() if isinstance(p.grad, DTensor)]
    shards, mesh = [gradient.to_local() for gradient in gradients], gradients[0].device_mesh
    square = torch.nn.utils.get_total_norm(shards, foreach=True).square()
    dist.all_reduce(square, group=mesh.get_group(mesh.ndim - 1))
    scale = (limit / (square.sqrt() + 1e-6)).clamp(max=1)
    for shard in shards:
        shard.mul_(scale)
    return square.sqrt()


def _ranks_per_node(world: DistributedContext) -> int:
    size = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    size = size or 1 + world.all_reduce_max(world.local_rank)
    return world.size if world.size % size else size
