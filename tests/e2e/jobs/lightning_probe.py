"""A callback that notes each step of a Lightning job, and waits where a test places a fault."""

import json
import os
import sys
import time
from pathlib import Path

PACKAGE = sys.modules.get("lightning.pytorch") or sys.modules["pytorch_lightning"]


def note(**facts):
    where = {"rank": int(os.environ["RANK"]), "attempt": int(os.getenv("ELASTICD_GENERATION", "0"))}
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps(where | facts) + "\n")


class Probe(PACKAGE.Callback):
    """Makes the last rank wait once at each `[place, step]`, until it is killed or released."""

    def __init__(self, pauses=(), name=""):
        self.pauses, self.name = [tuple(pause) for pause in pauses], name
        self.step_before = self.ready_step = 0

    def pause_if_due(self, trainer, place, memory_step):
        marker = Path(f"paused-{self.name}-{place}-{trainer.global_step}")
        is_last_rank = trainer.global_rank == trainer.world_size - 1
        if (place, trainer.global_step) in self.pauses and is_last_rank and not marker.exists():
            marker.touch()
            note(paused=place, memory_step=memory_step, pid=os.getpid())
            while not Path("release").exists():
                time.sleep(0.01)

    def on_train_batch_start(self, trainer, *_):
        self.step_before = trainer.global_step
        self.pause_if_due(trainer, "batch", trainer.global_step)

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step > self.step_before:
            note(step=trainer.global_step, scenario=self.name)
            self.ready_step = self.step_before

    def on_validation_batch_start(self, trainer, *_):
        self.pause_if_due(trainer, "validation", self.ready_step)

    def on_train_epoch_end(self, trainer, *_):
        self.pause_if_due(trainer, "epoch_end", self.ready_step)

    def on_fit_end(self, trainer, *_):
        self.pause_if_due(trainer, "fit_end", trainer.global_step)


def create_callbacks():
    """The entry point, with which a test watches a script that it has not edited."""
    return [Probe(json.loads(os.environ["PROBE_PAUSES"]))]
