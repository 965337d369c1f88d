"""Compares the DPO trainer with TRL's in pairs per second and peak memory.

Each runs in one process on all cores. Both get the same model, pairs, order and batch, in float32,
with fused AdamW, without activation checkpointing, and with the reference scores cached. The pairs
are generated, and vary in length.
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
BATCH = 4
WARM_UP = 1  # steps that are not timed
# The mean number of words in a prompt and in a completion.
MIXES = {"even": (80, 80), "long prompts": (160, 40), "short prompts": (30, 100)}
TEXT = "the a of and to in is it that for on with as was at by we they can will time way day"
WORDS = TEXT.split()


def write_pairs(path: Path, count: int, mix: tuple[int, int]) -> None:
    rng = random.Random(0)

    def turn(role: str, words: int) -> list[dict[str, str]]:
        length = round(words * rng.uniform(0.5, 1.5))
        return [{"role": role, "content": " ".join(rng.choices(WORDS, k=length))}]

    with path.open("w") as file:
        for _ in range(count):
            answers = {name: turn("assistant", mix[1]) for name in ("chosen", "rejected")}
            file.write(json.dumps({"prompt": turn("user", mix[0]), **answers}) + "\n")


def run_trl(out_dir: Path, steps: int) -> None:
    import datasets
    import torch
    import transformers
    import trl

    class StepLogger(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **keywords: object) -> None:
            with (out_dir / "metrics.jsonl").open("a") as file:
                file.write("{}\n")

    settings = trl.DPOConfig(
        out_dir,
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
    pairs = datasets.Dataset.from_json(str(out_dir.parent / "pairs.jsonl"), cache_dir=str(out_dir))
    trl.DPOTrainer(model, args=settings, train_dataset=pairs, callbacks=[StepLogger()]).train()


def watch(argv: list[str], out_dir: Path) -> tuple[list[float], int]:
    """Returns when each step ended, and the peak resident memory in bytes."""
    log, ends = out_dir / "metrics.jsonl", []
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(argv, stdout=output, stderr=output)
        while not (result := os.wait4(process.pid, os.WNOHANG))[0]:
            steps = log.read_bytes().count(b"\n") if log.exists() else 0
            ends += [time.monotonic()] * (steps - len(ends))
            time.sleep(0.02)
        process.returncode = result[1]
        assert not process.returncode, os.pread(output.fileno(), 1 << 20, 0).decode()[-3000:]
    return ends, result[2].ru_maxrss << 10


def trainer_argv(out_dir: Path, flags: str) -> list[str]:
    own = ["--out_dir", str(out_dir), "--train_filename", str(out_dir.parent / "pairs.jsonl")]
    return [sys.executable, "-m", "elasticd.trainer.dpo", *own, *flags.split()]


def measure(mix: str, steps: int) -> dict[str, tuple[float, int]]:
    """Returns each trainer's pairs per second and peak memory in bytes."""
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


def medians(runs: list[dict[str, tuple[float, int]]], trainer: str) -> tuple[float, float]:
    speeds, peaks = zip(*(run[trainer] for run in runs), strict=True)
    return statistics.median(speeds), statistics.median(peaks)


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
        our_speed, our_peak = medians(runs, "elasticd")
        trl_speed, trl_peak = medians(runs, "TRL")
        print(
            f"{mix:<15}{our_speed:.3f} / {trl_speed:.3f} pairs/s = {our_speed / trl_speed:.2f}   "
            f"{our_peak / 2**30:.2f} / {trl_peak / 2**30:.2f} GiB = {our_peak / trl_peak:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
