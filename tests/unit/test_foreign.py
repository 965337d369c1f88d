"""Other trainers' checkpoints and arguments, and what srun's variables mean."""

import itertools
import os
import shlex
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from elasticd import run_config, slurm
from elasticd.agent.core.record import Resume
from elasticd.agent.foreign import files
from elasticd.agent.foreign.layouts import LAYOUTS
from elasticd.agent.foreign.surveyor import Surveyor
from elasticd.agent.spec import Resumption
from elasticd.agent.workers import arguments
from elasticd.errors import UsageError
from elasticd.run_flags import Flags

CLOCK = itertools.count(1_000_000)
SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NODEID": "1", "SLURM_LOCALID": "0"}
SRUN |= {"SLURM_STEP_NODELIST": "127.0.0.[1-3]", "SLURM_STEP_TASKS_PER_NODE": "4(x2),4"}


def save(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({"a": torch.zeros(9)}, path)
    elif isinstance(content, str):
        path.write_text(content)
    else:
        torch.save(content, path)
    os.utime(path, (now := next(CLOCK), now))


def surveyor(tmp_path, name, state="state", args=(), fresh=False):
    """It has seen the folder before the run."""
    made = Surveyor(
        Resumption(tmp_path / "runs/a", LAYOUTS[name], fresh=fresh), args, tmp_path / state
    )
    made.survey("launch")
    return made


def spec_of(words, env=None):
    env = env or {}
    args = Flags().parse(shlex.split(words), env)
    if step := slurm.step_from(env):
        slurm.check(step, args, env)
        slurm.fill_in(step, args)
    return run_config.config_from(args, env).job


@pytest.mark.parametrize("cut", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_hugging_face_checkpoint_with_any_file_cut_short_is_set_aside(tmp_path, cut):
    watcher, folder = surveyor(tmp_path, "huggingface"), tmp_path / "runs/a"
    for step, name in itertools.product((9, 10), ("model.safetensors", "optimizer.pt")):
        save(folder / f"checkpoint-{step}" / name)
        save(folder / f"checkpoint-{step}" / "trainer_state.json", '{"global_step": 1}')
    assert watcher.survey("watch").newest.step == 10
    os.truncate(path := folder / "checkpoint-10" / cut, path.stat().st_size - 1)
    assert (watcher.survey("watch").newest.step, path.exists()) == (9, True)
    assert (watcher.survey("launch").newest.step, path.exists()) == (9, False)
    assert len(list(folder.glob("checkpoint-10.*.incomplete/*"))) == 3


def test_zero_needs_all_its_shards_and_fits_their_number(tmp_path):
    watcher, folder = surveyor(tmp_path, "lightning"), tmp_path / "runs/a"
    save(folder / "last.ckpt", {"epoch": 0, "global_step": 70_000})
    tag = folder / "epoch=1.ckpt" / "checkpoint"
    save(tag / "mp_rank_00_model_states.pt", {"global_steps": 70_300, "dp_world_size": 2})
    save(tag / "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    assert watcher.survey("watch").newest.step == 70_000
    save(tag / "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt")
    newest = watcher.survey("watch").newest
    assert (newest.path, newest.step, newest.world_size) == (str(tag.parent), 70_300, 2)


def test_megatron_commits_by_its_tracker(tmp_path):
    folder = tmp_path / "runs/a"
    save(folder / "release/mp_rank_00/model_optim_rng.pt")
    save(folder / "latest_checkpointed_iteration.txt", "release")
    watcher = surveyor(tmp_path, "megatron")
    save(folder / "iter_0000020/mp_rank_00/model_optim_rng.pt")
    assert watcher.survey("launch").newest is None
    save(folder / "latest_checkpointed_iteration.txt", "20\n")
    assert watcher.survey("launch").newest.step == 20
    save(folder / "iter_0000040/mp_rank_00/model_optim_rng.pt")
    for step in (40, 20):  # a person may set it back
        save(tracker := folder / "latest_checkpointed_iteration.txt", str(step))
        assert (watcher.survey("launch").newest.step, tracker.read_text()) == (step, str(step))
    os.truncate(folder / "iter_0000020/mp_rank_00/model_optim_rng.pt", 9)
    assert "is damaged" in watcher.survey("launch").refusal
    assert surveyor(tmp_path, "megatron", fresh=True).survey("launch").newest is None
    assert tracker.read_text() == "release"


def test_neither_an_evaluations_files_nor_a_read_error_unseat_a_checkpoint(tmp_path, monkeypatch):
    watcher, folder = surveyor(tmp_path, "huggingface"), tmp_path / "runs/a"
    for step in (500, 5000):
        save(folder / f"checkpoint-{step}/trainer_state.json", "{}")
    save(folder / "checkpoint-5000/predictions.json", "{}\n{}")
    save(folder / "checkpoint-500/scores.json", "{}")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Bad file"):
        patch.setattr(files.os, "fstat", lambda _: os.close(-1))
        watcher.survey("launch")
    assert watcher.survey("launch").newest.step == 5000


def test_a_run_is_known_by_its_folder_alone_until_it_has_succeeded(tmp_path):
    watcher = surveyor(tmp_path, "lightning")
    save(tmp_path / "runs/a/last.ckpt")
    watcher.survey("watch")
    (tmp_path / "runs/.a.elasticd.json").unlink()
    assert surveyor(tmp_path, "lightning", "new node", ["--lr=2"]).survey("succeeded").newest
    assert surveyor(tmp_path, "lightning", args=["--lr=3"]).survey("launch").newest is None


@pytest.mark.parametrize(("removed", "state"), [("runs/a", "another node's"), ("runs", "state")])
def test_vanished_checkpoints_are_missed_unless_the_run_was_over(tmp_path, removed, state):
    for purpose, is_refused in (("succeeded", False), ("watch", True)):
        watcher = surveyor(tmp_path, "lightning")
        save(tmp_path / "runs/a/last.ckpt")
        watcher.survey(purpose)
        shutil.rmtree(tmp_path / removed)
        assert bool(surveyor(tmp_path, "lightning", state).survey("launch").refusal) == is_refused


@given(st.integers(0, 600), st.binary(max_size=8), st.sampled_from([".pt", ".safetensors"]))
def test_a_damaged_file_raises_nothing(tmp_path_factory, at, junk, suffix):
    save(path := tmp_path_factory.getbasetemp() / f"damaged{suffix}", {"global_step": 3})
    data = path.read_bytes()
    path.write_bytes(data[:at] + junk + data[at + len(junk) :])
    assert files.is_whole(path) in (True, False)
    assert files.numbers_in(path, ["global_step"]).keys() <= {"global_step"}


@pytest.mark.parametrize(
    ("flags", "given", "restart"),
    [
        (
            "--profile megatron",
            "--save /a --load /base --no_load_optim --finetune x --tini=-1",
            "--save /a x --tini=-1 --load /a",
        ),
        (
            "--profile lightning --checkpoint-dir /a",
            "fit --ckpt_path=last.ckpt m-{step:02d} --p=",
            "fit m-{step:02d} --p= --ckpt_path /a/b",
        ),
        (
            "--profile huggingface",
            "--overwrite_output_dir --output_dir /a --resume_from_checkpoint True",
            "--output_dir /a --resume_from_checkpoint /a/b",
        ),
        (
            "--profile lightning --checkpoint-dir /a --resume-add 'ckpt=${checkpoint}' "
            "--resume-add '--at ${step}' --resume-drop '--init PATH'",
            "ckpt=null a=1 --init base x",
            "a=1 x ckpt=/a/b --at 7",
        ),
    ],
)
def test_the_restart_command(flags, given, restart):
    spec = spec_of(f"{flags} /dev/null {given}")
    assert arguments.of_generation(spec, None) == given.split()
    assert arguments.of_generation(spec, Resume("/a/b", 7, 0)) == restart.split()


def test_srun_says_where_the_job_meets_and_flags_come_first():
    given = "/dev/null --master-addr a --dist_url=tcp://a:1 --init-method env://"
    spec = spec_of(given, SRUN)
    cluster = spec.cluster
    assert (cluster.settings.nnodes, spec.workers, cluster.node_rank) == ((3, 3), 4, 1)
    assert (cluster.job_id, cluster.endpoints[0][0], cluster.is_host) == (
        "slurm-7.0-0",
        "127.0.0.1",
        False,
    )
    assert " ".join(arguments.of_generation(spec, None)) == (
        "--master-addr ${master_addr} --dist_url=tcp://${master_addr}:${master_port} "
        "--init-method env://"
    )
    cluster = spec_of("--nnodes 2:3 --rdzv-backend etcd --rdzv-endpoint e /dev/null", SRUN).cluster
    assert (cluster.settings.nnodes, cluster.endpoints) == ((2, 3), (("e", 2379),))
    assert cluster.job_id == "slurm-7-0"  # the same for an srun on each node
    assert spec_of("/dev/null", SRUN | {"SLURM_PTY_PORT": "1"}).cluster.is_alone
    assert slurm.first_host("rack[01-02]n[3,7],login") == "rack01n3"


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ("--nproc-per-node 8", SRUN, "give srun --ntasks-per-node=1"),
        ("", SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4,3"}, "more tasks on some nodes"),
        ("", SRUN | {"SLURM_GPUS_PER_TASK": "1"}, "--gpu-bind=none"),
        ("", {"SLURM_STEP_NODELIST": "a"}, "incomplete"),
        ("--requeue", {}, "under Slurm"),
        ("--profile megatron", {}, "since the script has no --save"),
        ("--resume-add --a", {}, "--profile or --checkpoint-glob"),
    ],
)
def test_what_cannot_work_is_refused_with_its_mend(flags, env, message):
    with pytest.raises(UsageError, match=message):
        spec_of(f"{flags} /dev/null", env)
