"""A script that never closes its Checkpointer saves as the interpreter exits."""

import sys

from tests.harness import run

# Runs once for each ending in its arguments, and prints the exit statuses. The runs are forked, so
# that torch is imported only once.
NEVER_CLOSES = """
import multiprocessing, os, shutil, sys
from elasticd.trainer import Checkpointer

def main(directory, ending):
    checkpointer = Checkpointer(directory, {"counts": {"seen": 3}})
    checkpointer.step_done(2)
    child = multiprocessing.get_context("fork").Process()
    child.start(), child.join()
    checkpointer.step_done(3)
    exec(ending)

for index, ending in enumerate(sys.argv[2:]):
    if (pid := os.fork()) == 0:
        main(f"{sys.argv[1]}/{index}", ending)
        break
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""

# The exit status and the checkpoints that each ending leaves.
OUTCOMES = {
    "pass": (0, ["step-00000003"]),
    "1 / 0": (1, []),
    "sys.exit('the loss is NaN')": (1, ["after-step-00000003"]),
    "shutil.rmtree(directory)": (1, []),
}


def test_only_a_clean_end_saves_the_last_step(tmp_path):
    done = run(sys.executable, "-c", NEVER_CLOSES, tmp_path, *OUTCOMES)
    outcomes = [
        (int(status), [path.name for path in tmp_path.glob(f"{index}/*step*")])
        for index, status in enumerate(done.stdout.split())
    ]
    assert outcomes == list(OUTCOMES.values()), done.stderr


# The script registers its own handler between the import and the first use of `Checkpointer`.
FAILED_SAVE_SCRIPT = """
import atexit, math, sys
import elasticd.trainer
atexit.register(print, "the script's handler ran")
import torch
model = torch.nn.Linear(2, 2)
checkpointer = elasticd.trainer.Checkpointer(sys.argv[1], {"model": model})
torch.nn.init.constant_(model.bias, math.nan)
checkpointer.step_done(1)
"""


def test_a_failed_save_at_exit_skips_no_handler_registered_after_the_import(tmp_path):
    result = run(sys.executable, "-c", FAILED_SAVE_SCRIPT, tmp_path)
    assert "step 1 was not saved" in result.stderr
    assert (result.returncode, result.stdout) == (1, "the script's handler ran\n")
