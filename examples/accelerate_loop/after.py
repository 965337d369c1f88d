"""The loop of before.py, with snapshots between its folders, and an exact resume."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from elasticd.trainer.accelerate import ElasticLoop

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", type=Path, required=True)
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--checkpointing_steps", type=int, default=10)
args = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
inputs = torch.randn(120, 16)
dataset = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99)
model, optimizer, scheduler, loader = accelerator.prepare(
    model, optimizer, scheduler, DataLoader(dataset, batch_size=4, shuffle=True)
)
set_seed(0, device_specific=True)

loop = ElasticLoop(accelerator, loader, args.resume_from_checkpoint)
for epoch in loop.epochs(args.epochs):
    for features, targets in loop.batches():
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(features), targets)
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and loop.step % args.checkpointing_steps == 0:
            accelerator.save_state(args.output_dir / f"step_{loop.step}")
    accelerator.print(f"epoch {epoch}: learning rate {scheduler.get_last_lr()[0]:.5f}")

accelerator.save_model(model, args.output_dir / "final")
accelerator.end_training()
