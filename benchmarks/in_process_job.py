"""The DDP job as a function, under the wrapper that its second argument names. The third has the
seconds of set-up outside the function."""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

log, wrapper, set_up_s = sys.argv[1:]
open(f"{log}.set-ups", "a").write(f"{os.getpid()}\n")  # noqa: SIM115
time.sleep(float(set_up_s))


def train():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    call = time.monotonic_ns()
    with open(log, "a", buffering=1) as steps:
        while True:
            optimizer.zero_grad()
            model(torch.randn(32, 64)).square().mean().backward()
            optimizer.step()
            steps.write(f"{time.monotonic()} {dist.get_rank()} {os.getpid()} {call}\n")
            time.sleep(0.02)


if wrapper == "elasticd":
    from elasticd.trainer import restartable

    train = restartable(train)
elif wrapper.startswith("nvidia"):
    from nvidia_resiliency_ext import inprocess

    often = timedelta(seconds=float(os.environ.get("INTERVAL", 0.1)))
    tuned = {"monitor_thread_interval": often, "last_call_wait": often / 10}
    tuned |= {"monitor_process_interval": often, "progress_watchdog_interval": often}
    store = {"port": int(os.environ["MASTER_PORT"]) + 1}
    train = inprocess.Wrapper(store_kwargs=store, **tuned if "tuned" in wrapper else {})(train)
train()
