"""Times saving an FSDP2 model with AdamW, and loading it after each restart: GIB ROUNDS."""

import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from elasticd.trainer import Checkpointer, generation, phase

GIB, ROUNDS = float(sys.argv[1]), int(sys.argv[2])
WIDTH = 1536


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    with torch.device("meta"):
        model = nn.Sequential(
            *(nn.Linear(WIDTH, WIDTH) for _ in range(round(GIB * 2**30 / 12 / WIDTH**2)))
        )
    fully_shard(model).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().fill_(0.01)
    return model, torch.optim.AdamW(model.parameters())


def log_result(name: str, value: float) -> None:
    if dist.get_rank() == 0:
        with open("results.jsonl", "a") as file:
            file.write(json.dumps([name, value]) + "\n")


def timed(name: str, work: Callable[[], object]) -> object:
    """Runs `work`, and logs the time of the slower rank."""
    time.sleep(0.5 + GIB / 2)  # lets the previous measurement finish its background work
    dist.barrier()
    began = time.perf_counter()
    result = work()
    dist.all_reduce(seconds := torch.tensor(time.perf_counter() - began), dist.ReduceOp.MAX)
    log_result(name, seconds.item())
    return result


def shared_bytes() -> int:
    with open("/proc/meminfo") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith("Shmem:"))


def dcp_state() -> dict[str, object]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def time_saving() -> None:
    state, before = dcp_state(), shared_bytes()
    moments = [t for s in optimizer.state.values() for t in (s["exp_avg"], s["exp_avg_sq"])]
    live = [tensor.detach().to_local() for tensor in (*model.parameters(), *moments)]
    copies, group = [tensor.clone() for tensor in live], dist.new_group()
    log_result("state bytes", sum(tensor.nbytes for tensor in live) * dist.get_world_size())
    for step in range(1, 4):
        checkpointer.step_done(step)
        time.sleep(4 * GIB)  # until all buffers are allocated and mapped
    log_result("memory bytes", shared_bytes() - before)
    for step in range(4, 4 + 2 * ROUNDS):
        timed("bare copy", lambda: [a.copy_(b) for a, b in zip(copies, live, strict=True)])
        timed("snapshot", lambda: checkpointer.step_done(step))  # noqa: B023
    copies.clear()
    for _ in range(ROUNDS):
        if dist.get_rank() == 0:
            shutil.rmtree("dcp", ignore_errors=True)
        timed(
            "dcp.async_save",
            lambda: dcp.async_save(state, checkpoint_id="dcp", process_group=group),
        ).result()


def load_by_dcp() -> None:
    state = dcp_state()
    dcp.load(state, checkpoint_id="dcp")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


dist.init_process_group("gloo")
model, optimizer = build()
options = {"snapshot_every": 1, "checkpoint_every": 10**6, "keep": 1}
checkpointer = Checkpointer("run", {"model": model, "optimizer": optimizer}, **options)
with phase("measuring", None):
    if generation() == 1:
        checkpointer.restore()
        time_saving()
    else:
        assert timed("restore, fresh optimizer", checkpointer.restore)
        timed("restore", checkpointer.restore)
        model, optimizer = build()
        timed("dcp.load, fresh optimizer", load_by_dcp)
        state = dcp_state()
        timed("dcp.load", lambda: dcp.load(state, checkpoint_id="dcp"))
if generation() <= ROUNDS:
    os.kill(os.getpid(), signal.SIGKILL)
os._exit(0)
