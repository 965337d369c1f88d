"""A Lightning script that adds the callback itself, and asks for Lightning's Slurm plug-in."""

import argparse
import json
import os
import time

import lightning as L
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

from elasticd.trainer.lightning import ElasticCallback

parser = argparse.ArgumentParser()
parser.add_argument("--ckpt_path")
args = parser.parse_args()
STEPS, SAVE_EVERY = 100_000, 10


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        facts = {"rank": int(os.environ["RANK"]), "attempt": int(os.environ["ELASTICD_GENERATION"])}
        with open("notes.jsonl", "a") as file:
            file.write(json.dumps(facts | {"step": self.global_step + 1}) + "\n")
        time.sleep(0.05)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


saver = L.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=SAVE_EVERY)
L.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=STEPS,
    callbacks=[saver, ElasticCallback()],
    plugins=[SLURMEnvironment()],
    logger=False,
    enable_progress_bar=False,
).fit(Model(), torch.utils.data.DataLoader(torch.ones(2 * STEPS, 4)), ckpt_path=args.ckpt_path)
