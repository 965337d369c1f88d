"""The process group, and FSDP2 applied from outside the model. One path for CUDA and the CPU."""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from elasticd.trainer.dpo.config import Config
from elasticd.trainer.dpo.errors import InputError
from elasticd.trainer.dpo.policy import Policy
from elasticd.trainer.dpo.ranks import Ranks

_FROM_SLURM = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_NTASKS"}
# srun and mpirun set these. SLURM_NTASKS would not do: a batch script's one process has it too.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class World(Ranks):
    def __init__(self, config: Config) -> None:
        """Joins the launcher's process group, or srun's, or makes one of this process alone."""
        env = os.environ
        if "RANK" not in env and config.master_addr and env.keys() >= {*_FROM_SLURM.values()}:
            env.update({ours: env[theirs] for ours, theirs in _FROM_SLURM.items()})
            env.update(MASTER_ADDR=config.master_addr, MASTER_PORT=str(config.master_port))
        self.local_rank = int(env.get("LOCAL_RANK", "0"))
        self.device = _device()
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if "RANK" in env:
            dist.init_process_group(backend)
        else:
            _check_is_alone()
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        super().__init__()


def _check_is_alone() -> None:
    for name in _TASK_COUNTS:
        if int(os.environ.get(name) or 1) > 1:
            raise InputError(
                f"{name} is {os.environ[name]}, and each task would train alone in the same "
                "--out_dir: start the trainer with `elasticd run`, or give --master_addr under srun"
            )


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
    size = size or 1 + world.largest(world.local_rank)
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
