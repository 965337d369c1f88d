"""An unmodified script that produces the fault named in the file `fault`: KIND RANK ATTEMPT."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

RANK, ATTEMPT = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]


def requested_fault():
    """Returns the kind of fault for this attempt, and the rank that is to have it."""
    kind, rank, attempt = Path("fault").read_text().split()
    return (kind, int(rank)) if attempt == ATTEMPT else (None, None)


class Unreadable(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        os.read(os.pipe()[0], 1)


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def blocked_loader():
    next(iter(DataLoader(Unreadable(), num_workers=1)))


def deadlock():
    with (lock := threading.Lock()), lock:
        pass


def late_deadlock():
    deadlock()


def held_gil():
    re.match("(a+)+$", "a" * 99 + "b")


def mismatch():
    dist.broadcast(torch.zeros(1), src=(RANK + 1) % 3, group=everyone)


def no_send():
    threading.Event().wait()


def chain():
    threading.Event().wait()


dist.init_process_group("gloo")
everyone = dist.new_group()
pairs = [(ranks, dist.new_group(ranks)) for ranks in ([0, 1], [1, 2])]
while True:
    is_due = torch.tensor(requested_fault()[0] is not None)
    dist.all_reduce(is_due, dist.ReduceOp.MIN)
    kind, culprit = requested_fault() if is_due else (None, None)
    if kind in ("exit", "finish"):
        break
    # Fill the flight recorder, so that saving it makes the rank look busy.
    for _ in range(500 if kind == "late_deadlock" else 0):
        dist.all_reduce(torch.zeros(1))
    if culprit == RANK and kind in globals():
        globals()[kind]()
    if kind == "no_send":
        dist.recv(torch.zeros(1), culprit)
    for ranks, group in pairs if kind == "chain" else ():
        if RANK in ranks:
            dist.barrier(group)
    if (kind, culprit) != ("skip", RANK):
        dist.all_reduce(torch.zeros(1), group=everyone)
    Path(f"trained-{RANK}-{ATTEMPT}").touch()
    time.sleep(0.05)
dist.destroy_process_group()
if (kind, culprit) == ("exit", RANK):
    threading.Thread(target=threading.Event().wait).start()
