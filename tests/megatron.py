"""Runs Megatron's own training loop, which `make .megatron` or `make gpu-check` unpacks."""

import os
import signal

from tests.harness import JOBS, ROOT, need

SCRIPT = JOBS / "megatron" / "pretrain_gpt.py"
# A model that needs neither Transformer Engine nor Apex.
FLAGS = [
    *("--num-layers", 1, "--hidden-size", 32, "--num-attention-heads", 2, "--seq-length", 16),
    *("--max-position-embeddings", 16, "--tokenizer-type", "NullTokenizer", "--vocab-size", 100),
    *("--micro-batch-size", 2, "--lr", 1e-3, "--eval-iters", 0, "--eval-interval", 100),
    *("--num-workers", 0, "--transformer-impl", "local", "--no-persist-layer-norm"),
    *("--no-gradient-accumulation-fusion", "--no-masked-softmax-fusion", "--no-rope-fusion"),
    *("--no-bias-gelu-fusion", "--no-bias-dropout-fusion"),
    *("--save-interval", 3, "--train-iters", 9),
]


def environment():
    directory = ROOT / ".megatron"
    need(directory.exists(), "Megatron, from `make .megatron`")
    return {"TORCHDYNAMO_DISABLE": "1", "PYTHONPATH": str(directory)}


def kill_after_step_8(launcher):
    """Kills rank 0 two steps after a checkpoint."""
    pid = launcher.notes(2, step=8)[0]["pid"]
    os.kill(pid, signal.SIGKILL)


def losses(launcher, attempt):
    return {(n["rank"], n["step"]): n["loss"] for n in launcher.notes(attempt=attempt)}


def check_resumed_at_step_6(launcher):
    """The repeated steps have the same losses only if the optimizer and the generators resumed."""
    before, after = losses(launcher, 0), losses(launcher, 1)
    assert sorted(after) == [(rank, step) for rank in (0, 1) for step in (7, 8, 9)]
    repeated = {key: loss for key, loss in after.items() if key in before}
    assert repeated == {key: loss for key, loss in before.items() if key[1] > 6}
