"""The DPO trainer. Past step 30 it dawdles until the file `hurry` is there, to outlast a fault."""

import os
import runpy
import time

from elasticd.trainer import Checkpointer

step_done = Checkpointer.step_done


def dawdle(self, step):
    step_done(self, step)
    if step > 30 and not os.path.exists("hurry"):
        time.sleep(1)


Checkpointer.step_done = dawdle
runpy.run_module("elasticd.trainer.dpo", run_name="__main__", alter_sys=True)
