"""The DPO trainer. Before step 30 it waits for its replicas, as a real model's slow steps would.
Past step 30 it dawdles on 2 ranks, so that a third has the time to join."""

import os
import runpy
import time
from pathlib import Path

from elasticd.ctl import client
from elasticd.state.directory import StateDir
from elasticd.trainer import Checkpointer

HOME = StateDir(Path("b.state"))
step_done = Checkpointer.step_done


def dawdle(self, step):
    step_done(self, step)
    while step < 30 and (client.status(HOME)["checkpoint"]["replica_step"] or 0) < step - 1:
        time.sleep(0.03)
    if step > 30 and os.environ["WORLD_SIZE"] == "2":
        time.sleep(1)


Checkpointer.step_done = dawdle
runpy.run_module("elasticd.trainer.dpo", run_name="__main__", alter_sys=True)
