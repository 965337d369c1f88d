"""The DPO trainer, whose steps each take the seconds in the file `delay` beside this script."""

import time
from pathlib import Path

from elasticd.trainer import Checkpointer
from elasticd.trainer.dpo.main import main

step_done = Checkpointer.step_done


def step_done_with_delay(self, step):
    step_done(self, step)
    began = time.monotonic()
    while time.monotonic() < began + float(Path(__file__).with_name("delay").read_text()):
        time.sleep(0.05)


Checkpointer.step_done = step_done_with_delay
main()
