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
