"""The process group, and FSDP2 applied from outside the model. One path for CUDA and the CPU."""

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from elasticd.trainer import phase
from elasticd.trainer.dpo.config import Config
from elasticd.trainer.dpo.errors import InputError, RunError
from elasticd.trainer.dpo.policy import Policy

T = TypeVar("T")

_PREPARING = timedelta(hours=24)
_FROM_SLURM = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_NTASKS"}


class World:
    def __init__(self, config: Config) -> None:
        """Joins the launcher's process group, or srun's, or makes one of this process alone."""
        env = os.environ
        if "RANK" not in env and config.master_addr and env.keys() >= {*_FROM_SLURM.values()}:
            env.update({ours: env[theirs] for ours, theirs in _FROM_SLURM.items()})
            env.update(MASTER_ADDR=config.master_addr, MASTER_PORT=str(config.master_port))
        self.device = _device()
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if "RANK" in env:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._patient = dist.new_group(backend="gloo", timeout=_PREPARING)

    def on_first(self, work: Callable[[], T]) -> T:
        """Every rank gets the first one's result or message, however long that takes."""
        outcome: list[Any] = [None]
        with phase("waiting for the first rank", _PREPARING):
            try:
                outcome = [work() if self.rank == 0 else None]
            except (InputError, RunError) as error:
                outcome = [(InputError if isinstance(error, InputError) else RunError)(str(error))]
            dist.broadcast_object_list(outcome, 0, self._patient, torch.device("cpu"))
        if isinstance(outcome[0], InputError | RunError):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def meet(self) -> None:
        """After work of the ranks' own that may take long."""
        dist.barrier(self._patient)

    def largest(self, number: int) -> int:
        dist.all_reduce(result := torch.tensor(number), dist.ReduceOp.MAX, self._patient)
        return int(result)


def shard(policy: Policy, config: Config, world: World) -> None:
    """Leaves each rank with room for its shards. Their values are still to be loaded."""
    strategy = config.sharding_strategy if config.fsdp else "no_shard"
    shards = {"hybrid_shard": _node_size(world), "no_shard": 1}.get(strategy, world.size)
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
def clip_gradients(policy: Policy, limit: float) -> torch.Tensor:
    """Returns their norm. On the shards, since DTensor's planning is a fifth of a recovery."""
    gradients = [p.grad for p in policy.parameters() if isinstance(p.grad, DTensor)]
    shards, mesh = [gradient.to_local() for gradient in gradients], gradients[0].device_mesh
    square = torch.nn.utils.get_total_norm(shards, foreach=True).square()
    dist.all_reduce(square, group=mesh.get_group(mesh.ndim - 1))
    scale = (limit / (square.sqrt() + 1e-6)).clamp(max=1)
    for shard in shards:
        shard.mul_(scale)
    return square.sqrt()


def _node_size(world: World) -> int:
    size = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    size = size or 1 + world.largest(int(os.environ.get("LOCAL_RANK", 0)))
    return world.size if world.size % size else size


def _device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    count, index = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", "0"))
    is_bound = count == 1 and "LOCAL_WORLD_SIZE" not in os.environ  # srun gave each task its own
    if index >= count and not is_bound:
        raise InputError(
            f"there are more workers than the {count} GPUs: lower --nproc-per-node, or set "
            "CUDA_VISIBLE_DEVICES= to train on the CPU"
        )
    torch.cuda.set_device(device := torch.device("cuda", index % count))
    return device
