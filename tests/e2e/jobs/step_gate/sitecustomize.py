"""Notes each step that an unedited Trainer runs, and holds rank 0 where the test wants it.

With `--logging_steps 1 --disable_tqdm`, the Trainer prints once in each step. Rank 0 waits in that
call for as long as the file `hold-STEP-in-GENERATION` exists, before the snapshot.
"""

import builtins
import json
import os
import sys
import time

plain_print = builtins.print


def noting_print(*values, **options):
    caller = sys._getframe(1)
    if caller.f_code.co_name == "on_log" and "loss" in values[0] and os.environ["RANK"] == "0":
        step = caller.f_locals["state"].global_step
        attempt = int(os.environ.get("ELASTICD_GENERATION", 0))
        with open("notes.jsonl", "a") as file:
            file.write(json.dumps({"rank": 0, "attempt": attempt, "step": step}) + "\n")
        while os.path.exists(f"hold-{step}-in-{attempt}"):
            time.sleep(0.01)
    plain_print(*values, **options)


builtins.print = noting_print
