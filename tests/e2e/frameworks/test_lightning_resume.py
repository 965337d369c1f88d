"""Which checkpoint each `fit` call of a restarted Lightning script loads. No agent is needed."""

import contextlib
import linecache
import pickle
import runpy
import textwrap

import pytest
import torch

from elasticd.agent.runtime.ipc.profile import ProfileSettings, ResumePoint

pytestmark = pytest.mark.filterwarnings("ignore")

PRELUDE = """
import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

class Model(BoringModel):
    def on_train_start(self):
        first_steps.append(self.global_step)

    def on_train_batch_start(self, *_):
        if self.global_step == 3 and len(first_steps) == fail_in_call:
            raise InterruptedError

def fit(*callbacks, **hyperparameters):
    model = Model()
    model.hparams.update(hyperparameters)
    callbacks = [*callbacks, ModelCheckpoint("out", every_n_train_steps=2)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    L.Trainer(accelerator="cpu", max_steps=4, callbacks=callbacks, **quiet).fit(model)
"""
MOVED = "def main():\n    fit()\nmain()"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs a script as a worker would, and returns the step at which each `fit` call began."""
    lightning = pytest.importorskip("lightning")
    from elasticd.trainer.lightning import calls

    def save_checkpoint(trainer, path, *args, **kwargs):
        original(trainer, path, *args, **kwargs)
        saved.append(str(path))

    def run(body, fail_in_call=None):
        profile = ProfileSettings("lightning", str(tmp_path), str(tmp_path / "_elasticd"))
        point = ResumePoint(saved[-1] if saved else None, snapshot_series="1")
        for name, value in (profile.to_environment() | point.to_environment()).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(calls, "_calls_in_process", {})
        (script := tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(body))
        linecache.clearcache()
        variables = {"first_steps": [], "fail_in_call": fail_in_call}
        with contextlib.suppress(InterruptedError):
            runpy.run_path(str(script), variables, "__main__")
        return variables["first_steps"]

    saved = run.saved = []
    original = lightning.Trainer.save_checkpoint
    monkeypatch.setattr(lightning.Trainer, "save_checkpoint", save_checkpoint)
    monkeypatch.chdir(tmp_path)
    return run


def test_the_only_call_adds_nothing_to_its_checkpoints_and_may_move(start):
    start("fit()", fail_in_call=1)
    assert not [key for key in torch.load(start.saved[-1]) if "elasticd" in key]
    assert start(MOVED) == [2]


def test_a_later_call_resumes_whether_or_not_the_script_skips_the_finished_one(start):
    script = "if {}:\n    fit()\nfit()"
    start(script.format(True), fail_in_call=2)
    assert start(script.format(False), fail_in_call=1) == [2]
    assert start(script.format(True)) == [0, 2]


def test_a_finished_call_that_is_skipped_does_not_pass_its_checkpoint_on(start):
    start("fit()")
    assert start("if False:\n    fit()\nfit()") == [0]


def test_a_later_call_that_has_moved_does_not_start_from_step_0(start):
    start("fit()\nfit()", fail_in_call=2)
    for script in (MOVED, "fit()\n" + MOVED, "fit()\n" + MOVED):
        with pytest.raises(RuntimeError, match=r"step 0 beside .*as ckpt_path"):
            start(script)


def test_a_call_with_other_settings_does_not_take_over_an_unfinished_one(start):
    start("fit(lr=0.1)\nfit(lr=0.2)", fail_in_call=1)
    with pytest.raises(RuntimeError, match="step 0 beside"):
        start("if False:\n    fit(lr=0.1)\nfit(lr=0.2)")


def test_a_call_whose_error_the_script_catches_counts_as_finished(start):
    script = """
        try:
            fit(L.pytorch.callbacks.LambdaCallback(on_train_end=lambda *_: 1 / 0))
        except ZeroDivisionError:
            fit(lr=0.1)
    """
    assert start(script, fail_in_call=2) == [0, 0]
    assert start(script) == [0, 2]


def test_another_trial_of_a_loop_starts_from_step_0(start):
    script = "for _ in range(1):\n    fit(lr={})"
    start(script.format(0.1), fail_in_call=1)
    assert start(script.format(0.1), fail_in_call=1) == [2]
    assert start(script.format(0.2)) == [0]


def test_the_checkpoint_may_be_in_the_directory_of_any_model_checkpoint(start):
    script = "fit(ModelCheckpoint('rare', every_n_train_steps=100))"
    start(script, fail_in_call=1)
    assert start(script) == [2]


def test_any_class_is_unpickled_only_from_a_file_that_others_cannot_write(start, tmp_path):
    script = "import datetime\nfit(day=datetime.date(2020, 1, 1))"
    start(script, fail_in_call=1)
    assert start(script, fail_in_call=1) == [2]
    (tmp_path / start.saved[-1]).chmod(0o666)
    with pytest.raises(pickle.UnpicklingError, match="weights_only"):
        start(script)


def test_lightning_cli_keeps_this_runs_config_and_refuses_another_runs(start, tmp_path):
    pytest.importorskip("jsonargparse")
    script = """
        from lightning.pytorch.cli import LightningCLI
        flags = ["--trainer.logger=false", "--trainer.accelerator=cpu", "--trainer.max_steps={}"]
        cli = LightningCLI(Model, args=flags, run=False, seed_everything_default=False)
        cli.trainer.fit(cli.model)
    """
    (config := tmp_path / "config.yaml").write_text("another run's")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="to NOT exist"):
            start(script.format(4))
    config.unlink()
    assert start(script.format(4), fail_in_call=1) == [0]
    assert start(script.format(5)) == [0]
    assert "max_steps: 4" in config.read_text()


def test_fsdp1_and_a_version_without_a_private_name_get_no_snapshots():
    lightning = pytest.importorskip("lightning")
    from elasticd.trainer.lightning.support import unsupported_reason

    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    assert unsupported_reason(trainer) is None
    # The Trainer itself refuses this strategy on a CPU.
    trainer._accelerator_connector.strategy = lightning.pytorch.strategies.FSDPStrategy()
    assert "FSDPStrategy uses FSDP1" in unsupported_reason(trainer)
    del trainer.fit_loop._data_fetcher
    assert unsupported_reason(trainer).endswith("has no Trainer.fit_loop._data_fetcher")
