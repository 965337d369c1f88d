"""The resume rules and the callbacks, with the real Lightning and Hugging Face Trainer."""

import contextlib
import json
import sys

import pytest
import torch

from elasticd.agent.external_checkpoints.layouts import LAYOUTS
from elasticd.agent.external_checkpoints.scanner import CheckpointScanner
from elasticd.agent.spec import ResumeSpec
from tests.harness import run


def started(directory, profile):
    scanner = CheckpointScanner(ResumeSpec(directory, LAYOUTS[profile]), [], None)
    scanner.scan("launch")
    return scanner


def fit_lightning(directory, steps, savers, resume=None):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, lr_schedulers="a setting with the name of a checkpoint's section"):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(
        default_root_dir=directory,
        max_steps=steps,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(**saver) for saver in savers],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(40, 2)), ckpt_path=resume)
    return trainer


@pytest.mark.filterwarnings("ignore")
def test_lightning_is_given_its_full_checkpoint_and_keeps_the_newer_weights(tmp_path):
    scanner = started(directory := tmp_path / "out", "lightning")
    full = {"filename": "full-{step}", "every_n_train_steps": 10}
    best = {"filename": "best-{step}", "every_n_train_steps": 7, "save_weights_only": True}
    fit_lightning(directory, 15, [full, best])
    result = scanner.scan("launch")
    assert result.newest.path == f"{directory}/checkpoints/full-step=10.ckpt"
    assert "skipped the checkpoint checkpoints/best-step=14.ckpt" in result.notices[0]
    assert fit_lightning(directory, 12, [full], result.newest.path).global_step == 12
    with pytest.raises(KeyError, match="contains only the model"):
        fit_lightning(directory, 16, [full], directory / "checkpoints/best-step=14.ckpt")


@pytest.mark.filterwarnings("ignore")
def test_the_hugging_face_trainer_is_never_given_a_model_without_its_optimizer(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    def train(steps, resume=None, **settings):
        settings |= {"max_steps": steps, "save_steps": 2, "use_cpu": True, "report_to": []}
        arguments = transformers.TrainingArguments(str(directory), **settings)
        rows = [{"x": torch.ones(4)}] * 64
        transformers.Trainer(Model(4, 1), arguments, train_dataset=rows).train(resume)

    scanner = started(directory := tmp_path / "out", "huggingface")
    train(2)
    train(4, scanner.scan("launch").newest.path, save_only_model=True)
    result = scanner.scan("launch")
    assert result.newest.path == f"{directory}/checkpoint-2"
    assert "checkpoint-4: it has no optimizer state" in result.notices[0]


class ProgressThatRequestsASave:
    """Stands in for the agent, which asks for a save at step 4, and ends the worker after it."""

    def __init__(self, step):
        pass

    def step_done(self, step):
        return step == 4

    @contextlib.contextmanager
    def saving(self, step):
        yield
        if step == 4:
            raise SystemExit(75)

    def close(self):
        pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "eval_sets"),
    [
        ({"save_strategy": "best", "save_total_limit": 1}, ""),
        ({"save_strategy": "best"}, "ab"),
        ({"save_strategy": "best", "eval_steps": 3}, ""),
        ({"save_strategy": "steps", "save_steps": 2}, "ab"),
        ({"save_strategy": "steps", "save_only_model": True}, ""),
        ({"save_strategy": "epoch"}, ""),
        ({"save_strategy": "no"}, ""),
    ],
    ids=str,
)
def test_the_hugging_face_trainer_saves_a_stop_under_every_strategy(
    tmp_path, monkeypatch, settings, eval_sets
):
    transformers = pytest.importorskip("transformers")
    from elasticd.trainer import huggingface

    class Model(torch.nn.Linear):
        def forward(self, x, labels):  # the loss grows, so only the first evaluation is the best
            return {"loss": super().forward(x).square().mean() + trainer.state.global_step}

    for name in ("step_done", "saving"):
        method = getattr(ProgressThatRequestsASave, name)
        monkeypatch.setattr(f"elasticd.trainer.frameworks.session.TrainerSession.{name}", method)
    scanner = started(directory := tmp_path / "out", "huggingface")
    common = {"max_steps": 8, "eval_strategy": "steps", "eval_steps": 2, "use_cpu": True}
    common |= {"metric_for_best_model": "a_loss" if eval_sets else "loss", "report_to": []}
    arguments = transformers.TrainingArguments(str(directory), **common | settings)
    rows = [{"x": torch.ones(4), "labels": 0}] * 64
    trainer = transformers.Trainer(
        Model(4, 1),
        arguments,
        train_dataset=rows,
        eval_dataset=dict.fromkeys(eval_sets, rows) or rows,
        callbacks=[huggingface.ElasticCallback()],
    )
    with pytest.raises(SystemExit):
        trainer.train()
    newest = scanner.scan("launch").newest
    assert newest and newest.path == f"{directory}/checkpoint-4"
    assert {name: getattr(arguments, name) for name in settings} == settings
    if settings["save_strategy"] == "best":
        state = json.loads((directory / "checkpoint-4/trainer_state.json").read_text())
        best = directory / f"checkpoint-{arguments.eval_steps}"
        assert (state["best_model_checkpoint"], best.exists()) == (str(best), True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_trainer_of_either_lightning_package_saves_a_stop(tmp_path, monkeypatch, package):
    from elasticd.trainer import lightning  # before the package, as sorted imports have it

    framework = pytest.importorskip(package)

    class Model(framework.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    for name in ("step_done", "saving"):
        method = getattr(ProgressThatRequestsASave, name)
        monkeypatch.setattr(lightning.callback.TrainerSession, name, method)
    scanner = started(directory := tmp_path / "out", "lightning")
    # Recent releases check the callback's class only if it is not in a list.
    settings = {"max_steps": 8, "accelerator": "cpu", "logger": False}
    trainer = framework.Trainer(
        default_root_dir=directory, callbacks=lightning.ElasticCallback(), **settings
    )
    with pytest.raises(SystemExit):
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(40, 2)))
    assert scanner.scan("launch").newest.path == f"{directory}/checkpoints/last-elasticd-4.ckpt"


@pytest.mark.full
def test_the_lightning_callback_imports_only_the_package_that_the_script_uses():
    code = (
        "import sys, pytorch_lightning\n"
        "from elasticd.trainer.lightning import ElasticCallback\n"
        "print(issubclass(ElasticCallback, pytorch_lightning.Callback), 'lightning' in sys.modules)"
    )
    assert run(sys.executable, "-c", code).stdout.split() == ["True", "False"]
