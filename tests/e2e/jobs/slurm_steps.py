"""A trainer without torch that counts steps, and saves the count when it is asked to.

A save lasts for as long as the file `hold` exists. The file `finish` ends the job.
"""

import json
import os
import time
from pathlib import Path

from elasticd.trainer import Progress, generation

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
task = os.environ.get("SLURM_ARRAY_TASK_ID", "")
where = {"rank": rank, "size": size, "task": task, "generation": generation()}
where["attempt"] = int(os.environ.get("SLURM_RESTART_COUNT", 0))
checkpoint = Path(f"step{task}")


def note(**facts):
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps(where | facts) + "\n")


step = int(checkpoint.read_text()) if checkpoint.exists() else 0
progress = Progress(step)
note(event="start", step=step, node=os.environ["SLURMD_NODENAME"])
first_step = step
while not os.path.exists("finish"):
    time.sleep(0.1)
    step += 1
    if progress.step_done(step):
        with progress.saving(step):
            note(event="saving", step=step)
            while os.path.exists("hold"):
                time.sleep(0.02)
            if rank == 0:
                checkpoint.write_text(str(step))
            note(event="saved", step=step)
    if step == first_step + 3:
        note(event="training")
note(event="finished")
