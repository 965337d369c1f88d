"""The set-ups of Lightning's Trainer that tests/e2e/frameworks has no time for."""

import os
import shutil
import signal

import pytest

from tests import lightning_runs
from tests.harness import JOBS, ROOT

CLI_SCRIPT = """
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel

    LightningCLI(BoringModel, BoringDataModule)
"""
TWO_FITS_SCRIPT = """
    import lightning as L
    from lightning.pytorch.demos.boring_classes import BoringModel

    for steps in (3, 12):
        saver = L.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=5)
        trainer = L.Trainer(max_steps=steps, callbacks=[saver], enable_progress_bar=False)
        trainer.fit(BoringModel())
        trainer.validate(trainer.lightning_module)
"""
SPAWN_SCRIPT = """
    import lightning as L
    from lightning.pytorch.demos.boring_classes import BoringModel

    if __name__ == "__main__":
        saver = L.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=5)
        trainer = L.Trainer(max_steps=9, callbacks=[saver], strategy="ddp_spawn", devices=1)
        trainer.fit(BoringModel())
"""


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
        assert outcome.repeated_steps in ([5], [5, 7])  # the steps before the two kills
        assert outcome.no_snapshots_reason is None


def test_an_unsupported_set_up_trains_as_before_and_the_status_says_why(launcher):
    reasons = {
        "gathering": "hook runs a collective",
        "unloadable": "datetime.date",
        "list": "is a dict_values",
        "swa": "a scheduler has changed",
    }
    for name, outcome in run_scenarios(launcher, reasons, workers=2).items():
        assert reasons[name] in outcome.no_snapshots_reason


def trained_steps(launcher, generation):
    notes = launcher.notes(rank=0, attempt=generation, scenario="")
    return [note["step"] for note in notes]


def test_lightning_cli_resumes_although_its_config_file_exists(launcher, tmp_path):
    pytest.importorskip("jsonargparse")
    flags = ["--trainer.logger=false", "--trainer.max_steps=8", "--trainer.default_root_dir=out"]
    env = lightning_runs.install_probe(tmp_path, [["batch", 5]])
    script = launcher.script(CLI_SCRIPT)
    agent = launcher.start(*lightning_runs.PROFILE, script, "fit", *flags, env=env)
    faults = lightning_runs.Faults(tmp_path)
    faults.kill(agent, faults.next_pause(agent))
    agent.wait()
    assert trained_steps(launcher, generation=2) == [6, 7, 8]


def test_without_snapshots_only_the_call_that_saved_a_checkpoint_loads_it(launcher, tmp_path):
    env = lightning_runs.install_probe(tmp_path, [["batch", 7]])
    flags = ["--profile", "lightning", "--snapshot-every", 0]
    agent = launcher.start(*flags, launcher.script(TWO_FITS_SCRIPT), env=env)
    os.kill(lightning_runs.Faults(tmp_path).next_pause(agent)["pid"], signal.SIGKILL)
    agent.wait()
    assert trained_steps(launcher, generation=2) == [1, 2, 3, *range(6, 13)]
    assert {path.parts[-3] for path in tmp_path.rglob("*.ckpt")} == {"version_1"}


def test_a_spawning_strategy_resumes_from_its_checkpoint(launcher, tmp_path):
    env = lightning_runs.install_probe(tmp_path, [["batch", 7]])
    script = launcher.script(SPAWN_SCRIPT, prelude="")
    agent = launcher.start("--profile", "lightning", script, env=env)
    os.kill(lightning_runs.Faults(tmp_path).next_pause(agent)["pid"], signal.SIGKILL)
    agent.wait()
    assert trained_steps(launcher, generation=2) == [6, 7, 8, 9]
    assert "the strategy starts processes of its own" in agent.stderr


def test_a_stopped_job_goes_on_from_its_snapshot_with_fewer_ranks(launcher, tmp_path):
    shutil.copy(ROOT / "examples" / "lightning" / "train.py", tmp_path)
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace("max_epochs=6", "max_epochs=6, strategy='ddp'"))
    env = lightning_runs.install_probe(tmp_path, [["batch", 11]])
    command = ["--profile", "lightning", "--snapshot-every", 1, script]
    agent = launcher.start(*command, workers=2, env=env)
    lightning_runs.Faults(tmp_path).next_pause(agent)
    agent.process.terminate()
    lightning_runs.release_for_stop(agent, tmp_path)
    stopped_at = trained_steps(launcher, generation=1)[-1]
    resumed = launcher.start(*command, workers=1, env=env).wait()
    assert resumed.nth("restored", 1)["step"] == stopped_at
    assert "Restoring states from the checkpoint" not in resumed.stderr
    assert (tmp_path / "model.pt").exists()
