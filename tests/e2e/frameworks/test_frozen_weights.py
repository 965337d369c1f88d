"""`TrainableOnly` on two ranks, under DDP and FSDP2."""

import pytest
import torch

from elasticd.trainer import CheckpointError, Interchangeable, TrainableOnly, load
from tests.restores.frozen_ranks import BASE_BYTES, STEPS, Model
from tests.restores.two_ranks import run_two_ranks

# The number of copies of the base that a checkpoint should hold. Adam's moments count as two.
SAVED_COPIES = {
    "ddp:none": 0,
    "fsdp:none": 0,
    "ddp:average": 1,
    "fsdp:average": 1,
    "ddp:one-rank": 1,
    "fsdp:one-rank": 0.5,
    "ddp:unfrozen": 6,
    "ddp:paused": 3,
}
REFUSED = ["ddp:other-base", "fsdp:other-base"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("frozen")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_two_ranks(folder, "frozen_ranks", [*SAVED_COPIES, *REFUSED])


@pytest.mark.parametrize("name", SAVED_COPIES)
def test_a_resume_is_exact_and_saves_the_base_only_where_it_changed(ranks, name):
    for results in ranks:
        assert results[name]["restored"] == results[name]["undisturbed"]
        assert results[name]["bytes"] / BASE_BYTES == pytest.approx(SAVED_COPIES[name], abs=0.2)


@pytest.mark.parametrize("name", REFUSED)
def test_all_ranks_refuse_a_base_that_differs_on_one(ranks, name):
    for results in ranks:
        assert "has not built the same ones again (base.weight and 1 more)" in results[name]


def test_a_base_that_changed_in_one_shard_fits_no_other_world_size(ranks, folder):
    state = {"model": Interchangeable(TrainableOnly(Model(seed=1)))}
    with pytest.raises(CheckpointError, match=r"base\.weight had changed on only some ranks"):
        load(folder / "fsdp-one-rank", state)


@pytest.mark.parametrize("directory", ["ddp-none", "fsdp-none"])
def test_the_base_is_recognized_at_another_world_size(ranks, folder, directory):
    model = Model(seed=1)
    assert load(folder / directory, {"model": TrainableOnly(model)}) == STEPS
    assert not torch.equal(model.adapter.weight, Model(seed=1).adapter.weight)
    model.base.weight.data[-1, -1] += 1
    with pytest.raises(CheckpointError, match="has not built the same ones"):
        load(folder / directory, {"model": TrainableOnly(model)})
