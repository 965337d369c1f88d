"""A small GPT on random tokens, trained and saved by Megatron's own `pretrain`.

Each rank notes every step that it computes, and in the first attempt waits after step 8.
Without a GPU, a stand-in runs Megatron's CUDA calls on the CPU.
"""

# ruff: noqa: E402  (Megatron must be imported after the stand-in)
import json
import os
import time
import typing

import torch
import typing_extensions

typing.override = typing_extensions.override  # Megatron asks for Python 3.12
if not torch.cuda.is_available():
    import cuda_on_cpu

    cuda_on_cpu.install()

from megatron.core.datasets import utils as dataset_utils
from megatron.core.enums import ModelType
from megatron.training import get_args, get_train_state, pretrain
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config


class RandomTokens(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        return torch.randint(100, (get_args().seq_length + 1,), generator=generator)


def make_datasets(sample_counts, vp_stage=None):
    return RandomTokens(), None, None


def forward_step(batches, model):
    step = get_train_state().iteration + 1
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if attempt == 0 and step > 8:
        time.sleep(3600)
    tokens = next(batches).cuda()
    positions = torch.arange(tokens.shape[1] - 1).expand(len(tokens), -1).cuda()
    losses = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
    facts = {"rank": int(os.environ["RANK"]), "step": step, "loss": losses.mean().item()}
    facts |= {"attempt": attempt, "pid": os.getpid()}
    with open("notes.jsonl", "a") as notes:
        notes.write(json.dumps(facts) + "\n")
    return losses, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach()})


dataset_utils.compile_helpers = lambda: None  # the wheel has no Makefile for them
make_datasets.is_distributed = True
args = parse_and_validate_args()
config = pretrain_cfg_container_from_args(args)
set_run_config(config)
pretrain(config, make_datasets, ModelType.encoder_or_decoder, forward_step)
