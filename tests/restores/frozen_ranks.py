"""One of two ranks that resume models with frozen weights, under DDP and FSDP2.

Each argument is a parallelism and a change that the script makes, such as `fsdp:average`. Each rank
writes what it saw to a JSON file.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from elasticd.trainer import Checkpointer, CheckpointError, TrainableOnly
from elasticd.trainer.checkpoint.state.leaf_codec import tensor_digest
from elasticd.trainer.torch_private import local_shard

SAVED_STEP, STEPS = 3, 5
BASE_SHAPE = (110_001, 5)  # in 16 bits, the second rank's shard begins in the middle of a word
BASE_BYTES = 110_001 * 5 * 2


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Embedding(*BASE_SHAPE).requires_grad_(False)
        self.head = nn.Linear(*reversed(BASE_SHAPE), bias=False)
        self.head.weight = self.base.weight
        torch.manual_seed(seed)
        self.adapter = nn.Linear(5, 5)
        self.bfloat16()

    def forward(self, tokens):
        return self.head(self.adapter(self.base(tokens))).float().square().mean()


class Job:
    def __init__(self, parallelism, change, seed=0):
        self.change = change
        self.model = Model(seed)
        if parallelism == "ddp":
            self.model.base.requires_grad_(change == "paused")  # if so, DDP reduces its gradient
            self.wrapped = DistributedDataParallel(self.model)
            self.model.base.requires_grad_(False)
        else:
            self.wrapped = fully_shard(self.model, mesh=init_device_mesh("cpu", (2,)))
        self.base = self.model.base.weight
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.state = {"optimizer": self.optimizer, "model": TrainableOnly(self.wrapped)}
        if change == "paused":
            self.state["model"] = self.wrapped

    def train(self, step):
        torch.manual_seed(10 * step + dist.get_rank())
        is_unfrozen = self.change == "unfrozen" and step >= 2  # its replicas then diverge
        self.base.requires_grad_(is_unfrozen or self.change == "paused")
        self.wrapped(torch.randint(BASE_SHAPE[0], (2,))).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.change == "average":
            local_shard(self.base).data.mul_(0.9)
        if self.change == "one-rank" and (step, dist.get_rank()) == (2, 1):
            local_shard(self.base).data[7, 3] += 1

    def run(self, directory, until):
        with Checkpointer(directory, self.state, checkpoint_every=1, keep=1) as checkpointer:
            for step in range(checkpointer.restore() + 1, until + 1):
                self.train(step)
                checkpointer.step_done(step)
        return self

    def observe(self):
        state = self.model.state_dict()
        return {key: tensor_digest(local_shard(value)) for key, value in state.items()}


def resume(parallelism, change):
    directory = Path(f"{parallelism}-{change}")
    job = Job(parallelism, change).run(directory, SAVED_STEP)
    for step in range(SAVED_STEP + 1, STEPS + 1):
        job.train(step)
    resumed = Job(parallelism, change, seed=1).run(directory, STEPS)
    size = sum(path.stat().st_size for path in directory.glob(f"step-*{STEPS}/*.distcp"))
    return {"undisturbed": job.observe(), "restored": resumed.observe(), "bytes": size}


def refusal(parallelism):
    """Restores into a base that differs on one rank only."""
    job = Job(parallelism, "none", seed=1)
    local_shard(job.base).data[7, 3] += dist.get_rank()
    before = job.observe()
    try:
        job.run(f"{parallelism}-none", STEPS)
    except CheckpointError as error:
        return str(error) if job.observe() == before and not job.optimizer.state else "changed"
    return "restored"


def run(argument):
    parallelism, change = argument.split(":")
    return refusal(parallelism) if change == "other-base" else resume(parallelism, change)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {argument: run(argument) for argument in sys.argv[1:]}
    Path(f"results-{dist.get_rank()}.json").write_text(json.dumps(results))
