"""More configurations of `DeepSpeedState`. `DeepSpeedCPUAdam` needs a C++ compiler."""

import os

import pytest

from tests.harness import BIN
from tests.restores.two_ranks import run_two_ranks

BETTER_THAN_OWN = ["zero2-bf16-cpuadam", "zero3-fp32-cpuadam", "zero0-autocast", "zero2-autocast"]
AS_OWN = [f"zero{stage}-{dtype}" for stage in range(4) for dtype in ("fp32", "bf16", "fp16")]
AS_OWN += ["zero1-fp32-offload", "zero2-fp32-edited-frozen", "zero0-bf16-frozen"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    path = f"{BIN}:{os.environ['PATH']}"  # for ninja
    # Autocast comes last, since a later Checkpointer would take its scalers for omitted state.
    return run_two_ranks(folder, "deepspeed_ranks", AS_OWN + BETTER_THAN_OWN, PATH=path)


@pytest.mark.parametrize("name", BETTER_THAN_OWN + AS_OWN)
def test_a_restored_engine_equals_an_undisturbed_one(ranks, name):
    for results in ranks:
        assert results[name]["restored"] == results[name]["undisturbed"]
        assert (results[name]["own"] == results[name]["undisturbed"]) == (name in AS_OWN)
