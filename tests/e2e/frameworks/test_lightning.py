"""Unedited Lightning scripts go on bit for bit after faults, from snapshots."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import frameworks, lightning_runs
from tests.harness import BIN, JOBS, ROOT, free_port, run

pytestmark = pytest.mark.full
# The example has 8 steps in an epoch, and saves after each 8th step, before it validates.
KILLS = [["batch", 11], ["batch", 16], ["validation", 24], ["epoch_end", 32]]
STOP = ["batch", 34]


def checkpoint_names(folder):
    found = folder.glob("lightning_logs/**/*.ckpt")
    return sorted(str(p.relative_to(folder)) for p in found if "last-elasticd" not in p.name)


def test_the_pages_job_repeats_at_most_a_step_and_ends_with_the_same_weights(launcher, tmp_path):
    (undisturbed := tmp_path / "undisturbed").mkdir()
    for folder in (tmp_path, undisturbed):
        shutil.copy(ROOT / "examples" / "lightning" / "train.py", folder)
    torchrun = [BIN / "torchrun", "--nproc-per-node", 2, "--master-port", free_port()]
    done = run(*torchrun, "train.py", cwd=undisturbed)
    assert done.returncode == 0, done.stderr
    assert "ElasticCallback" not in done.stderr

    [command] = frameworks.commands("lightning.md")
    status, stop = frameworks.commands("lightning.md", "elasticctl")
    env = lightning_runs.install_probe(tmp_path, [*KILLS, STOP])
    agent = launcher.start(*command, env=env)
    faults = lightning_runs.Faults(tmp_path)
    for _ in KILLS:
        faults.kill(agent, faults.next_pause(agent))
    faults.next_pause(agent)
    assert [event["step"] for event in agent.events("recovered")] == [11, 16, 23, 31]
    assert [event["start"] for event in agent.events("generation")[1:]] == ["warm"] * 4
    # A checkpoint is read only at the two restarts for which it is newer than the snapshot.
    assert agent.stderr.count("Restoring states from the checkpoint") == 2
    assert "34" in agent.ctl(*status)

    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(agent.ctl, *stop)
        lightning_runs.release_for_stop(agent, tmp_path)
        stopping.result()
    assert not (tmp_path / "model.pt").exists()
    launcher.start(*command, env=env).wait()

    assert faults.repeated_steps() == [24, 32]
    weights, expected = (torch.load(folder / "model.pt") for folder in (tmp_path, undisturbed))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert checkpoint_names(tmp_path) == checkpoint_names(undisturbed)


def test_pytorch_lightning_goes_on_exactly_with_hooks_and_manual_optimization(launcher, tmp_path):
    names = ["hooks", "manual", "datamodule", "exporting"]
    script = [JOBS / "lightning_scenarios.py", "pytorch_lightning", *names]
    agent = launcher.start(*lightning_runs.PROFILE, *script)
    outcomes = lightning_runs.run_scenarios(tmp_path, agent, names)
    assert {name: outcome.repeated_steps for name, outcome in outcomes.items()} == {
        "hooks": [5],
        "manual": [],
        "datamodule": [],
        "exporting": [],
    }
    assert "hook writes files" in outcomes["exporting"].no_snapshots_reason
