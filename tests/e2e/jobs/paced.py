"""An unmodified DDP script whose steps take 50 ms, times what the file `pace` says for its rank.

With `restless` in the file, its batches are uneven, it pauses to evaluate, and at times all ranks
slow down together. Sleeping simulates a GPU's work.
"""

import json
import os
import random
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
rng, done, step = random.Random(rank), torch.tensor(0), 0
while not done:
    pace = json.loads(Path("pace").read_text())
    seconds = 0.05 * pace.get(os.environ.get("NODE") or str(rank), 1)
    if pace.get("restless"):
        seconds *= rng.uniform(0.4, 1.6) * (3 if step % 400 > 330 else 1)
        if step % 200 == 100 and rank == 0:
            seconds += pace["restless"]
    time.sleep(seconds)
    model(torch.randn(4, 8)).sum().backward()
    step += 1
    if step % 10 == 0:
        dist.all_reduce(done.fill_(step >= pace.get("steps", 1e9)))
        Path(f"step-{rank}").write_text(str(step))
dist.destroy_process_group()
