"""A script for each framework that knows nothing of elasticd. Only Accelerate's has a resume flag.

The JSON file has `output_dir` or `place`, which the script saves in. The file `steps` has a number.
"""

import argparse
import json
import os
import time
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("framework")
parser.add_argument("config")
if "accelerate" in parser.parse_known_args()[0].framework:
    parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()
config = json.loads(Path(args.config).read_text())
DIRECTORY = config.get("output_dir") or config.get("place")
STEPS, SAVE_EVERY = int(Path("steps").read_text()), 3
ROWS = [{"x": torch.ones(4)}] * 800


def note(step):
    with open("notes.jsonl", "a") as file:
        attempt = int(os.environ.get("ELASTICD_GENERATION", "0"))
        file.write(json.dumps({"rank": 0, "attempt": attempt, "step": step}) + "\n")
    time.sleep(0.3)


def huggingface():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x):
            note(trainer.state.global_step + 1)
            return {"loss": super().forward(x).square().mean()}

    settings = {"max_steps": STEPS, "save_steps": SAVE_EVERY, "use_cpu": True, "report_to": []}
    trainer = Trainer(Model(4, 1), TrainingArguments(DIRECTORY, **settings), train_dataset=ROWS)
    trainer.train()


def lightning():
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            note(self.global_step + 1)
            return self.layer(batch["x"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saver = L.pytorch.callbacks.ModelCheckpoint(DIRECTORY, every_n_train_steps=SAVE_EVERY)
    trainer = L.Trainer(accelerator="cpu", max_steps=STEPS, callbacks=[saver])
    trainer.fit(Model(), torch.utils.data.DataLoader(ROWS))


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    first = 0
    if args.resume_from_checkpoint:
        accelerator.load_state(args.resume_from_checkpoint)
        first = int(args.resume_from_checkpoint.rpartition("_")[2])
    for step in range(first + 1, STEPS + 1):
        note(step)
        accelerator.backward(model(ROWS[0]["x"]).square().mean())
        optimizer.step()
        if step % SAVE_EVERY == 0:
            accelerator.save_state(f"{DIRECTORY}/step_{step}")


globals()[args.framework]()
