"""Runs TRL's stock SFT script for `benchmarks.trl_goodput`, with a hook on the optimizer.

The hook notes each step, sleeps as if for a GPU, and waits while the file `hold` exists.
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

RANK = int(os.environ["RANK"])


def after_step(optimizer, *_):
    time.sleep(float(os.environ["SLEEP_S"]))
    while os.path.exists("hold"):
        time.sleep(0.01)
    if RANK == 0:
        step = int(next(iter(optimizer.state.values()))["step"])
        with open("run/metrics.jsonl", "a") as metrics:
            metrics.write(json.dumps({"step": step}) + "\n")


def resume_flags():
    """Returns the newest complete checkpoint, which a careful user of torchrun would pass."""
    complete = [state.parent for state in Path("out").glob("checkpoint-*/trainer_state.json")]
    newest = max(complete, key=lambda path: int(path.name.split("-")[1]), default=None)
    return ["--resume_from_checkpoint", str(newest)] if newest else []


Path("run").mkdir(exist_ok=True)
Path(f"pid{RANK}").write_text(str(os.getpid()))
register_optimizer_step_post_hook(after_step)
if "ELASTICD_GENERATION" not in os.environ:
    sys.argv += resume_flags()
runpy.run_module("trl.scripts.sft", run_name="__main__")
