"""The DPO trainer. The rank that the file `slow` names dawdles."""

import os
import time
from pathlib import Path

from elasticd.trainer import Checkpointer
from elasticd.trainer.dpo.main import main

step_done = Checkpointer.step_done


def dawdle(self, step):
    step_done(self, step)
    if Path("slow").read_text().strip() == os.environ["RANK"]:
        time.sleep(0.4)


Checkpointer.step_done = dawdle
main()
