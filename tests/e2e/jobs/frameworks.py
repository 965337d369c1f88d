"""One small regression under Lightning, the Hugging Face Trainer or DeepSpeed."""

import argparse
import json
import os
import time

import torch

parser = argparse.ArgumentParser()
parser.add_argument("framework")
parser.add_argument("--output_dir")
parser.add_argument("--ckpt_path", "--resume_from_checkpoint")
args = parser.parse_args()
STEPS, SAVE_EVERY = 100_000, 10


def note(step):
    facts = {"rank": int(os.environ["RANK"]), "attempt": int(os.environ["ELASTICD_GENERATION"])}
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps(facts | {"step": step}) + "\n")
    time.sleep(0.05)


def rows():
    return [{"x": torch.ones(4)}] * 2 * STEPS


def lightning():
    import lightning as L
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    from elasticd.trainer.lightning import ElasticCallback

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            note(self.global_step + 1)
            return self.layer(batch["x"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saver = L.pytorch.callbacks.ModelCheckpoint(args.output_dir, every_n_train_steps=SAVE_EVERY)
    L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=STEPS,
        callbacks=[saver, ElasticCallback()],
        plugins=[SLURMEnvironment()],
        logger=False,
        enable_progress_bar=False,
    ).fit(Model(), torch.utils.data.DataLoader(rows()), ckpt_path=args.ckpt_path)


def huggingface():
    from transformers import Trainer, TrainingArguments

    from elasticd.trainer.huggingface import ElasticCallback

    class Model(torch.nn.Linear):
        def forward(self, x):
            note(trainer.state.global_step + 1)
            return {"loss": super().forward(x).square().mean()}

    settings = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
    settings |= {"max_steps": STEPS, "save_steps": SAVE_EVERY, "save_total_limit": 2}
    arguments = TrainingArguments(args.output_dir, **settings)
    trainer = Trainer(Model(4, 1), arguments, train_dataset=rows(), callbacks=[ElasticCallback()])
    trainer.train(args.ckpt_path)


def deepspeed():
    import deepspeed

    from elasticd.trainer import Progress

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # slow to compile
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.load_checkpoint(args.output_dir)
    progress = Progress(engine.global_steps)
    while engine.global_steps < STEPS:
        note(engine.global_steps + 1)
        engine.backward(engine(torch.ones(1, 4)).square().mean())
        engine.step()
        if progress.step_done(engine.global_steps) or engine.global_steps % SAVE_EVERY == 0:
            with progress.saving(engine.global_steps):
                engine.save_checkpoint(args.output_dir)


globals()[args.framework]()
