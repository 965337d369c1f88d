"""A small trainer on `TrainerSession`, whose own checkpoints look like Hugging Face's.

Its own resume is not exact, because it leaves out the generators. The file `orders.json` lists the
options of each attempt. The last entry also applies to all later attempts.
"""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from elasticd.agent.runtime.ipc.profile import ResumePoint
from elasticd.trainer import Checkpointer, Progress, generation
from elasticd.trainer.frameworks.session import TrainerSession

RANK, ATTEMPT = int(os.environ["RANK"]), generation() - 1
ATTEMPT += int(os.environ.get("FIRST_ATTEMPT", 0))
OUT = Path("out").absolute()
all_orders = json.loads(Path("orders.json").read_text())
orders = all_orders[min(ATTEMPT, len(all_orders) - 1)]
IS_VICTIM = int(os.environ["WORLD_SIZE"]) - 1 == RANK


def note(**facts):
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps({"rank": RANK, "attempt": ATTEMPT, **facts}) + "\n")


def wait_for_ranks():
    if dist.is_initialized():
        dist.barrier()


def reaches(name, point):
    return IS_VICTIM and orders.get(name) == point


def die_at(point):
    if reaches("kill", point):
        while not os.path.exists("may-die"):  # until the restart would be warm
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)


class Counters:
    def __init__(self, fold):
        self.values = {"step": 0, "fold": fold}
        self.new_steps = 0

    def state_dict(self):
        is_unsavable = IS_VICTIM and self.new_steps >= orders.get("unsavable_after", 10**9)
        return self.values | ({"function": lambda: None} if is_unsavable else {})

    def load_state_dict(self, state):
        die_at("load")
        if reaches("refuse_load", True):
            raise RuntimeError("the counters have changed")
        self.values = state


def save(step, model, optimizer):
    note(saving=step)
    time.sleep(orders.get("save_s", 0))
    if RANK == 0:
        path = OUT / f"checkpoint-{step}"
        path.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path / "pytorch_model.bin")
        torch.save(optimizer.state_dict(), path / "optimizer.pt")
        torch.save({}, path / "scheduler.pt")
        (path / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    wait_for_ranks()


def start(session, state):
    """Returns the step to go on from, after loading the newest state."""
    path = ResumePoint.from_environment().checkpoint
    own_step = int(path.rpartition("-")[2]) if path else 0
    promised = session.snapshot_step() if orders.get("skips_load") else None
    if path and (promised or 0) < own_step:
        state["model"].load_state_dict(torch.load(f"{path}/pytorch_model.bin"))
        state["optimizer"].load_state_dict(torch.load(f"{path}/optimizer.pt"))
        state["counters"].values["step"] = own_step
    restored = session.start(own_step, state)
    if orders.get("reloads"):
        state["counters"].values["step"] = -1
        session.reload()
    note(restored=restored, promised=promised, own_step=own_step, **state["counters"].values)
    return own_step if restored is None else restored


def build(fold):
    torch.manual_seed(0)
    width = orders.get("width", 32)
    layers = nn.Sequential(nn.Linear(8, width), nn.Dropout(0.2), nn.Linear(width, 8))
    model = nn.parallel.DistributedDataParallel(layers) if dist.is_initialized() else layers
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3 / width, momentum=0.9)
    torch.manual_seed(10 * fold + RANK)
    # As in a real job, the first steps overflow, and so do some later ones.
    scaler = torch.GradScaler("cpu", 2.0**22, growth_interval=3, enabled="fp16" in orders)
    return model, optimizer, scaler


def take_step(model, optimizer, scaler):
    """Returns a digest of the new weights."""
    with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
        outputs = model(torch.randn(4, 8))
    scaler.scale(outputs.float().square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    return hashlib.sha256(weights).hexdigest()[:12]


def train(fold=0):
    model, optimizer, scaler = build(fold)
    scheduler = orders.get("omits") and torch.optim.lr_scheduler.StepLR(optimizer, 100)
    counters = Counters(fold)
    session = TrainerSession({"model": "plain"}, str(OUT), world_size=orders.get("world_size"))
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "counters": counters}
    first = start(session, state)
    progress = Progress(first) if orders.get("own") == "after" else None
    last = orders.get("steps", 10**9)
    for step in range(first + 1, last + 1):
        time.sleep(orders.get("step_s", 0.02))
        digest = take_step(model, optimizer, scaler)
        counters.new_steps += 1
        if counters.new_steps >= orders.get("nan_after", 10**9):
            model.module[0].bias.data[0] = torch.nan
        counters.values["step"] = step
        if RANK == 0:
            note(trained=step, fold=fold, digest=digest)
        die_at([fold, step])
        die_at(counters.new_steps)
        assert orders.get("raise") != step, "as ordered"
        if progress:
            progress.step_done(step)
        is_requested = session.step_done(step)
        if is_requested:
            session.state_ready(step)
        is_due = step % orders.get("save_every", 10**9) == 0
        if is_requested or is_due or counters.new_steps == orders.get("save_after"):
            with session.saving(step):
                save(step, model, optimizer)
        session.state_ready(step, is_last=step == last)
    session.close(has_finished=True)
    del scheduler
    wait_for_ranks()


if "no_group" not in orders:
    dist.init_process_group("gloo")
if orders.get("own") == "before":
    Checkpointer(f"own-{ATTEMPT}", {"values": {}}).restore()
if "folds" in orders:
    for fold in orders["folds"]:
        train(fold)
        die_at([fold, "end"])
else:
    train()
    die_at([0, "end"])
if steps := orders.get("undisturbed_steps"):
    parts = build(0)
    note(undisturbed=[take_step(*parts) for _ in range(steps)])
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
