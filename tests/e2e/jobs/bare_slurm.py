"""A trainer that uses only srun's variables and its own master flags, and no torchrun."""

import argparse
import json
import os
import time

import torch
import torch.distributed as dist

from elasticd.trainer import Checkpointer

parser = argparse.ArgumentParser()
for flag in ("--master_addr", "--master_port", "--out_dir"):
    parser.add_argument(flag)
args = parser.parse_args()
rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
url = f"tcp://{args.master_addr}:{args.master_port}"
dist.init_process_group("gloo", init_method=url, rank=rank, world_size=size)
where = {"rank": rank, "local": int(os.environ["SLURM_LOCALID"]), "pid": os.getpid()}
where["attempt"] = int(os.environ.get("SLURM_RESTART_COUNT", 0))


def note(**facts):
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps(where | facts) + "\n")


# Slurm's signal also reaches the data loader's process.
loader = iter(torch.utils.data.DataLoader(range(10**9), num_workers=1))
model = torch.nn.Module()
model.register_buffer("total", torch.zeros(1))
with Checkpointer(args.out_dir, {"model": model}, checkpoint_every=10**6) as checkpointer:
    step = checkpointer.restore()
    note(resumed=step, total=model.total.item())
    while dist.broadcast(done := torch.tensor(os.path.exists("finish")), 0) or not done:
        dist.all_reduce(ranks := torch.tensor([rank + 1.0]))
        model.total += ranks
        step += len(next(loader))
        if rank == 0:
            note(step=step)
        time.sleep(0.05)
        checkpointer.step_done(step)
dist.destroy_process_group()
