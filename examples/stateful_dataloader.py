"""DDP training on a stream without a length, which torchdata's StatefulDataLoader resumes.

pip install torchdata
elasticd run --nproc-per-node 2 examples/stateful_dataloader.py runs/stream
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from elasticd.trainer import Checkpointer

STEPS = 40


class ShardedStream(IterableDataset):
    """Gives each worker of each rank its own shard. A real stream would read a file."""

    def __init__(self, rank):
        self.rank = rank
        self.offset = self.restored_offset = 0

    def __iter__(self):
        self.offset, self.restored_offset = self.restored_offset, 0
        worker = get_worker_info()
        shard = torch.Generator().manual_seed(self.rank * worker.num_workers + worker.id)
        return self.read(torch.randn(40, 8, generator=shard))

    def read(self, rows):
        for inputs in rows[self.offset :]:
            self.offset += 1
            # The noise imitates random augmentation.
            yield inputs + 0.01 * torch.randn(8), inputs.sum(dim=0, keepdim=True)

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.restored_offset = state["offset"]


dist.init_process_group("gloo")
torch.manual_seed(0)
loader = StatefulDataLoader(ShardedStream(dist.get_rank()), batch_size=8, num_workers=2)
model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.Linear(32, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

state = {"model": model, "optimizer": optimizer, "loader": loader}
with Checkpointer(sys.argv[1], state) as checkpointer:
    step = checkpointer.restore()
    while step < STEPS:
        for x, y in loader:  # after a restore, only the rest of the stream
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            checkpointer.step_done(step)
            if step % 10 == 0 and dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.5f}")
            if step == STEPS:
                break
dist.destroy_process_group()
