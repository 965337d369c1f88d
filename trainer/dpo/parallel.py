"""The process group and FSDP2, applied from outside the model. One path for CUDA and the CPU."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from elasticd.trainer.dpo.config import InputError
from elasticd.trainer.dpo.model import GPT, Shape


def join() -> torch.device:
    """Joins the launcher's process group, or makes one of this process alone."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        if device.index >= torch.cuda.device_count():
            raise InputError(
                f"there are more workers than the {torch.cuda.device_count()} GPUs: lower "
                "--nproc-per-node, or set CUDA_VISIBLE_DEVICES= to train on the CPU"
            )
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def build(shape: Shape, seed: int, device: torch.device, frozen: bool = False) -> GPT:
    """No rank ever holds more than its shards and one whole parameter."""
    with torch.device("meta"):
        model = GPT(shape).requires_grad_(not frozen)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device=device)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            assert isinstance(parameter, DTensor)
            value = model.first_value(name, parameter.shape, seed).to(device)
            shard = distribute_tensor(value, mesh, parameter.placements, src_data_rank=None)
            parameter.to_local().copy_(shard.to_local())
    return model


def whole_weights(model: GPT) -> dict[str, torch.Tensor]:
    """Collective. Only rank 0 keeps the result."""
    weights = {}
    for name, shard in model.state_dict().items():
        whole = shard.full_tensor()
        if dist.get_rank() == 0:
            weights[name] = whole.cpu().contiguous()
    return weights
