"""The DPO trainer, with a sleep in each step that simulates waiting for a GPU."""

import os
import time
from pathlib import Path

from elasticd.trainer import Checkpointer
from elasticd.trainer.dpo.main import main

GPU_S = 0.2
step_done = Checkpointer.step_done


def slow_step_done(self, step):
    time.sleep(GPU_S)
    step_done(self, step)
    while os.path.exists("hold"):  # the benchmark is measuring another job
        time.sleep(0.1)


Checkpointer.step_done = slow_step_done
Path(f"pid{os.environ['RANK']}").write_text(str(os.getpid()))
main()
