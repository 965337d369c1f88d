import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from elasticd.trainer import Checkpointer, ElasticSampler


@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 2**40))
def test_each_epoch_has_every_sample_once(size, batch, seed):
    sampler = ElasticSampler(size, batch, seed=seed)
    stream = itertools.chain.from_iterable(map(sampler.global_batch, itertools.count()))
    for _ in range(2):
        assert sorted(itertools.islice(stream, size)) == list(range(size))


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 10**9))
def test_the_ranks_share_the_global_batch_at_any_world_size(batch, world_size, step):
    sampler = ElasticSampler(1000, batch)
    shares = [sampler.local_batch(step, rank, world_size) for rank in range(world_size)]
    assert sorted(itertools.chain(*shares)) == sorted(sampler.global_batch(step))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_the_order_is_part_of_the_format():
    """A run that resumes under a later release must see the same samples."""
    assert ElasticSampler(1000, 6, seed=7).global_batch(3) == [103, 222, 933, 124, 428, 605]
    assert ElasticSampler(5, 4, shuffle=False).global_batch(1) == [4, 0, 1, 2]


def test_epochs_and_seeds_have_orders_of_their_own():
    orders = [ElasticSampler(50, 50, seed=s).global_batch(e) for s in (0, 1) for e in (0, 1)]
    assert len(set(map(tuple, orders))) == 4


def test_a_data_loader_resumes_at_a_step():
    sampler = ElasticSampler(range(30), 4)
    loader = DataLoader(range(30), batch_sampler=sampler.batches(5, 8))
    assert [batch.tolist() for batch in loader] == [sampler.global_batch(s) for s in (5, 6, 7)]


def test_another_order_is_refused_on_resume():
    with pytest.raises(ValueError, match="global_batch_size was 12 and is now 8"):
        ElasticSampler(100, 8).load_state_dict(ElasticSampler(100, 12).state_dict())


class Augmented:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


def shuffled(samples):
    return torch.stack(samples)[torch.randperm(len(samples))]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_resumes_exactly_with_prefetching_and_augmentation(tmp_path, workers):
    def run(directory, stop, workers):
        torch.manual_seed(0)
        sampler, seen = ElasticSampler(10, 4), []
        with Checkpointer(tmp_path / directory, {"sampler": sampler}) as checkpointer:
            start = checkpointer.restore()
            loader = sampler.loader(Augmented(), start, num_workers=workers, collate_fn=shuffled)
            batches = iter(loader)
            batch = next(batches)
            for step in range(start, stop):
                seen.append((batch.tolist(), torch.rand(()).item()))  # as dropout draws
                batch = next(batches)
                checkpointer.step_done(step + 1)
        return seen

    assert run("a", 2, workers) + run("a", 5, workers) == run("b", 5, workers=0)


def test_augmentation_depends_on_the_seed_and_the_epoch_but_not_on_the_world_size(monkeypatch):
    def rows(world_size, seed=0):
        found = []
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        for rank in range(world_size):
            monkeypatch.setenv("RANK", str(rank))
            sampler = ElasticSampler(10, 5, seed=seed)
            assert sampler.loss_scale == world_size / 5
            found += torch.cat(list(sampler.loader(Augmented(), 0, 4))).tolist()
        return sorted(found)

    assert rows(1) == rows(3)
    draws = [draw for row in rows(2) + rows(2, seed=1) for draw in row[1:]]
    assert len(set(draws)) == len(draws) == 2 * 20 * 3


def test_the_loader_names_what_it_cannot_do(monkeypatch):
    with pytest.raises(ValueError, match="omit shuffle"):
        ElasticSampler(10, 2).loader(Augmented(), 0, shuffle=True)
    with pytest.raises(ValueError, match="has 10 samples and the sampler was made for 9"):
        ElasticSampler(9, 2).loader(Augmented(), 0)
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="raise global_batch_size"):
        ElasticSampler(10, 2).loader(Augmented(), 0)
