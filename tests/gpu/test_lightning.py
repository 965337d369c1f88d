"""Checks that Lightning with DeepSpeed ZeRO goes on bit for bit after a rank is killed."""

import importlib.util

import pytest

from tests import lightning_runs
from tests.gpu import rig
from tests.harness import JOBS, need


@pytest.mark.parametrize("scenario", ["zero2", "zero3"])
def test_lightning_with_deepspeed_repeats_at_most_a_step(ranks, record, tmp_path, scenario):
    for package in ("lightning", "deepspeed"):
        need(importlib.util.find_spec(package), f"the package {package}")
    script = [JOBS / "lightning_scenarios.py", "lightning", scenario]
    agents = ranks.start(*lightning_runs.PROFILE, *script, env={"DS_ACCELERATOR": rig.DEVICE})
    outcome = lightning_runs.run_scenarios(tmp_path, agents[-1], [scenario])[scenario]
    recoveries = agents[0].events("recovered")
    record(**outcome._asdict(), recoveries=recoveries)
    assert outcome.no_snapshots_reason is None
    assert outcome.repeated_steps in ([5], [5, 7])  # the steps before the two kills
    assert len(recoveries) >= 2
