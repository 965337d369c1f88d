"""The DPO trainer. Each step also sleeps, as if for a GPU, and elasticd's work comes on top."""

import os
import time
from pathlib import Path

from elasticd.trainer import Checkpointer
from elasticd.trainer.dpo.main import main

GPU_S = 0.2
step_done = Checkpointer.step_done


def after_the_gpu(self, step):
    time.sleep(GPU_S)
    step_done(self, step)
    while os.path.exists("hold"):  # it is another job's turn
        time.sleep(0.1)


Checkpointer.step_done = after_the_gpu
Path(f"pid{os.environ['RANK']}").write_text(str(os.getpid()))
main()
