"""A user's script with a Checkpointer: DIRECTORY STEPS (ddp | hsdp | local_sgd).

With `local_sgd`, only the first step all-reduces its gradients, and the replicas diverge later.
"""

import contextlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from elasticd.trainer import Checkpointer, generation

directory, steps, kind = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
# Five rows split unevenly, and one row leaves all ranks but the first an empty shard.
model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, 1))
if kind in ("ddp", "local_sgd"):
    model = nn.parallel.DistributedDataParallel(model)
elif kind == "hsdp":
    replicas = 2 if world_size == 4 else 1
    shape, names = (replicas, world_size // replicas), ("replicate", "shard")
    fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
torch.manual_seed(rank)

state = {"model": model, "optimizer": optimizer}
with Checkpointer(directory, state, checkpoint_every=1) as checkpointer:
    start = checkpointer.restore()
    print(f"rank {rank} starts at step {start}\n", end="")
    for step in range(start, steps):
        optimizer.zero_grad()
        with model.no_sync() if kind == "local_sgd" and step > 0 else contextlib.nullcontext():
            model(torch.randn(8, 3)).square().mean().backward()
        optimizer.step()
        time.sleep(
            random.SystemRandom().random() / 200
        )  # the ranks reach a save at different times
        checkpointer.step_done(step + 1)
        if str(step + 1) == os.environ.get("DIE_AT") and generation() == 1:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

tensors = {**model.state_dict(), **dict(enumerate(s["exp_avg"] for s in optimizer.state.values()))}
full = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in tensors.items()}
torch.save(full, f"{directory}.{rank}.pt")
dist.destroy_process_group()
