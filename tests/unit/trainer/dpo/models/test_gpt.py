"""The built-in GPT, with packed attention and chunked log-probabilities."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from elasticd.trainer.dpo.data import packing
from elasticd.trainer.dpo.data.dataset import PreferencePair
from elasticd.trainer.dpo.data.packing import PackedBatch
from elasticd.trainer.dpo.flags import parse_flags
from elasticd.trainer.dpo.models import logprobs
from elasticd.trainer.dpo.models.gpt import GPT, GPTConfig

CPU = torch.device("cpu")
SMALL = "--out_dir out --train_filename a.bin --n_layer 2 --n_head 4 --n_kv_head 2 --d_head 4"


def pairs(*lengths, streams=1):
    rng = np.random.default_rng(0)
    return [
        PreferencePair(*(rng.integers(9, size=(n, streams)) for n in pair_lengths))
        for pair_lengths in lengths
    ]


def gpt(flags="", streams=1):
    torch.manual_seed(0)
    config = parse_flags(f"{SMALL} --coarse_n_codebooks {streams - 1} {flags}".split())
    return GPT(GPTConfig.from_config(config, (9,) * streams))


@pytest.mark.parametrize("window", [None, 3, 300])
@pytest.mark.parametrize(
    "lengths", [[(3, 4, 2), (1, 1, 5), (2, 3, 1)], [(150, 400, 290), (4, 1, 1)]]
)
def test_packed_attention_is_that_of_each_sequence_alone(lengths, window):
    batch = PackedBatch(pairs(*lengths), 1, CPU)
    query, key, value = (torch.randn(1, heads, len(batch.positions), 4) for heads in (4, 2, 2))
    found = batch.attend(query, key, value, window)
    indices = torch.arange(query.shape[2]).split(batch.segment_lengths)
    for side in (number for number in range(len(indices)) if number % 3):
        own = torch.cat([indices[side - side % 3], indices[side]])
        mask = torch.ones(len(own), len(own), dtype=torch.bool).tril().triu(1 - (window or 10**6))
        alone = [x[:, :, own] for x in (query, key, value)]
        expected = functional.scaled_dot_product_attention(*alone, mask, enable_gqa=True)
        torch.testing.assert_close(found[:, :, own], expected)


def test_each_target_has_a_distribution_that_does_not_see_it():
    (pair,), model, total = pairs((3, 4, 3)), gpt(), torch.zeros(7)
    for token in range(9):
        pair.chosen[2], pair.rejected[0] = token, token
        total += model(PackedBatch([pair], 1, CPU)).detach().exp()
    assert total[[2, 4]].tolist() == pytest.approx([1, 1], abs=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        "--use_rotary_pos_emb False",
        "--rope_theta 5",
        "--use_qk_norm True",
        "--activation_f gelu",
        "--embed_scale_factor 10",
        "--global_every_n_layers 2 --window_size 2",
        "--semantic_codebook_weight 4",
        "--last_codebook_weight 0.5",
    ],
)
def test_each_option_of_the_gpt_changes_its_result(flags):
    batch = PackedBatch(pairs((3, 4, 3), streams=3), 3, CPU)
    usual, other = gpt("", 3), gpt(flags, 3)
    other.load_state_dict(usual.state_dict(), strict=False)
    assert not torch.allclose(usual(batch), other(batch), atol=1e-4)


def test_chunked_log_probabilities_have_the_plain_ones_gradients(monkeypatch):
    monkeypatch.setattr(logprobs, "_LOGITS_PER_CHUNK", 1)
    head, hidden = nn.Linear(5, 11), torch.randn(150, 5, requires_grad=True)
    targets, grad_output = torch.randint(11, [150]), torch.randn(150)
    inputs = [hidden, *head.parameters()]
    plain = -functional.cross_entropy(head(hidden), targets, reduction="none")
    chunked = logprobs.log_probabilities(hidden, head, targets)
    results = [(r, torch.autograd.grad(r, inputs, grad_output)) for r in (plain, chunked)]
    torch.testing.assert_close(*results)


def test_the_dummy_pair_can_be_scored():
    assert gpt(streams=2)(PackedBatch([packing.DUMMY_PAIR], 2, CPU)).isfinite().all()
