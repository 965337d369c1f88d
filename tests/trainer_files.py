"""Writes small imitations of each framework's checkpoints, and makes scanners for them."""

import argparse
import itertools
import os
import shlex

import torch
from safetensors.torch import save_file

from elasticd.agent.external_checkpoints.scanner import CheckpointScanner
from elasticd.config.flags import parse_flags
from elasticd.config.resume import build_resume_spec

CLOCK = itertools.count(1_000_000)
TRACKER = "latest_checkpointed_iteration.txt"
GLOB = "--checkpoint-glob '*step*' --resume-add '--resume ${checkpoint}'"
WEIGHTS = {"model": {"weight": torch.zeros(2)}}
FULL = WEIGHTS | {"optimizer": {"state": {}, "param_groups": []}}


def save(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({"a": torch.zeros(9)}, path)
    elif isinstance(content, str):
        path.write_text(content)
    else:
        with path.open("wb") as file:
            torch.save(content, file)
    os.utime(path, (now := next(CLOCK), now))


def save_hugging_face(directory, step, names=("model.safetensors", "optimizer.pt", "scheduler.pt")):
    for name in names:
        save(directory / f"checkpoint-{step}" / name)
    save(directory / f"checkpoint-{step}/trainer_state.json", f'{{"global_step": {step}}}')


def lightning_state(step):
    return {"global_step": step, "pytorch-lightning_version": "2.6", "lr_schedulers": []}


def save_lightning(directory, step):
    save(directory / f"step={step}.ckpt", lightning_state(step))


def save_deepspeed(directory, step, tag=None, shards=2, **more):
    tag = tag or f"global_step{step}"
    state = {"optimizer": None, "global_steps": step, "dp_world_size": 2}
    save(directory / tag / "mp_rank_00_model_states.pt", state | more)
    for rank in range(shards):
        save(directory / tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    save(directory / "latest", tag)


def save_megatron(directory, step, no_save_optim=False):
    state = {"args": argparse.Namespace(no_save_optim=no_save_optim)}
    save(directory / f"iter_{step:07d}/mp_rank_00/model_optim_rng.pt", state)
    save(directory / TRACKER, str(step))


def save_own_format(directory, step):
    save(directory / f"step-{step}.pt", FULL)


SAVERS = {
    "--profile huggingface": save_hugging_face,
    "--profile lightning": save_lightning,
    "--profile megatron": save_megatron,
    GLOB: save_own_format,
}


def make_scanner(directory, flags, args="", state="state"):
    words = shlex.split(f"{flags} --checkpoint-dir {directory} /dev/null {args}")
    parsed = parse_flags(words, {})
    spec = build_resume_spec(parsed, None)
    return CheckpointScanner(spec, parsed.script_args, directory.parents[1] / state)


def started(directory, flags, args="", run=None):
    """Returns the scanner of a run that has had its first launch."""
    scanner = make_scanner(directory, flags, args)
    assert scanner.scan("launch", run).refusal_reason is None
    return scanner
