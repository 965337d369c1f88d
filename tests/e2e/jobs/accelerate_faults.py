"""Runs an Accelerate script unchanged, notes its steps, and pauses rank 1 where the test kills it.

`pauses.json` has one place for each attempt: "step N", "before save N" or "after save N".
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path

from accelerate import Accelerator

RANK, ATTEMPT = (int(os.environ[name]) for name in ("RANK", "TORCHELASTIC_RESTART_COUNT"))
PAUSES = json.loads(Path("pauses.json").read_text())
backward, save_state = Accelerator.backward, Accelerator.save_state


def note(**facts):
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps({"rank": RANK, "attempt": ATTEMPT, **facts}) + "\n")


def reach(place):
    if RANK == 1 and PAUSES[ATTEMPT : ATTEMPT + 1] == [place]:
        note(paused=True, pid=os.getpid())
        while not os.path.exists("go on"):
            time.sleep(0.01)


def script_step(offset):
    variables = sys._getframe(2).f_globals
    return variables["loop"].step if "loop" in variables else variables.get("step", 0) + offset


def noted_backward(accelerator, loss):
    if accelerator.sync_gradients:
        step = script_step(1)
        note(trained=step)
        reach(f"step {step}")
    backward(accelerator, loss)


def paused_save_state(accelerator, *args):
    step = script_step(0)
    reach(f"before save {step}")
    save_state(accelerator, *args)
    if "rank-0" not in sys.argv:  # which saves alone
        accelerator.wait_for_everyone()
    reach(f"after save {step}")


Accelerator.backward, Accelerator.save_state = noted_backward, paused_save_state
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
