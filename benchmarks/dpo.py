"""Pairs a second and peak memory: the DPO trainer beside TRL's, each in one process on all cores.

Both get the same model, pairs, order and batch, in float32, with fused AdamW, without activation
checkpointing, and with the reference cached. The pairs are generated, with lengths that vary.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, WARM_UP = 4, 1
# The mean number of words in a prompt and in a completion.
MIXES = {"even": (80, 80), "long prompts": (160, 40), "short prompts": (30, 100)}
WORDS = [
    "the",
    "a",
    "of",
    "and",
    "to",
    "in",
    "is",
    "it",
    "that",
    "for",
    "on",
    "with",
    "as",
    "was",
    "at",
    "by",
    "we",
    "they",
    "can",
    "will",
    "time",
    "way",
    "day",
]


def write_pairs(path: Path, count: int, mix: tuple[int, int]) -> None:
    dice = random.Random(0)

    def turn(role: str, words: int) -> list[dict[str, str]]:
        length = round(words * dice.uniform(0.5, 1.5))
        return [{"role": role, "content": " ".join(dice.choices(WORDS, k=length))}]

    with path.open("w") as file:
        for _ in range(count):
            answers = {name: turn("assistant", mix[1]) for name in ("chosen", "rejected")}
            file.write(json.dumps({"prompt": turn("user", mix[0]), **answers}) + "\n")


def run_trl(folder: Path, steps: int) -> None:
    import datasets
    import torch
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **keywords: object) -> None:
            with (folder / "metrics.jsonl").open("a") as file:
                file.write("{}\n")

    settings = trl.DPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        precompute_ref_log_probs=True,
        per_device_train_batch_size=BATCH,
        max_steps=steps,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to="none",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    pairs = datasets.Dataset.from_json(str(folder.parent / "pairs.jsonl"), cache_dir=str(folder))
    trl.DPOTrainer(model, args=settings, train_dataset=pairs, callbacks=[Clock()]).train()


def watch(argv: list[str], folder: Path) -> tuple[list[float], int]:
    """Returns when each step ended, and the peak of the resident memory in bytes."""
    log, ends = folder / "metrics.jsonl", []
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(argv, stdout=output, stderr=output)
        while not (result := os.wait4(process.pid, os.WNOHANG))[0]:
            steps = log.read_bytes().count(b"\n") if log.exists() else 0
            ends += [time.monotonic()] * (steps - len(ends))
            time.sleep(0.02)
        process.returncode = result[1]
        assert not process.returncode, os.pread(output.fileno(), 1 << 20, 0).decode()[-3000:]
    return ends, result[2].ru_maxrss << 10


def trainer_argv(folder: Path, flags: str) -> list[str]:
    own = ["--out_dir", str(folder), "--train_filename", str(folder.parent / "pairs.jsonl")]
    return [sys.executable, "-m", "elasticd.trainer.dpo", *own, *flags.split()]


def measure(mix: str, steps: int) -> dict[str, tuple[float, int]]:
    with tempfile.TemporaryDirectory() as name:
        ours, theirs = Path(name, "ours"), Path(name, "theirs")
        write_pairs(Path(name, "pairs.jsonl"), steps * BATCH, MIXES[mix])
        flags = f"--model {MODEL} --max_iters {steps} --batch_size {BATCH} --shuffle_data False"
        runs = {
            "elasticd": watch(trainer_argv(ours, f"{flags} --learning_rate 1e-6"), ours),
            "TRL": watch(
                [sys.executable, "-m", __spec__.name, "--trl", str(theirs), f"--steps={steps}"],
                theirs,
            ),
        }
    return {
        name: ((steps - WARM_UP) * BATCH / (ends[-1] - ends[WARM_UP - 1]), peak)
        for name, (ends, peak) in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=MIXES)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--trl", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trl:
        run_trl(args.trl, args.steps)
        return
    for mix in args.mixes:
        runs = [measure(mix, args.steps) for _ in range(args.runs)]
        ours, theirs = (
            [*map(statistics.median, zip(*(run[name] for run in runs), strict=True))]
            for name in runs[0]
        )
        print(
            f"{mix:<15}{ours[0]:.3f} / {theirs[0]:.3f} pairs/s = {ours[0] / theirs[0]:.2f}   "
            f"{ours[1] / 2**30:.2f} / {theirs[1] / 2**30:.2f} GiB = {ours[1] / theirs[1]:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
