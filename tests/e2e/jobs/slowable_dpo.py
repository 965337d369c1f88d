"""The DPO trainer, with slower steps on the rank that the file `slow` names, or on `all`."""

import os
import time
from pathlib import Path

from elasticd.trainer import Checkpointer
from elasticd.trainer.dpo.main import main

step_done = Checkpointer.step_done


def step_done_with_delay(self, step):
    step_done(self, step)
    if Path("slow").read_text().strip() in (os.environ["RANK"], "all"):
        time.sleep(0.4)


Checkpointer.step_done = step_done_with_delay
main()
