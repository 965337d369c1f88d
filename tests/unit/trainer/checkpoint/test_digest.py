"""The digest that compares replicas and frozen weights."""

import itertools
import random

import pytest
import torch

from elasticd.trainer.checkpoint import digest as module
from elasticd.trainer.checkpoint.digest import MODULUS, digest, digest_shards


def sample_bytes(count):
    return torch.frombuffer(bytearray(random.Random(0).randbytes(count)), dtype=torch.uint8)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.complex128]
)
def test_the_digest_depends_on_each_bit_and_its_position(dtype):
    size = 6 * dtype.itemsize
    tensors = [torch.zeros((), dtype=dtype)]
    for position in range(size):
        for bit in range(1 if dtype is torch.bool else 8):
            tensors.append(torch.zeros(size, dtype=torch.uint8))
            tensors[-1][position] = 1 << bit
            tensors[-1] = tensors[-1].view(dtype)
    assert len(set(map(digest, tensors))) == len(tensors)
    assert digest(torch.zeros(0, dtype=dtype)) == 0
    strided = tensors[-1].view(3, 2).t()
    assert digest(strided) == digest(strided.contiguous())
    assert digest(tensors[-1][1:]) == digest(tensors[-1][1:].clone())


def test_the_digests_of_any_shards_add_up_to_that_of_the_tensor():
    data = sample_bytes(1_300_003)
    generator = random.Random(1)
    for count in (1, 2, 7, 30):
        cuts = [0, *sorted([65536, 65536, *generator.sample(range(len(data)), count)]), len(data)]
        shards = [(data[start:end], start) for start, end in itertools.pairwise(cuts)]
        assert sum(digest_shards(shards)) % MODULUS == digest(data)


def test_the_digest_notices_swapped_blocks_and_flipped_signs():
    weight = sample_bytes(1 << 20).view(torch.float64).view(16, -1)
    variants = [weight, -weight, weight.flip(0), weight.flip(1), weight.roll(8, 0)]
    assert len(set(map(digest, variants))) == len(variants)


@pytest.mark.parametrize("multiply", [module._multiply_on_cpu, module._multiply_on_gpu])
def test_the_digest_that_checkpoints_store_stays_the_same(monkeypatch, multiply):
    monkeypatch.setattr(module, "_multiply_on_cpu", multiply)
    monkeypatch.setattr(module, "_MAX_ROWS", 2)
    assert digest(sample_bytes(200_001)) == 16350601543278515134
