"""Which of another trainer's checkpoints a start is given, on constructed files."""

import argparse
import itertools
import json
import os
import shlex
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from elasticd.agent import lease
from elasticd.agent.external_checkpoints import file_formats, run_marker
from elasticd.agent.external_checkpoints.scanner import CheckpointScanner
from elasticd.config.flags import RunFlagParser
from elasticd.config.resume import build_resume_spec

CLOCK = itertools.count(1_000_000)
TRACKER = "latest_checkpointed_iteration.txt"
GLOB = "--checkpoint-glob '*step*' --resume-add '--resume ${checkpoint}'"
WEIGHTS = {"model": {"weight": torch.zeros(2)}}
FULL = WEIGHTS | {"optimizer": {"state": {}, "param_groups": []}}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "runs/a"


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


def save_hugging_face(folder, step, names=("model.safetensors", "optimizer.pt", "scheduler.pt")):
    for name in names:
        save(folder / f"checkpoint-{step}" / name)
    save(folder / f"checkpoint-{step}/trainer_state.json", f'{{"global_step": {step}}}')


def lightning_state(step):
    return {"global_step": step, "pytorch-lightning_version": "2.6", "lr_schedulers": []}


def save_lightning(folder, step):
    save(folder / f"step={step}.ckpt", lightning_state(step))


def save_deepspeed(folder, step, tag=None, shards=2, **more):
    tag = tag or f"global_step{step}"
    state = {"optimizer": None, "global_steps": step, "dp_world_size": 2}
    save(folder / tag / "mp_rank_00_model_states.pt", state | more)
    for rank in range(shards):
        save(folder / tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    save(folder / "latest", tag)


def save_megatron(folder, step, no_save_optim=False):
    state = {"args": argparse.Namespace(no_save_optim=no_save_optim)}
    save(folder / f"iter_{step:07d}/mp_rank_00/model_optim_rng.pt", state)
    save(folder / TRACKER, str(step))


def save_own_format(folder, step):
    save(folder / f"step-{step}.pt", FULL)


SAVERS = {
    "--profile huggingface": save_hugging_face,
    "--profile lightning": save_lightning,
    "--profile megatron": save_megatron,
    GLOB: save_own_format,
}


def surveyor(folder, flags, args="", state="state"):
    words = shlex.split(f"{flags} --checkpoint-dir {folder} /dev/null {args}")
    parsed = RunFlagParser().parse(words, {})
    rules = build_resume_spec(parsed, None)
    return CheckpointScanner(rules, parsed.training_script_args, folder.parents[1] / state)


def started(folder, flags, args="", run=None):
    """Returns the surveyor of a run that has had its first start."""
    watcher = surveyor(folder, flags, args)
    assert watcher.scan("launch", run).refusal_reason is None
    return watcher


@pytest.mark.parametrize("cut", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_hugging_face_checkpoint_with_any_file_cut_short_is_set_aside(folder, cut):
    watcher = started(folder, "--profile huggingface")
    save_hugging_face(folder, 9)
    save_hugging_face(folder, 10)
    assert watcher.scan("watch").newest.step == 10
    os.truncate(path := folder / "checkpoint-10" / cut, path.stat().st_size - 1)
    assert (watcher.scan("watch").newest.step, path.exists()) == (9, True)
    assert (watcher.scan("launch").newest.step, path.exists()) == (9, False)
    assert len(list(folder.glob("checkpoint-10.*.incomplete/*"))) == 4


@pytest.mark.parametrize(
    ("names", "is_resumable"),
    [
        ("adapter_model.safetensors optimizer.pt scheduler.pt", True),
        ("pytorch_model_fsdp.bin optimizer.bin scheduler.pt", True),
        ("pytorch_model_fsdp_0/.metadata optimizer_0/.metadata scheduler.pt", True),
        ("pytorch_model_fsdp_0/.metadata optimizer_0/__0_0.distcp scheduler.pt", False),
        ("optimizer.pt scheduler.pt", False),
        ("model.safetensors optimizer.pt", False),
    ],
)
def test_the_trainer_needs_weights_an_optimizer_and_a_scheduler(folder, names, is_resumable):
    watcher = started(folder, "--profile huggingface")
    save_hugging_face(folder, 5, names.split())
    assert bool(watcher.scan("launch").newest) == is_resumable


def test_a_sharded_model_needs_every_file_of_its_index(folder):
    watcher = started(folder, "--profile huggingface")
    save_hugging_face(folder, 5, ["model-1.safetensors", "optimizer.pt", "scheduler.pt"])
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    save(folder / "checkpoint-5/model.safetensors.index.json", json.dumps(index))
    assert watcher.scan("watch").newest is None
    save(folder / "checkpoint-5/model-2.safetensors")
    assert watcher.scan("watch").newest.step == 5


def test_the_wrappers_of_deepspeed_need_all_shards_and_fit_their_number(folder):
    watcher = started(folder, "--profile lightning")
    save_lightning(folder, 70)
    save_deepspeed(folder / "epoch=1.ckpt", 73, "checkpoint", shards=1, **lightning_state(73))
    assert watcher.scan("watch").newest.step == 70
    save_deepspeed(folder / "epoch=1.ckpt", 73, "checkpoint", **lightning_state(73))
    newest = watcher.scan("watch").newest
    assert (newest.path, newest.step, newest.world_size) == (f"{folder}/epoch=1.ckpt", 73, 2)

    watcher = started(folder := folder.with_name("b"), "--profile huggingface")
    save_hugging_face(folder, 8, names=())
    save_deepspeed(folder / "checkpoint-8", 8)
    assert watcher.scan("watch").newest.world_size == 2


@pytest.mark.parametrize("latest", ["global_step200", "eval-150", "gone", ""])
def test_latest_is_pointed_only_at_what_deepspeed_can_load(folder, latest):
    watcher = started(folder, "--profile deepspeed")
    save_deepspeed(folder, 100)
    save_deepspeed(folder, 120, shards=0)
    save(folder / "eval-150/scores.txt", "0.9")
    save_deepspeed(folder, 200)
    os.truncate(folder / "global_step200/mp_rank_00_model_states.pt", 20)
    save(folder / "latest", latest)
    assert watcher.scan("launch").newest.step == 100
    assert (folder / "latest").read_text() == "global_step100"
    assert (folder / "eval-150").exists() and (folder / "global_step120").exists()


def test_megatron_commits_by_its_tracker(folder):
    save(folder / "release/mp_rank_00/model_optim_rng.pt")
    save(tracker := folder / TRACKER, "release")
    watcher = started(folder, "--profile megatron", f"--load {folder}")
    save(folder / "iter_0000020/mp_rank_00/model_optim_rng.pt")
    assert watcher.scan("launch").newest is None
    save(tracker, "20\n")
    assert watcher.scan("launch").newest.step == 20
    save(folder / "iter_0000040/mp_rank_00/model_optim_rng.pt")
    for step in (40, 20):  # a person may set it back
        save(tracker, str(step))
        assert (watcher.scan("launch").newest.step, tracker.read_text()) == (step, str(step))
    os.truncate(folder / "iter_0000020/mp_rank_00/model_optim_rng.pt", 9)
    assert "is damaged" in watcher.scan("launch").refusal_reason
    assert surveyor(folder, "--profile megatron --fresh").scan("launch").newest is None
    assert tracker.read_text() == "release"


def test_both_of_megatrons_trackers_leave_a_checkpoint_that_lacks_a_rank(folder):
    watcher = started(folder, "--profile megatron")
    save_megatron(folder, 20)
    save_megatron(folder, 40)
    (folder / "iter_0000040/mp_rank_01").mkdir()
    save(folder / "latest_train_state.pt")
    assert watcher.scan("launch").newest.step == 20
    assert (folder / TRACKER).read_text() == "20"
    assert not (folder / "latest_train_state.pt").exists()


@pytest.mark.parametrize(
    ("profile", "save_weights"),
    [
        ("huggingface", lambda folder: save_hugging_face(folder, 5, ["model.safetensors"])),
        ("lightning", lambda folder: save(folder / "ema.ckpt", WEIGHTS)),
        ("megatron", lambda folder: save_megatron(folder, 5, no_save_optim=True)),
        ("deepspeed", lambda folder: save_deepspeed(folder, 5, shards=0)),
    ],
)
def test_a_run_that_saved_only_weights_is_not_started_again_over_them(
    folder, profile, save_weights
):
    watcher = started(folder, f"--profile {profile}")
    save_weights(folder)
    before = sorted(folder.rglob("*"))
    assert "could not resume" in watcher.scan("watch").notices[0]
    assert watcher.scan("watch").notices == ()
    assert "cannot resume from it" in watcher.scan("launch").refusal_reason
    assert sorted(folder.rglob("*")) == before


def test_a_pattern_prefers_full_state_to_weights_logs_and_temporary_files(folder):
    watcher = started(folder, GLOB)
    save(folder / "step-5.pt", WEIGHTS)
    save(folder / "steps.log", "loss 2.3")
    assert watcher.scan("launch").newest.step == 5
    save(folder / "step-10.pt", FULL)
    save(folder / "best-step-14.pt", WEIGHTS)
    save(folder / "step-20.tmp/optimizer.pt", FULL)
    assert watcher.scan("launch").newest.step == 10
    os.truncate(folder / "step-10.pt", 9)
    assert "step-10.pt, which is damaged" in surveyor(folder, GLOB).scan("launch").refusal_reason


@pytest.mark.parametrize(
    "flags", ["--profile huggingface", "--checkpoint-glob 'checkpoint-*'"], ids=["profile", "glob"]
)
def test_neither_an_evaluations_files_nor_a_read_error_unseat_a_checkpoint(
    folder, monkeypatch, flags
):
    watcher = started(folder, flags)
    for step in (500, 5000):
        save_hugging_face(folder, step)
    save(folder / "checkpoint-5000/predictions.json", "{}\n{}")
    save(folder / "checkpoint-500/scores.json", "{}")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Bad file"):
        patch.setattr(file_formats.os, "fstat", lambda _: os.close(-1))
        watcher.scan("launch")
    assert watcher.scan("launch").newest.step == 5000


@pytest.mark.parametrize("flags", SAVERS)
def test_checkpoints_from_before_the_run_stop_it_until_the_user_decides(folder, flags):
    SAVERS[flags](folder, 500)
    watcher = surveyor(folder, flags)
    for _ in range(2):  # the refused run leaves no claim that would let the next one pass
        refusal = watcher.scan("launch", "run").refusal_reason
        assert "is from before this run" in refusal
        watcher.scan("failed", "run")
    advice = refusal.partition("give the script ")[2].partition(". Otherwise")[0]
    assert surveyor(folder, f"{flags} --fresh").scan("preview").refusal_reason is None
    watcher = started(folder, flags, advice)
    SAVERS[flags](folder, 600)
    assert watcher.scan("launch").newest.step == 600


@pytest.mark.parametrize(
    ("args", "may_start"),
    [
        ("--resume_from_checkpoint True", True),
        ("--resume-from-checkpoint=runs/a/checkpoint-100/", True),
        ("--model ./runs/a/checkpoint-500", True),
        ("--model runs/a/checkpoint-100", False),
        ("--resume_from_checkpoint False", False),
        ("--resume_from_checkpoint /base/checkpoint-500", False),
        ("--output_dir runs/a --data .", False),
    ],
)
def test_arguments_that_load_the_earlier_checkpoints_are_obeyed(folder, args, may_start):
    for step in (100, 500):
        save_hugging_face(folder, step)
    survey = surveyor(folder, "--profile huggingface", args).scan("launch")
    assert (survey.newest, survey.refusal_reason is None) == (None, may_start)


def test_a_script_that_finds_its_own_checkpoint_needs_no_decision(folder):
    save_deepspeed(folder, 500)
    started(folder, "--profile deepspeed")
    assert (folder / "latest").read_text() == "global_step500"


@pytest.mark.parametrize("flags", SAVERS)
@pytest.mark.parametrize(("step", "has_resumed"), [(10, False), (40, True)])
def test_the_first_save_shows_whether_the_script_has_resumed(folder, flags, step, has_resumed):
    watcher = started(folder, flags)
    SAVERS[flags](folder, 30)
    assert watcher.scan("launch").newest.step == 30
    SAVERS[flags](folder, step)
    assert ("did not resume" not in (watcher.scan("watch").refusal_reason or "")) == has_resumed


@pytest.mark.parametrize(
    ("profile", "end", "args", "outcome"),
    [
        ("huggingface", "stopped", "--lr=2", 7),
        ("huggingface", "failed", "", 7),
        ("huggingface", "failed", "--lr=2", "refused"),
        ("huggingface", "failed", "--lr=2 --resume_from_checkpoint true", 7),
        ("huggingface", "succeeded", "", 7),
        ("huggingface", "succeeded", "--lr=2", "refused"),
        ("lightning", "failed", "--lr=2", "refused"),
        ("lightning", "succeeded", "--lr=2", None),
    ],
)
def test_the_next_job_in_a_folder(folder, profile, end, args, outcome):
    watcher = started(folder, flags := f"--profile {profile}", run="first")
    SAVERS[flags](folder, 7)
    watcher.scan(end, "first")
    (folder.parent / ".a.elasticd.json").unlink()  # the copy in the folder is enough
    survey = surveyor(folder, flags, args, state="another node's").scan("launch", "second")
    assert ("refused" if survey.refusal_reason else survey.newest and survey.newest.step) == outcome


def test_a_second_job_neither_resumes_from_a_running_one_nor_disturbs_it(folder):
    first = started(folder, "--profile huggingface", run="first")
    save_hugging_face(folder, 7)
    first.scan("watch", "first")
    save(being_written := folder / "checkpoint-9/model.safetensors")
    os.utime(folder / run_marker.FILE_NAME, (1, 1))  # time passes
    second = surveyor(folder, "--profile huggingface", state="other")
    assert "whether another job" in second.scan("launch", "second").error
    first.scan("watch", "first")
    assert "another job is saving" in second.scan("launch", "second").refusal_reason
    second.scan("failed", "second")
    assert (first.scan("watch", "first").newest.step, being_written.exists()) == (7, True)


def test_a_job_whose_agent_was_killed_is_taken_over_once_its_lease_is_over(folder, monkeypatch):
    started(folder, "--profile huggingface", run="first")
    save_hugging_face(folder, 7)
    second = surveyor(folder, "--profile huggingface")
    assert second.scan("launch", "second").error
    monkeypatch.setattr(lease, "EXPIRY_S", 0)
    assert second.scan("launch", "second").newest.step == 7


@pytest.mark.parametrize(("removed", "state"), [("runs/a", "another node's"), ("runs", "state")])
def test_vanished_checkpoints_are_missed_unless_the_run_was_over(tmp_path, folder, removed, state):
    for purpose, is_refused in (("succeeded", False), ("watch", True)):
        watcher = started(folder, "--profile lightning")
        save_lightning(folder, 1)
        watcher.scan(purpose)
        shutil.rmtree(tmp_path / removed)
        survey = surveyor(folder, "--profile lightning", state=state).scan("launch")
        assert bool(survey.refusal_reason) == is_refused


def test_a_claim_of_the_first_release_still_tells_a_base_model_from_the_runs_own(folder):
    save_hugging_face(folder, 900)
    save_hugging_face(folder, 20)
    base_at = (folder / "checkpoint-900/trainer_state.json").stat().st_mtime_ns
    made = {"path": f"{folder}/checkpoint-20", "step": 20, "at": 1.0, "world_size": None}
    stored = {"directory": str(folder), "found": {"checkpoint-900": base_at}, "pointed_at": None}
    stored |= {"arguments": "0", "made": made, "is_finished": False, "serial": 2, "format": 1}
    save(folder / run_marker.FILE_NAME, json.dumps(stored))
    assert surveyor(folder, "--profile huggingface").scan("launch", "run").newest.step == 20


@given(st.integers(0, 600), st.binary(max_size=8), st.sampled_from([".pt", ".safetensors"]))
def test_a_damaged_file_raises_nothing(tmp_path_factory, at, junk, suffix):
    save(path := tmp_path_factory.getbasetemp() / f"damaged{suffix}", {"global_step": 3})
    data = path.read_bytes()
    path.write_bytes(data[:at] + junk + data[at + len(junk) :])
    assert file_formats.is_complete(path) in (True, False)
    assert file_formats.read_pickled_values(path, ["global_step"]).keys() <= {"global_step"}


def test_a_pattern_passes_over_an_exported_model_and_leaves_it_in_place(folder):
    watcher = started(folder, "--checkpoint-glob '*'")
    save_hugging_face(folder, 5)
    for name in ("model.safetensors", "training_args.bin"):
        save(folder / "best" / name)
    assert (watcher.scan("launch").newest.step, (folder / "best").exists()) == (5, True)
