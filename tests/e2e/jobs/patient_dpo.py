"""The DPO trainer. Past step 30 it dawdles on 2 ranks, so that a third has the time to join."""

import os
import runpy
import time

from elasticd.trainer import Checkpointer

step_done = Checkpointer.step_done


def dawdle(self, step):
    step_done(self, step)
    if step > 30 and os.environ["WORLD_SIZE"] == "2":
        time.sleep(1)


Checkpointer.step_done = dawdle
runpy.run_module("elasticd.trainer.dpo", run_name="__main__", alter_sys=True)
