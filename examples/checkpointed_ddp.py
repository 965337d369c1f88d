"""DDP training that resumes at any number of ranks, up to the global batch size.

elasticd run --nproc-per-node 2 examples/checkpointed_ddp.py runs/example
"""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from elasticd.trainer import Checkpointer, ElasticSampler

STEPS, GLOBAL_BATCH = 300, 24


class NoisySums(Dataset):
    """The noise imitates random augmentation, which `sampler.loader` repeats after a resume."""

    def __init__(self):
        self.inputs = torch.randn(1000, 8)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        return inputs + 0.01 * torch.randn(8), inputs.sum(dim=0, keepdim=True)


dist.init_process_group("gloo")
torch.manual_seed(0)
data = NoisySums()
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
sampler = ElasticSampler(data, GLOBAL_BATCH)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "sampler": sampler}
with Checkpointer(sys.argv[1], state, checkpoint_every=50) as checkpointer:
    start = checkpointer.restore()
    for step, (x, y) in enumerate(sampler.loader(data, start, STEPS), start + 1):
        # DDP averages over ranks. The scale makes that the mean over the global batch.
        loss = (model(x) - y).square().sum() * sampler.loss_scale
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        checkpointer.step_done(step)
        if step % 50 == 0:
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean.item():.5f}")
dist.destroy_process_group()
