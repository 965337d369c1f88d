"""Command lines for the DPO trainer, and readers of the files that its runs write."""

from itertools import pairwise

import pytest

from tests.harness import SAMPLE, read_lines

STEPS = 100
REQUIRED_FLAGS = ["--out_dir", "out", "--train_filename", "pairs.jsonl"]


def flags(out_dir, *more):
    return [
        *("-m", "elasticd.trainer.dpo", "--model", "tiny", "--out_dir", out_dir),
        *("--data_dir", SAMPLE, "--train_filename", "train.jsonl", "--val_filename", "val.jsonl"),
        *("--max_iters", STEPS, "--global_batch_size", 12, "--seed", 0, *more),
    ]


def metrics(out_dir):
    return read_lines(out_dir / "metrics.jsonl")


def repeats(out_dir):
    """Returns how many steps were repeated after each restart that completed a step."""
    lines = metrics(out_dir)
    pairs = [(a, b) for a, b in pairwise(lines) if a["generation"] != b["generation"]]
    return [before["step"] + 1 - after["step"] for before, after in pairs]


def weights(out_dir):
    return (out_dir / "final" / "model.safetensors").read_bytes()


def assert_follows(out_dir, undisturbed, tolerance):
    """Asserts that each step had the samples and the loss of the undisturbed run."""
    lines, expected = metrics(out_dir), metrics(undisturbed)
    assert {line["step"] for line in lines} == set(range(1, len(expected) + 1))
    for line in lines:
        assert line["sample_ids"] == expected[line["step"] - 1]["sample_ids"]
        assert line["loss"] == pytest.approx(
            expected[line["step"] - 1]["loss"], rel=0, abs=tolerance
        )
