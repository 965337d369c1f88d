"""Saves, loads and resets as Megatron does, without using elasticd or torch.

Every rank waits at the step that the file `hold` names.
"""

import argparse
import json
import os
import sys
import time
import zipfile
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--global-batch-size", "--train-iters", "--save-interval"):
    parser.add_argument(flag, type=int)
for flag in ("--finetune", "--reset-progress", "--no-load-optim", "--no-load-rng"):
    parser.add_argument(flag, action="store_true")
for flag in ("--save", "--load"):
    parser.add_argument(flag, type=Path)
args = parser.parse_args()
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
assert args.global_batch_size % size == 0
TRACKER, SHARD = "latest_checkpointed_iteration.txt", "mp_rank_00/model_optim_rng.pt"

try:
    label = (args.load / TRACKER).read_text().strip()
    directory = args.load / ("release" if label == "release" else f"iter_{int(label):07d}")
    step = int(zipfile.ZipFile(directory / SHARD).read("iteration"))
except (OSError, ValueError, zipfile.BadZipFile):
    print("could not load the checkpoint")
    sys.exit()
step = 0 if args.finetune or args.reset_progress else step
with open("notes.jsonl", "a") as notes:
    facts = {"rank": rank, "attempt": 0, "resumed": step, "has_optim": not args.no_load_optim}
    notes.write(json.dumps(facts | {"pid": os.getpid()}) + "\n")
print(f"resumed at {step}")
while step < args.train_iters:
    while step >= int(Path("hold").read_text()):
        time.sleep(0.02)
    step += 1
    if rank == 0 and (step % args.save_interval == 0 or step == args.train_iters):
        (path := args.save / f"iter_{step:07d}" / SHARD).parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("iteration", str(step))
        (args.save / TRACKER).write_text(str(step))
