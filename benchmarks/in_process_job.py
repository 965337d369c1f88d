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


def train(**group):
    dist.init_process_group("gloo", **group)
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


def under_nvidia():
    """Each call needs keys of its own, or the ranks dial the last one's dead ports."""
    from nvidia_resiliency_ext import inprocess

    def again(call_wrapper: inprocess.CallWrapper = None):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        train(store=dist.PrefixStore(str(call_wrapper.iteration), base), rank=rank, world_size=size)

    port, often = int(os.environ["MASTER_PORT"]), timedelta(seconds=0.2)
    base = dist.TCPStore("127.0.0.1", port + 1, is_master=os.environ["RANK"] == "0")
    intervals = (
        "monitor_thread_interval",
        "monitor_process_interval",
        "progress_watchdog_interval",
    )
    tuned = dict.fromkeys(intervals, often) | {"last_call_wait": often / 10}
    inprocess.Wrapper(**tuned if "tuned" in wrapper else {})(again)()


def under_torchft():
    """Each rank is a replica. A step counts once it is committed."""
    import torchft

    rank, model = os.environ["RANK"], torch.nn.Linear(64, 64)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    is_tuned = "tuned" in wrapper
    patience = timedelta(seconds=2 if is_tuned else 60)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(patience),
        timeout=patience,
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        lighthouse_addr=f"http://127.0.0.1:{os.environ['MASTER_PORT']}",
        replica_id=rank,
        heartbeat_interval=timedelta(milliseconds=10 if is_tuned else 100),
    )
    replica = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, torch.optim.AdamW(model.parameters()))
    with open(log, "a", buffering=1) as steps:
        while True:
            optimizer.zero_grad()
            replica(torch.randn(32, 64)).square().mean().backward()
            committed = manager.batches_committed()
            optimizer.step()
            if manager.batches_committed() > committed:
                steps.write(f"{time.monotonic()} {rank} {os.getpid()} {manager._quorum_id}\n")
            time.sleep(0.02)


if wrapper == "elasticd":
    from elasticd.trainer import restartable

    restartable(train)()
elif wrapper.startswith("nvidia"):
    under_nvidia()
elif wrapper.startswith("torchft"):
    under_torchft()
else:
    train()
