"""Which of another trainer's checkpoints a launch resumes from, tested on constructed files."""

import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.agent import lease
from elasticd.agent.external_checkpoints import file_formats, run_marker
from tests.trainer_files import (
    FULL,
    GLOB,
    SAVERS,
    TRACKER,
    WEIGHTS,
    lightning_state,
    make_scanner,
    save,
    save_deepspeed,
    save_hugging_face,
    save_lightning,
    save_megatron,
    started,
)


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "runs/a"


@pytest.mark.parametrize("truncated", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_hugging_face_checkpoint_with_any_file_truncated_is_set_aside(directory, truncated):
    scanner = started(directory, "--profile huggingface")
    save_hugging_face(directory, 9)
    save_hugging_face(directory, 10)
    assert scanner.scan("watch").newest.step == 10
    os.truncate(path := directory / "checkpoint-10" / truncated, path.stat().st_size - 1)
    assert (scanner.scan("watch").newest.step, path.exists()) == (9, True)
    assert (scanner.scan("launch").newest.step, path.exists()) == (9, False)
    assert len(list(directory.glob("checkpoint-10.*.incomplete/*"))) == 4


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
def test_the_trainer_needs_weights_an_optimizer_and_a_scheduler(directory, names, is_resumable):
    scanner = started(directory, "--profile huggingface")
    save_hugging_face(directory, 5, names.split())
    assert bool(scanner.scan("launch").newest) == is_resumable


def test_a_sharded_model_needs_every_file_of_its_index(directory):
    scanner = started(directory, "--profile huggingface")
    save_hugging_face(directory, 5, ["model-1.safetensors", "optimizer.pt", "scheduler.pt"])
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    save(directory / "checkpoint-5/model.safetensors.index.json", json.dumps(index))
    assert scanner.scan("watch").newest is None
    save(directory / "checkpoint-5/model-2.safetensors")
    assert scanner.scan("watch").newest.step == 5


def test_deepspeed_under_another_trainer_needs_all_shards_and_fixes_the_world_size(directory):
    scanner = started(directory, "--profile lightning")
    save_lightning(directory, 70)
    save_deepspeed(directory / "epoch=1.ckpt", 73, "checkpoint", shards=1, **lightning_state(73))
    assert scanner.scan("watch").newest.step == 70
    save_deepspeed(directory / "epoch=1.ckpt", 73, "checkpoint", **lightning_state(73))
    newest = scanner.scan("watch").newest
    assert (newest.path, newest.step, newest.world_size) == (f"{directory}/epoch=1.ckpt", 73, 2)

    scanner = started(directory := directory.with_name("b"), "--profile huggingface")
    save_hugging_face(directory, 8, names=())
    save_deepspeed(directory / "checkpoint-8", 8)
    assert scanner.scan("watch").newest.world_size == 2


@pytest.mark.parametrize("latest", ["global_step200", "eval-150", "gone", ""])
def test_latest_is_pointed_only_at_what_deepspeed_can_load(directory, latest):
    scanner = started(directory, "--profile deepspeed")
    save_deepspeed(directory, 100)
    save_deepspeed(directory, 120, shards=0)
    save(directory / "eval-150/scores.txt", "0.9")
    save_deepspeed(directory, 200)
    os.truncate(directory / "global_step200/mp_rank_00_model_states.pt", 20)
    save(directory / "latest", latest)
    assert scanner.scan("launch").newest.step == 100
    assert (directory / "latest").read_text() == "global_step100"
    assert (directory / "eval-150").exists() and (directory / "global_step120").exists()


def test_megatron_commits_by_its_tracker(directory):
    save(directory / "release/mp_rank_00/model_optim_rng.pt")
    save(tracker := directory / TRACKER, "release")
    scanner = started(directory, "--profile megatron", f"--load {directory}")
    save(directory / "iter_0000020/mp_rank_00/model_optim_rng.pt")
    assert scanner.scan("launch").newest is None
    save(tracker, "20\n")
    assert scanner.scan("launch").newest.step == 20
    save(directory / "iter_0000040/mp_rank_00/model_optim_rng.pt")
    for step in (40, 20):  # a user may set the tracker back
        save(tracker, str(step))
        assert (scanner.scan("launch").newest.step, tracker.read_text()) == (step, str(step))
    os.truncate(directory / "iter_0000020/mp_rank_00/model_optim_rng.pt", 9)
    assert "is corrupt" in scanner.scan("launch").refusal_reason
    assert make_scanner(directory, "--profile megatron --fresh").scan("launch").newest is None
    assert tracker.read_text() == "release"


def test_both_of_megatrons_trackers_stop_naming_a_checkpoint_that_lacks_a_rank(directory):
    scanner = started(directory, "--profile megatron")
    save_megatron(directory, 20)
    save_megatron(directory, 40)
    (directory / "iter_0000040/mp_rank_01").mkdir()
    save(directory / "latest_train_state.pt")
    assert scanner.scan("launch").newest.step == 20
    assert (directory / TRACKER).read_text() == "20"
    assert not (directory / "latest_train_state.pt").exists()


@pytest.mark.parametrize(
    ("profile", "save_weights"),
    [
        ("huggingface", lambda directory: save_hugging_face(directory, 5, ["model.safetensors"])),
        ("lightning", lambda directory: save(directory / "ema.ckpt", WEIGHTS)),
        ("megatron", lambda directory: save_megatron(directory, 5, no_save_optim=True)),
        ("deepspeed", lambda directory: save_deepspeed(directory, 5, shards=0)),
    ],
)
def test_a_run_that_saved_only_weights_is_not_started_again_over_them(
    directory, profile, save_weights
):
    scanner = started(directory, f"--profile {profile}")
    save_weights(directory)
    before = sorted(directory.rglob("*"))
    assert "could not resume" in scanner.scan("watch").notices[0]
    assert scanner.scan("watch").notices == ()
    assert "cannot resume from it" in scanner.scan("launch").refusal_reason
    assert sorted(directory.rglob("*")) == before


def test_a_pattern_prefers_full_state_to_weights_logs_and_temporary_files(directory):
    scanner = started(directory, GLOB)
    save(directory / "step-5.pt", WEIGHTS)
    save(directory / "steps.log", "loss 2.3")
    assert scanner.scan("launch").newest.step == 5
    save(directory / "step-10.pt", FULL)
    save(directory / "best-step-14.pt", WEIGHTS)
    save(directory / "step-20.tmp/optimizer.pt", FULL)
    assert scanner.scan("launch").newest.step == 10
    os.truncate(directory / "step-10.pt", 9)
    assert (
        "step-10.pt, which is corrupt"
        in make_scanner(directory, GLOB).scan("launch").refusal_reason
    )


@pytest.mark.parametrize(
    "flags", ["--profile huggingface", "--checkpoint-glob 'checkpoint-*'"], ids=["profile", "glob"]
)
def test_neither_an_evaluations_files_nor_a_read_error_disqualify_a_checkpoint(
    directory, monkeypatch, flags
):
    scanner = started(directory, flags)
    for step in (500, 5000):
        save_hugging_face(directory, step)
    save(directory / "checkpoint-5000/predictions.json", "{}\n{}")
    save(directory / "checkpoint-500/scores.json", "{}")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Bad file"):
        patch.setattr(file_formats.os, "fstat", lambda _: os.close(-1))
        scanner.scan("launch")
    assert scanner.scan("launch").newest.step == 5000


@pytest.mark.parametrize("flags", SAVERS)
def test_checkpoints_from_before_the_run_stop_it_until_the_user_decides(directory, flags):
    SAVERS[flags](directory, 500)
    scanner = make_scanner(directory, flags)
    for _ in range(2):  # the refused run leaves no marker that would let the next one pass
        refusal = scanner.scan("launch", "run").refusal_reason
        assert "is from before this run" in refusal
        scanner.scan("failed", "run")
    advice = refusal.partition("give the script ")[2].partition(". Otherwise")[0]
    assert make_scanner(directory, f"{flags} --fresh").scan("preview").refusal_reason is None
    scanner = started(directory, flags, advice)
    SAVERS[flags](directory, 600)
    assert scanner.scan("launch").newest.step == 600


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
def test_arguments_that_load_the_earlier_checkpoints_are_respected(directory, args, may_start):
    for step in (100, 500):
        save_hugging_face(directory, step)
    result = make_scanner(directory, "--profile huggingface", args).scan("launch")
    assert (result.newest, result.refusal_reason is None) == (None, may_start)


def test_a_script_that_finds_its_own_checkpoint_needs_no_decision(directory):
    save_deepspeed(directory, 500)
    started(directory, "--profile deepspeed")
    assert (directory / "latest").read_text() == "global_step500"


@pytest.mark.parametrize("flags", SAVERS)
@pytest.mark.parametrize(("step", "has_resumed"), [(10, False), (40, True)])
def test_the_first_save_shows_whether_the_script_has_resumed(directory, flags, step, has_resumed):
    scanner = started(directory, flags)
    SAVERS[flags](directory, 30)
    assert scanner.scan("launch").newest.step == 30
    SAVERS[flags](directory, step)
    assert ("did not resume" not in (scanner.scan("watch").refusal_reason or "")) == has_resumed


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
def test_the_next_job_in_a_directory(directory, profile, end, args, outcome):
    scanner = started(directory, flags := f"--profile {profile}", run="first")
    SAVERS[flags](directory, 7)
    scanner.scan(end, "first")
    (directory.parent / ".a.elasticd.json").unlink()  # the copy in the directory is enough
    result = make_scanner(directory, flags, args, state="another node's").scan("launch", "second")
    assert ("refused" if result.refusal_reason else result.newest and result.newest.step) == outcome


def test_a_second_job_neither_resumes_from_a_running_one_nor_disturbs_it(directory):
    first = started(directory, "--profile huggingface", run="first")
    save_hugging_face(directory, 7)
    first.scan("watch", "first")
    save(being_written := directory / "checkpoint-9/model.safetensors")
    os.utime(directory / run_marker.FILE_NAME, (1, 1))  # time passes
    second = make_scanner(directory, "--profile huggingface", state="other")
    assert "whether another job" in second.scan("launch", "second").error
    first.scan("watch", "first")
    assert "another job is saving" in second.scan("launch", "second").refusal_reason
    second.scan("failed", "second")
    assert (first.scan("watch", "first").newest.step, being_written.exists()) == (7, True)


def test_a_job_whose_agent_was_killed_is_taken_over_once_its_lease_has_expired(
    directory, monkeypatch
):
    started(directory, "--profile huggingface", run="first")
    save_hugging_face(directory, 7)
    second = make_scanner(directory, "--profile huggingface")
    assert second.scan("launch", "second").error
    monkeypatch.setattr(lease, "EXPIRY_S", 0)
    assert second.scan("launch", "second").newest.step == 7


def test_a_read_error_does_not_make_a_killed_job_seem_alive(directory, monkeypatch):
    started(directory, "--profile huggingface", run="first")
    save_hugging_face(directory, 7)
    second = make_scanner(directory, "--profile huggingface")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Bad file"):
        patch.setattr(lease.os, "fstat", lambda _: os.close(-1))
        second.scan("launch", "second")
    monkeypatch.setattr(lease, "EXPIRY_S", 0)
    result = second.scan("launch", "second")
    assert result.refusal_reason is None
    assert result.newest.step == 7


def test_a_run_marker_is_stored_under_its_original_names(directory):
    scanner = started(directory, "--profile huggingface", run="first")
    save_hugging_face(directory, 7)
    newest = scanner.scan("watch", "first").newest
    copies = [
        directory.parent / ".a.elasticd.json",
        directory / ".elasticd.json",
        directory.parents[1] / "state/claim.json",
    ]
    expected = {
        "directory": str(directory),
        "found": {},
        "pointed_at": None,
        "arguments": "4f53cda18c2baa0c",  # the SHA-256 of "[]" begins with this
        "made": {"path": newest.path, "step": 7, "at": newest.at, "world_size": None},
        "is_finished": False,
        "serial": 2,
        "holds": 2,
        "has_failed": False,
        "run": "first",
        "format": 1,
    }
    stored = [json.loads(path.read_text()) for path in copies]
    assert [{key: copy[key] for key in expected} for copy in stored] == [expected] * 3


@pytest.mark.parametrize(("removed", "state"), [("runs/a", "another node's"), ("runs", "state")])
def test_vanished_checkpoints_stop_a_launch_unless_the_run_had_finished(
    tmp_path, directory, removed, state
):
    for purpose, is_refused in (("succeeded", False), ("watch", True)):
        scanner = started(directory, "--profile lightning")
        save_lightning(directory, 1)
        scanner.scan(purpose)
        shutil.rmtree(tmp_path / removed)
        result = make_scanner(directory, "--profile lightning", state=state).scan("launch")
        assert bool(result.refusal_reason) == is_refused


def test_a_run_marker_of_the_first_release_still_tells_a_base_model_from_the_runs_own(directory):
    save_hugging_face(directory, 900)
    save_hugging_face(directory, 20)
    base_at = (directory / "checkpoint-900/trainer_state.json").stat().st_mtime_ns
    made = {"path": f"{directory}/checkpoint-20", "step": 20, "at": 1.0, "world_size": None}
    stored = {"directory": str(directory), "found": {"checkpoint-900": base_at}, "pointed_at": None}
    stored |= {"arguments": "0", "made": made, "is_finished": False, "serial": 2, "format": 1}
    save(directory / run_marker.FILE_NAME, json.dumps(stored))
    assert make_scanner(directory, "--profile huggingface").scan("launch", "run").newest.step == 20


@given(st.integers(0, 600), st.binary(max_size=8), st.sampled_from([".pt", ".safetensors"]))
def test_a_corrupt_file_raises_nothing(tmp_path_factory, at, junk, suffix):
    save(path := tmp_path_factory.getbasetemp() / f"corrupt{suffix}", {"global_step": 3})
    data = path.read_bytes()
    path.write_bytes(data[:at] + junk + data[at + len(junk) :])
    assert file_formats.is_complete(path) in (True, False)
    assert file_formats.read_pickled_values(path, ["global_step"]).keys() <= {"global_step"}


def test_a_pattern_skips_an_exported_model_and_leaves_it_in_place(directory):
    scanner = started(directory, "--checkpoint-glob '*'")
    save_hugging_face(directory, 5)
    for name in ("model.safetensors", "training_args.bin"):
        save(directory / "best" / name)
    assert (scanner.scan("launch").newest.step, (directory / "best").exists()) == (5, True)
