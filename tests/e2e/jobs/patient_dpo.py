"""The DPO trainer with slowed-down steps.

Before step 30, each step waits for the previous one to be replicated, as a real model's slow steps
would allow. After step 30, steps are slow on 2 ranks, so that a third node has time to join.
"""

import os
import runpy
import time
from pathlib import Path

from elasticd.ctl import client
from elasticd.state.directory import StateDir
from elasticd.trainer import Checkpointer

STATE_DIR = StateDir(Path("b.state"))
step_done = Checkpointer.step_done


def slow_step_done(self, step):
    step_done(self, step)
    while step < 30 and (client.status(STATE_DIR)["checkpoint"]["replica_step"] or 0) < step - 1:
        time.sleep(0.03)
    if step > 30 and os.environ["WORLD_SIZE"] == "2":
        time.sleep(1)


Checkpointer.step_done = slow_step_done
runpy.run_module("elasticd.trainer.dpo", run_name="__main__", alter_sys=True)
