"""The resume rules, on checkpoints that Lightning and the Hugging Face Trainer have written."""

import pytest
import torch

from elasticd.agent.external_checkpoints.layouts import LAYOUTS
from elasticd.agent.external_checkpoints.scanner import CheckpointScanner
from elasticd.agent.spec import ResumeSpec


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
