"""A restartable FSDP2 job whose weights are a known function of the step, at any world size.

The file fault.RANK holds `WHEN KIND`, a fault that the rank injects once. The script's argument
holds the decorator's settings as JSON.
"""

import contextlib
import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from elasticd.trainer import Checkpointer, generation, restartable

BATCH = 12
with socket.create_server(("127.0.0.1", 0)) as server:  # a connection that must survive restarts
    unrelated = socket.create_connection(server.getsockname()), server.accept()[0]
leaked_fds = []


def note(**facts):
    with open("notes.jsonl", "a") as file:
        facts |= {"rank": int(os.environ["RANK"]), "attempt": generation() - 1, "pid": os.getpid()}
        file.write(json.dumps(facts) + "\n")


def fault(when):
    path = Path(f"fault.{os.environ['RANK']}")
    if path.exists() and path.read_text().split()[0] == when:
        kind = path.read_text().split()[1]
        path.unlink()
        leaked_fds.extend(os.dup(1) for _ in range(300 * (kind == "leak")))
        note(fault=kind)
        if kind == "raise":
            raise ValueError("an error in the script")
        if kind == "die":
            os.kill(os.getpid(), 9)
        if kind == "hang":
            threading.Event().wait()
        return kind
    return None


def size():
    for thread in threading.enumerate():  # a restore leaves these to finish in the background
        if isinstance(thread, threading.Timer) or thread.name == "fence":
            thread.join()
    me = psutil.Process()
    return [me.memory_full_info().uss, me.num_threads(), me.num_fds()]


@restartable(**json.loads(sys.argv[1]))
def train():
    dist.init_process_group("gloo")
    model = torch.nn.Linear(4, 7, bias=False)
    torch.nn.init.zeros_(model.weight)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    model.set_gradient_divide_factor(1.0)
    model.set_force_sum_reduction_for_comms(True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    fault("starting")
    with Checkpointer("run", {"model": model}, snapshot_every=1) as checkpointer:
        step = checkpointer.restore()
        unrelated[0].send(b"!")
        weight = model.weight.full_tensor()
        is_right = weight.eq(-BATCH * step).all().item() and unrelated[1].recv(1) == b"!"
        note(resumed=step, is_right=is_right, size=size())
        print(f"in generation {generation()}")
        swallows = ()
        while not (Path("until").exists() and step >= int(Path("until").read_text())):
            swallows = {"swallow": Exception, "swallow_all": BaseException}.get(
                fault("step"), swallows
            )
            try:
                optimizer.zero_grad()
                model(torch.ones(BATCH // dist.get_world_size(), 4)).sum().backward()
                optimizer.step()
            except swallows:
                model.weight.detach().to_local().fill_(7)  # simulates an incomplete step
                while swallows is BaseException:
                    with contextlib.suppress(BaseException):
                        time.sleep(1)
            step += 1
            try:
                checkpointer.step_done(step)
                time.sleep(0.02)
            except swallows:
                pass
        note(resumed=step, is_right=model.weight.full_tensor().eq(-BATCH * step).all().item())
    dist.destroy_process_group()
    return step


print("ended at", train())
