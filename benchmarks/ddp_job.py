"""An ordinary DDP script, which knows nothing of any launcher. It notes the time of each step."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

for name in sys.argv[2:]:
    __import__(name)
dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.AdamW(model.parameters())
with open(sys.argv[1], "a", buffering=1) as steps:
    while True:
        optimizer.zero_grad()
        model(torch.randn(32, 64)).square().mean().backward()
        optimizer.step()
        steps.write(f"{time.monotonic()} {dist.get_rank()} {os.getpid()}\n")
        time.sleep(0.02)
