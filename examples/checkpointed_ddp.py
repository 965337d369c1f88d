"""DDP training that resumes where it was, at any number of ranks up to the global batch.

elasticd run --nproc-per-node 2 examples/checkpointed_ddp.py runs/example
"""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from elasticd.trainer import Checkpointer, ElasticSampler

STEPS, GLOBAL_BATCH = 300, 24

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(1000, 8)
data = TensorDataset(inputs, inputs.sum(dim=1, keepdim=True))
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
sampler = ElasticSampler(data, GLOBAL_BATCH)

state = {"model": model, "optimizer": optimizer, "sampler": sampler}
with Checkpointer(sys.argv[1], state, checkpoint_every=50) as checkpointer:
    start = checkpointer.restore()
    batches = sampler.batches(start, STEPS)
    # Without a generator of its own, the loader draws from the one that was just restored.
    loader = DataLoader(data, batch_sampler=batches, generator=torch.Generator())
    for step, (x, y) in enumerate(loader, start + 1):
        # DDP averages over ranks. This makes it the mean over the global batch, at any size.
        loss = (model(x) - y).square().sum() * dist.get_world_size() / GLOBAL_BATCH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        checkpointer.step_done(step)
        if step % 50 == 0:
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean.item():.5f}")
dist.destroy_process_group()
