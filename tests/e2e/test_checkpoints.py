"""Checkpointer on several ranks."""

import os
import shutil

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from elasticd.trainer import Checkpointer, CheckpointError, load
from tests.harness import BIN, JOBS, run

SCRIPT = JOBS / "regression.py"


def torchrun(ranks, *args):
    return run(BIN / "torchrun", "--nproc-per-node", ranks, SCRIPT, *args)


def assert_same(first, second, rank=0):
    found, expected = (torch.load(f"{directory}.{rank}.pt") for directory in (first, second))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_snapshot_outlives_its_workers_and_torchrun_agrees(launcher, tmp_path):
    assert torchrun(2, tmp_path / "straight", 30, "ddp").returncode == 0
    # The writer has not started at the first step, so the restore must come from memory.
    agent = launcher.start(SCRIPT, tmp_path / "a", 30, "ddp", workers=2, env={"DIE_AT": "1"}).wait()
    assert agent.stdout.count("starts at step 1\n") == 2
    assert sorted(os.listdir(tmp_path / "a")) == [f"step-{step:08d}" for step in (28, 29, 30)]
    for rank in (0, 1):
        assert_same(tmp_path / "a", tmp_path / "straight", rank)


@pytest.mark.full
def test_all_ranks_skip_corrupt_checkpoints_and_stop_if_none_is_intact(launcher, tmp_path):
    directory = tmp_path / "a"
    launcher.start(SCRIPT, directory, 6, "hsdp", workers=2).wait()
    for rank in (0, 1):
        os.rename(f"{directory}.{rank}.pt", tmp_path / f"straight.{rank}.pt")
    os.truncate(directory / "step-00000006" / "__1_0.distcp", 100)
    (directory / "step-00000005" / "__0_0.distcp").unlink()
    resumed = torchrun(2, directory, 6, "hsdp")
    assert resumed.stdout.count("starts at step 4\n") == 2, resumed.stderr
    for rank in (0, 1):
        assert_same(directory, tmp_path / "straight", rank)

    for shard in directory.glob("step-*/__1_0.distcp"):
        shard.write_bytes(shard.read_bytes()[::-1])
    agent = launcher.start(SCRIPT, directory, 9, "hsdp", workers=2).wait(1)
    assert (agent.stdout, agent.stderr.count("no checkpoint in")) == ("", 1)
    assert len(agent.events("generation")) == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.full
def test_uneven_empty_and_replicated_shards_load_anywhere(launcher, tmp_path):
    directory = tmp_path / "a"
    launcher.start(SCRIPT, directory, 3, "hsdp", workers=4).wait()
    os.rename(f"{directory}.0.pt", tmp_path / "saved.0.pt")
    launcher.start(SCRIPT, directory, 3, "hsdp", workers=3).wait()
    assert_same(directory, tmp_path / "saved")

    dcp_to_torch_save(directory / "step-00000003", tmp_path / "converted.pt")
    saved = torch.load(tmp_path / "saved.0.pt")
    weights = {key: value for key, value in saved.items() if isinstance(key, str)}
    torch.testing.assert_close(
        torch.load(tmp_path / "converted.pt")["model"], weights, rtol=0, atol=0
    )


@pytest.mark.full
def test_replicas_that_diverge_after_the_first_snapshot_are_restored_per_rank(launcher, tmp_path):
    directory = tmp_path / "a"
    launcher.start(SCRIPT, directory, 3, "local_sgd", workers=2).wait()
    for rank in (0, 1):
        os.rename(f"{directory}.{rank}.pt", tmp_path / f"saved.{rank}.pt")
    weights = [torch.load(tmp_path / f"saved.{rank}.pt")["module.0.weight"] for rank in (0, 1)]
    assert not torch.equal(*weights)
    resumed = launcher.start(SCRIPT, directory, 3, "local_sgd", workers=2).wait()
    assert resumed.stdout.count("starts at step 3\n") == 2
    for rank in (0, 1):
        assert_same(directory, tmp_path / "saved", rank)

    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 1))
    assert load(directory, {"model": model}, step=1) == 1  # the replicas were still equal
    with pytest.raises(CheckpointError, match="only at a world size of 2"):
        load(directory, {"model": model})


ENDS_EARLY = """
import sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from elasticd.trainer import Checkpointer

dist.init_process_group("gloo")
torch.manual_seed(0)
state = {name: torch.nn.BatchNorm1d(3) for name in ("equal", "sharded", "per_rank")}
state["equal"](torch.rand(2, 3) + dist.get_rank())  # buffers may differ
fully_shard(state["sharded"])
torch.nn.init.constant_(state["equal"].weight, 7)
torch.nn.init.constant_(state["sharded"].weight, 8)
torch.nn.init.constant_(state["per_rank"].weight, dist.get_rank())
with Checkpointer(sys.argv[1], state) as checkpointer:
    checkpointer.step_done(1)
    dist.destroy_process_group()
"""


@pytest.mark.full
def test_a_first_save_after_the_process_group_has_gone_loads_at_another_size(launcher, tmp_path):
    (tmp_path / "job.py").write_text(ENDS_EARLY)
    launcher.start(tmp_path / "job.py", tmp_path / "a", workers=2).wait()
    state = {name: torch.nn.BatchNorm1d(3) for name in ("equal", "sharded")}
    with Checkpointer(tmp_path / "a", state) as checkpointer:
        assert checkpointer.restore() == 1
    assert [module.weight.tolist() for module in state.values()] == [[7] * 3, [8] * 3]
    with (
        pytest.raises(CheckpointError, match="only at a world size of 2"),
        Checkpointer(tmp_path / "a", {"per_rank": torch.nn.BatchNorm1d(3)}) as checkpointer,
    ):
        checkpointer.restore()


@pytest.mark.full
def test_the_example_prints_the_same_losses_after_a_resume_at_another_size(launcher, tmp_path):
    def losses(workers):
        example = JOBS.parents[2] / "examples" / "checkpointed_ddp.py"
        lines = launcher.start(example, tmp_path / "a", workers=workers).wait().stdout.splitlines()
        return [float(line.split()[-1]) for line in lines]

    straight = losses(2)
    for step in (250, 300):
        shutil.rmtree(tmp_path / "a" / f"step-{step:08d}")
    assert losses(1) == pytest.approx(straight[-2:], abs=1.5e-5)
