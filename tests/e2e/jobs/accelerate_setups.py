"""An Accelerate loop in the set-up that the arguments name, with or without `ElasticLoop`.

Without `--loop`, it is the undisturbed reference. Each rank writes a digest of its weights.
"""

import argparse
import contextlib
import hashlib
import os
from pathlib import Path

import accelerate
import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from elasticd.trainer.accelerate import ElasticLoop

parser = argparse.ArgumentParser()
parser.add_argument("words", nargs="*")
parser.add_argument("--loop", action="store_true")
parser.add_argument("--output_dir")
parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()
words = args.words

if "sharded" in words:  # Accelerate shards only on GPUs
    os.environ |= {"ACCELERATE_TORCH_DEVICE": "cpu", "DS_ACCELERATOR": "cpu"}
    backend = ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.state.PartialState._prepare_backend = lambda *_: backend
if "ACCELERATE_USE_DEEPSPEED" in os.environ:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # slow to compile

is_by_hand = "by-hand" in words
accelerator = accelerate.Accelerator(
    gradient_accumulation_steps=1 if is_by_hand else 2,
    project_config=ProjectConfiguration(args.output_dir, None, "automatic" in words, 2),
    dataloader_config=DataLoaderConfiguration(
        dispatch_batches="dispatch" in words, use_stateful_dataloader="stateful" in words
    ),
)
if "scaler" in words:  # it overflows at first, and grows again later
    accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**127, 4.0, 0.25, growth_interval=2)
if "hook" in words:
    accelerator.register_save_state_pre_hook(lambda *_: None)
set_seed(0)
inputs = torch.randn(32 * accelerator.num_processes, 8)
model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Linear(32, 8))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.95)
loader = DataLoader(TensorDataset(inputs), batch_size=4, shuffle=True)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
centering = nn.BatchNorm1d(8, affine=False)  # its running mean is a registered state
accelerator.register_for_checkpointing(centering)
set_seed(0, device_specific=True)

if args.loop:
    loop = ElasticLoop(accelerator, loader, args.resume_from_checkpoint)
for _ in loop.epochs(3) if args.loop else range(3):
    torch.rand(1)  # a resume within the epoch repeats this
    for index, (batch,) in enumerate(loop.batches() if args.loop else loader, 1):
        centering(inputs)
        is_due = not is_by_hand or (loop.batches_done if args.loop else index) % 2 == 0
        with contextlib.nullcontext() if is_by_hand else accelerator.accumulate(model):
            accelerator.backward((model(batch - centering.running_mean) - batch).square().sum())
            if is_due:
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        saves = args.loop and ("rank-0" not in words or accelerator.is_main_process)
        if saves and is_due and accelerator.sync_gradients and loop.step % 3 == 0:
            accelerator.save_state(f"{args.output_dir}/step_{loop.step}")
    torch.rand(1)

model.eval()
with torch.no_grad():
    digest = hashlib.sha256(model(inputs).numpy().tobytes()).hexdigest()
Path(f"digest-{args.loop}-{accelerator.process_index}").write_text(digest)
accelerator.end_training()
