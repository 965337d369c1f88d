"""`TrainableOnly` and tied weights, on one rank."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

from elasticd.ctl.checkpoints import format_checkpoint
from elasticd.trainer import Checkpointer, CheckpointError, TrainableOnly, load
from elasticd.trainer.checkpoint import tool
from elasticd.trainer.checkpoint.save.planner import SavePlanner
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.collectives import Collectives
from tests.restores.subclasses import Quantized

BASE_BYTES = 70_000 * 4 * 4


class Job:
    def __init__(self, base_seed=0, seed=0):
        torch.manual_seed(base_seed)
        self.base = nn.Embedding(70_000, 4).requires_grad_(False)
        torch.manual_seed(seed)
        head = nn.Linear(4, 2).requires_grad_(False)
        self.model = nn.Sequential(self.base, nn.Linear(4, 4), nn.BatchNorm1d(4), head)
        self.model.base_again = nn.Identity()
        self.model.base_again.weight = self.base.weight
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.state = {"optimizer": self.optimizer, "model": TrainableOnly(self.model)}

    def run(self, directory, until, after_step=lambda job, step: None, **options):
        with Checkpointer(directory, self.state, keep=1, **options) as checkpointer:
            for step in range(checkpointer.restore() + 1, until + 1):
                self.optimizer.zero_grad()
                self.model(torch.arange(8)).square().sum().backward()
                self.optimizer.step()
                after_step(self, step)
                checkpointer.step_done(step)
        return self

    def weights(self):
        return {key: value.clone() for key, value in self.model.state_dict().items()}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def saved_bytes(directory):
    return sum(path.stat().st_size for path in directory.glob("step-*/*.distcp"))


def test_the_base_is_left_out_and_a_small_unseeded_head_is_saved(tmp_path):
    Job().run(tmp_path / "run", 2)
    assert saved_bytes(tmp_path / "run") < BASE_BYTES / 10
    resumed = Job(seed=1).run(tmp_path / "run", 3)
    assert_same(resumed.weights(), Job().run(tmp_path / "other", 3).weights())


def change_one_element(job, step):
    if step == 2:
        job.base.weight.data[69_999, 1] += 1


def train_and_freeze(job, step):
    job.base.requires_grad_(step == 1)


@pytest.mark.parametrize("change", [change_one_element, train_and_freeze])
def test_a_frozen_weight_that_changes_is_saved_once_from_then_on(tmp_path, change):
    trained = Job().run(tmp_path, 3, change, checkpoint_every=1)
    assert BASE_BYTES < saved_bytes(tmp_path) < 1.1 * BASE_BYTES
    Job(base_seed=1).run(tmp_path, 4)  # its base differs from the restored one, so it saves that
    assert_same(Job(base_seed=2).run(tmp_path, 4).base.weight, trained.base.weight)


def edit_after_opening(job):
    job.base.weight.data[5, 0] += 1


@pytest.mark.parametrize(
    ("base_seed", "after_opening"), [(1, lambda job: None), (0, edit_after_opening)]
)
def test_another_base_is_refused_before_anything_changes(tmp_path, base_seed, after_opening):
    Job().run(tmp_path, 2)
    job = Job(base_seed, seed=1)
    job.optimizer.param_groups[0]["lr"] = 0.5
    with Checkpointer(tmp_path, job.state) as checkpointer:
        after_opening(job)
        before = job.weights()
        with pytest.raises(CheckpointError, match=r"same ones again \(0.weight and 1 more\)"):
            checkpointer.restore()
    assert_same(job.weights(), before)
    assert job.optimizer.param_groups[0]["lr"] == 0.5


def test_a_weight_that_caused_a_refusal_is_saved_afterwards(tmp_path):
    Job().run(tmp_path / "first", 1)
    job = Job(base_seed=1)
    with pytest.raises(CheckpointError):
        job.run(tmp_path / "first", 2)
    job.run(tmp_path / "second", 1)
    assert_same(Job(base_seed=2).run(tmp_path / "second", 1).weights(), job.weights())


def test_the_wrapper_can_be_added_to_a_run_but_not_removed(tmp_path):
    job = Job()
    job.state["model"] = job.model
    job.run(tmp_path, 1)
    trained = Job().run(tmp_path, 2)
    assert saved_bytes(tmp_path) < BASE_BYTES / 10
    with pytest.raises(CheckpointError, match=r"wrap it in elasticd\.trainer\.TrainableOnly"):
        load(tmp_path, {"model": job.model})
    load(tmp_path, {"model": TrainableOnly(job.model)})
    assert_same(job.weights(), trained.weights())


def test_frozen_weights_no_larger_than_the_trainable_ones_are_saved(tmp_path):
    job = Job()
    job.model.base_again.large = nn.Parameter(torch.zeros(BASE_BYTES))
    job.run(tmp_path, 1)
    other = Job(base_seed=1)
    other.model.base_again.large = nn.Parameter(torch.zeros(BASE_BYTES))
    assert_same(other.run(tmp_path, 1).weights(), job.weights())


def test_a_quantized_base_is_left_out_and_its_scales_are_checked(tmp_path):
    def build():
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        model.base = nn.Parameter(Quantized.of(torch.randn(300, 4000)), requires_grad=False)
        return model

    with Checkpointer(tmp_path, {"model": TrainableOnly(build())}) as checkpointer:
        checkpointer.step_done(1)
    assert saved_bytes(tmp_path) < 100_000
    model = build()
    assert load(tmp_path, {"model": TrainableOnly(model)}) == 1
    assert torch.equal(model.base.codes, build().base.codes)
    model.base.scale.mul_(2)
    with pytest.raises(CheckpointError, match="same ones again"):
        load(tmp_path, {"model": TrainableOnly(model)})


def test_only_a_model_can_be_wrapped(tmp_path):
    with pytest.raises(TypeError, match="'optimizer' is a SGD, but TrainableOnly needs a module"):
        Checkpointer(tmp_path, {"optimizer": TrainableOnly(Job().optimizer)})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_tied_weights_are_stored_once_and_torch_reads_both_names(tmp_path):
    job = Job()
    job.state["model"] = job.model
    planner = SavePlanner(StatefulObjects(job.state), Collectives(), ("run", 1), check_finite=True)
    assert BASE_BYTES < planner.build_payload(1).size < 1.1 * BASE_BYTES
    job.run(tmp_path, 1)
    assert BASE_BYTES < saved_bytes(tmp_path) < 1.1 * BASE_BYTES
    untied = Job(base_seed=1).weights()
    dcp.load({"model": untied}, checkpoint_id=tmp_path / "step-00000001")
    assert_same(untied, job.weights())
    tool.export_safetensors(tmp_path, [1], "model", tmp_path / "exported")
    assert_same(load_file(tmp_path / "exported"), job.weights())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_other_readers_show_that_the_base_was_left_out(tmp_path):
    trained = Job().run(tmp_path, 1).weights()
    entry = tool.export_safetensors(tmp_path, [1], "model", tmp_path / "exported")
    assert "It lacks the 2 frozen tensors" in format_checkpoint(entry)
    base = dict.fromkeys(["0.weight", "base_again.weight"], trained["0.weight"])
    assert_same(load_file(tmp_path / "exported") | base, trained)
    model = Job(seed=1).model
    dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path / "step-00000001")
    assert_same(model.state_dict(), trained)
