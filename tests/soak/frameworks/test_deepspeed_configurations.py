"""More of the DeepSpeed page and of `DeepSpeedState`. `DeepSpeedCPUAdam` needs a C++ compiler."""

import os

import pytest

from tests import deepspeed_runs as runs
from tests.harness import BIN
from tests.restores.two_ranks import run_two_ranks

BETTER_THAN_OWN = ["zero2-bf16-cpuadam", "zero3-fp32-cpuadam", "zero0-autocast", "zero2-autocast"]
AS_OWN = [f"zero{stage}-{dtype}" for stage in range(4) for dtype in ("fp32", "bf16", "fp16")]
AS_OWN += ["zero1-fp32-offload", "zero2-fp32-edited-frozen", "zero0-bf16-frozen"]
AS_OWN += ["zero0-fp16-fused", "zero1-bf16-fp32grads-warmup", "zero2-fp16-offload-frozen"]
AS_OWN += ["zero3-bf16-offload", "zero3-fp32-edited-frozen"]
REFERENCES = ["zero0-bf16-reference", "zero3-bf16-reference"]
REFUSED = {
    "other-config:zero3-fp16:zero3-fp16-frozen": "the parameters' names, shapes and order is",
    "reason:zero1-elastic": "DeepSpeed's elastic_checkpoint is not supported",
    "reason:zero1-pipeline": "DeepSpeed's PipelineEngine is not supported",
}
LAYOUTS = ["layout:zero0-bf16", "layout:zero0-bf16-partitioned"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    path = f"{BIN}:{os.environ['PATH']}"  # for ninja
    # Autocast comes last, since a later Checkpointer would take its scalers for omitted state.
    arguments = [*LAYOUTS, *AS_OWN, *REFERENCES, *REFUSED, *BETTER_THAN_OWN]
    return run_two_ranks(folder, "deepspeed_ranks", arguments, PATH=path)


@pytest.mark.parametrize("name", BETTER_THAN_OWN + AS_OWN)
def test_a_restored_engine_equals_an_undisturbed_one(ranks, name):
    for results in ranks:
        runs.assert_resumed_exactly(name, results[name])
        assert (results[name]["own"] == results[name]["undisturbed"]) == (name in AS_OWN)


@pytest.mark.parametrize("name", REFERENCES)
def test_an_engine_without_an_optimizer_is_restored(ranks, name):
    for results in ranks:
        saved, restored = results[name]
        assert restored == saved


@pytest.mark.parametrize("name", REFUSED)
def test_other_parameters_and_unsupported_features_are_refused(ranks, name):
    assert all(REFUSED[name] in results[name] for results in ranks)


def test_a_partitioned_optimizer_fixes_the_world_size_even_at_stage_0(ranks):
    assert [ranks[0][name]["world size"] for name in LAYOUTS] == [None, 2]


def test_progress_loses_no_step_at_a_planned_restart(launcher, tmp_path_factory):
    undisturbed, _ = runs.run_with_profile(tmp_path_factory.mktemp("profile"))
    agent = runs.start_page_script(launcher, 1, ">= 3", "time.sleep(1)")
    launcher.notes(1, step=3)
    agent.ctl("restart")
    agent.wait()
    last_step, _ = max(runs.weights(launcher, 0))
    assert last_step < 30
    assert runs.weights(launcher, 1) == runs.since(last_step + 1, undisturbed)


def test_another_world_size_is_refused(launcher):
    runs.start_page_script(launcher, 2, "== 0", "pass").wait()
    command = ["--cold", "train.py", "--output_dir", "out"]
    resized = launcher.start(*command, workers=1, env=runs.ENVIRONMENT)
    assert "DeepSpeed's world size is 1, but was 2" in resized.wait(1).stderr
