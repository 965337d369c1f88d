"""Runs the scripts of the DeepSpeed page, and checks the results of `deepspeed_ranks`."""

import textwrap

from tests.frameworks import code_blocks, commands
from tests.harness import PRELUDE, Launcher

PAGE = "deepspeed.md"
ENVIRONMENT = {"DS_ACCELERATOR": "cpu"}
BEFORE_SETUP = """
import deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # slow to compile
"""
# Notes the weights after each step. In the first attempt, `fault` then runs at `step`.
AFTER_SETUP = """
import hashlib
undisturbed_step = train_one_step
def train_one_step():
    undisturbed_step()
    data = torch.cat([p.ds_tensor for p in model.parameters()]).numpy().tobytes()
    note(step=engine.global_steps, weights=hashlib.sha256(data).hexdigest())
    if ATTEMPT == 0 and engine.global_steps {condition}:
        {fault}
"""
KILL = "torch.distributed.barrier(); RANK and os.kill(os.getpid(), signal.SIGKILL)"


def start_page_script(launcher, level, condition, fault):
    setup, *loops = code_blocks(PAGE, "python")
    hook = textwrap.dedent(AFTER_SETUP).format(condition=condition, fault=fault)
    launcher.script(BEFORE_SETUP + setup + hook + loops[level], "train.py", PRELUDE)
    with_profile, without_profile = commands(PAGE)
    # The first two jobs restart before a fork server would be ready.
    command = without_profile if level == 2 else ["--cold", *with_profile]
    return launcher.start(*command, env=ENVIRONMENT)


def weights(launcher, attempt):
    notes = launcher.notes(attempt=attempt)
    return {(note["step"], note["rank"]): note["weights"] for note in notes}


def since(step, undisturbed):
    return {key: value for key, value in undisturbed.items() if key[0] >= step}


def run_with_profile(folder):
    """Returns the weights of two attempts. The first is killed only after its last step."""
    with Launcher(folder) as launcher:
        start_page_script(launcher, 0, "== 30", KILL).wait()
        return weights(launcher, 0), weights(launcher, 1)


def assert_resumed_exactly(name, result):
    assert result["restored"] == result["undisturbed"]
    assert (result["bytes"] > 1 << 20) == ("edited" in name)
    _, _, skipped_steps = result["restored"][1]["counters"]
    assert (0 < skipped_steps < 5) == ("fp16" in name and "zero0" not in name)
