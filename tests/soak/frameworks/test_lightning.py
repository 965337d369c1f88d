"""The set-ups of Lightning's Trainer that tests/e2e/frameworks has no time for."""

import pytest

from tests import lightning_runs
from tests.harness import JOBS


def run_scenarios(launcher, names, workers):
    script = [JOBS / "lightning_scenarios.py", "lightning", *names]
    env = {"DS_ACCELERATOR": "cpu"}
    agent = launcher.start(*lightning_runs.PROFILE, *script, workers=workers, env=env)
    return lightning_runs.run_scenarios(launcher.folder, agent, list(names))


@pytest.mark.parametrize(
    ("workers", "names"),
    [
        pytest.param(1, "combined stream one_cycle stateful workers explicit", id="data"),
        pytest.param(1, "scaler early_stopping accumulation tuner", id="trainer"),
        pytest.param(2, "fsdp2 lora", id="models"),
        pytest.param(3, "one_cycle", id="three_ranks"),
    ],
)
def test_a_set_up_goes_on_exactly_and_repeats_no_step(launcher, workers, names):
    outcomes = run_scenarios(launcher, names.split(), workers)
    assert outcomes == dict.fromkeys(names.split(), ([], None))


def test_deepspeed_goes_on_exactly_although_it_accumulates_across_epochs(launcher):
    for outcome in run_scenarios(launcher, ["zero1", "zero2", "zero3"], workers=2).values():
        assert len(outcome.repeated_steps) <= 1
        assert outcome.no_snapshots_reason is None


def test_an_unsupported_set_up_trains_as_before_and_the_status_says_why(launcher):
    reasons = {
        "gathering": "hook runs a collective",
        "unloadable": "datetime.date",
        "list": "not a DataLoader",
        "swa": "a scheduler has changed",
    }
    for name, outcome in run_scenarios(launcher, reasons, workers=2).items():
        assert reasons[name] in outcome.no_snapshots_reason
