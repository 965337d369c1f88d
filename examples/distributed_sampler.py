"""DDP training in epochs, with an ordinary DataLoader that resumes in the middle of one.

elasticd run --nproc-per-node 2 examples/distributed_sampler.py runs/epochs
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from elasticd.trainer import Checkpointer

EPOCHS = 4


class NoisySums(Dataset):
    """The noise imitates random augmentation."""

    def __init__(self):
        self.inputs = torch.randn(160, 8)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        return inputs + 0.01 * torch.randn(8), inputs.sum(dim=0, keepdim=True)


dist.init_process_group("gloo")
torch.manual_seed(0)
data = NoisySums()
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.Linear(32, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
progress = {"epoch": 0}

state = {"model": model, "optimizer": optimizer, "loader": loader, "progress": progress}
with Checkpointer(sys.argv[1], state) as checkpointer:
    step = checkpointer.restore()
    for epoch in range(progress["epoch"], EPOCHS):
        sampler.set_epoch(epoch)
        for x, y in loader:  # after a restore, only the rest of the epoch
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            checkpointer.step_done(step)
        progress["epoch"] = epoch + 1
        if dist.get_rank() == 0:
            print(f"epoch {epoch} ended at step {step}")
dist.destroy_process_group()
