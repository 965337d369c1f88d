"""A job whose state is a known function of the step, so it detects a wrong restore at any size.

The argument holds the Checkpointer's options as JSON. The file `until` holds the last step. The
file `poison` holds `nan STEP` to make a weight NaN from that step on, or `raise STEP`.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from elasticd.trainer import Checkpointer, generation

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
first = torch.arange(7 * 40_000.0).view(7, -1)


def shard(full):
    return distribute_tensor(full, mesh, [Shard(0)], src_data_rank=None)


def note(**facts):
    with open("notes.jsonl", "a") as file:
        facts |= {"rank": dist.get_rank(), "attempt": generation() - 1, "size": mesh.size()}
        file.write(json.dumps(facts) + "\n")


def read_words(name):
    return Path(name).read_text().split() if os.path.exists(name) else [None, None]


model = nn.ParameterDict({"sharded": shard(first.clone()), "shared": torch.zeros(3)})
model.requires_grad_(False).register_buffer("steps", torch.tensor(0))
with Checkpointer("run", {"model": model}, **json.loads(sys.argv[1])) as checkpointer:
    step = checkpointer.restore()
    is_right = model["sharded"].to_local().equal(shard(first + step).to_local())
    note(
        resumed=step,
        is_right=is_right and model["shared"].tolist() == [model.steps] * 3 == [step] * 3,
    )
    while (
        dist.broadcast(last := torch.tensor(int(read_words("until")[0] or 10**9)), 0) or step < last
    ):
        time.sleep(0.05)
        step += 1
        for tensor in (model["sharded"].to_local(), model["shared"], model.steps):
            tensor += 1
        kind, at = read_words("poison")
        assert (kind, at) != ("raise", str(step)), "poisoned"
        if kind == "nan" and step >= int(at) and dist.get_rank() == mesh.size() - 1:
            model["sharded"].to_local()[0, 0] = torch.nan
        dist.barrier()
        if dist.get_rank() == 0:
            note(step=step, time=time.monotonic())
        checkpointer.step_done(step)
dist.destroy_process_group()
