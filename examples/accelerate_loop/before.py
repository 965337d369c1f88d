"""Trains a small regression model with Accelerate, and saves a folder every few steps."""

import argparse
import math
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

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

step = 0
if args.resume_from_checkpoint:
    accelerator.load_state(args.resume_from_checkpoint)
    step = int(args.resume_from_checkpoint.rpartition("_")[2])
first_epoch, steps_in_epoch = divmod(step, math.ceil(len(loader) / 2))
for epoch in range(first_epoch, args.epochs):
    is_resumed = epoch == first_epoch and steps_in_epoch
    batches = accelerator.skip_first_batches(loader, 2 * steps_in_epoch) if is_resumed else loader
    for features, targets in batches:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(features), targets)
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        step += accelerator.sync_gradients
        if accelerator.sync_gradients and step % args.checkpointing_steps == 0:
            accelerator.save_state(args.output_dir / f"step_{step}")
    accelerator.print(f"epoch {epoch}: learning rate {scheduler.get_last_lr()[0]:.5f}")

accelerator.save_model(model, args.output_dir / "final")
accelerator.end_training()
