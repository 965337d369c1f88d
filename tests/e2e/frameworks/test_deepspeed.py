"""The DeepSpeed page's scripts and commands, and `DeepSpeedState` in many configurations."""

import textwrap

import pytest

from tests.frameworks import code_blocks, commands
from tests.harness import PRELUDE, Launcher
from tests.restores.two_ranks import run_two_ranks

pytestmark = pytest.mark.full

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

RESUMED = [
    "zero0-fp32",
    "zero0-fp16-fused",
    "zero1-bf16-fp32grads-warmup",
    "zero2-fp16-offload-frozen",
    "zero3-fp16-frozen",
    "zero3-bf16-offload",
    "zero3-fp32-edited-frozen",
]
REFERENCES = ["zero0-bf16-reference", "zero3-bf16-reference"]
REFUSED = {
    "other-base:zero3-fp16-frozen": "has not built the same ones again (module.base.weight)",
    "other-config:zero3-bf16-offload:zero2-bf16": "DeepSpeed's ZeRO stage is 2, but was 3",
    "other-config:zero3-fp16-frozen:zero3-fp16": "the parameters' names, shapes and order is",
    "reason:zero1-elastic": "DeepSpeed's elastic_checkpoint is not supported",
    "reason:zero1-pipeline": "DeepSpeed's PipelineEngine is not supported",
    "reason:zero1-renamed": "this version of DeepSpeed lacks DeepSpeedEngine.micro_steps",
}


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


@pytest.fixture(scope="module")
def profile_attempts(tmp_path_factory):
    """The first attempt is killed only after its last step, so it is an undisturbed run."""
    with Launcher(tmp_path_factory.mktemp("profile")) as launcher:
        start_page_script(launcher, 0, "== 30", KILL).wait()
        return weights(launcher, 0), weights(launcher, 1)


def test_the_profile_resumes_from_the_last_checkpoint(profile_attempts):
    undisturbed, resumed = profile_attempts
    assert len(set(undisturbed.values())) > 50
    assert resumed == since(21, undisturbed)


def test_progress_loses_no_step_at_a_planned_restart(launcher, profile_attempts):
    agent = start_page_script(launcher, 1, ">= 3", "time.sleep(1)")
    launcher.notes(1, step=3)
    agent.ctl("restart")
    agent.wait()
    last_step, _ = max(weights(launcher, 0))
    assert last_step < 30
    assert weights(launcher, 1) == since(last_step + 1, profile_attempts[0])


def test_snapshots_repeat_one_step_and_refuse_another_world_size(launcher, profile_attempts):
    agent = start_page_script(launcher, 2, "== 25", f"until_file('kill'); {KILL}")
    agent.status(lambda status: status["checkpoint"]["memory_step"] == 24)
    agent.warm()
    launcher.touch("kill")
    assert agent.wait().nth("recovered", 1)["tier"] == "memory"
    assert weights(launcher, 1) == since(25, profile_attempts[0])

    resized = launcher.start(
        "--cold", "train.py", "--output_dir", "out", workers=1, env=ENVIRONMENT
    )
    assert "DeepSpeed's world size is 1, but was 2" in resized.wait(1).stderr


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    arguments = [*RESUMED, *REFERENCES, *REFUSED]
    return run_two_ranks(tmp_path_factory.mktemp("ranks"), "deepspeed_ranks", arguments)


@pytest.mark.parametrize("name", RESUMED)
def test_a_restored_engine_equals_an_undisturbed_one(ranks, name):
    for results in ranks:
        result = results[name]
        assert result["own"] == result["undisturbed"]
        assert result["restored"] == result["undisturbed"]
        assert (result["bytes"] > 1 << 20) == ("edited" in name)
        _, _, skipped_steps = result["restored"][1]["counters"]
        assert (0 < skipped_steps < 5) == ("fp16" in name and "zero0" not in name)


@pytest.mark.parametrize("name", REFERENCES)
def test_an_engine_without_an_optimizer_is_restored(ranks, name):
    for results in ranks:
        saved, restored = results[name]
        assert restored == saved


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_restored_is_refused_before_anything_changes(ranks, name):
    for results in ranks:
        assert REFUSED[name] in results[name]
