"""Which run a launch belongs to, when a run has snapshots or its trainer saves elsewhere."""

import json
import os
import secrets
import shlex
import shutil
import time
from types import SimpleNamespace

import pytest

from elasticd.agent.core.model.external_checkpoints import ScanContext, TrainerReport
from elasticd.agent.external_checkpoints import run_marker
from elasticd.agent.external_checkpoints.scanner import CheckpointScanner
from elasticd.agent.runtime.ipc.profile import ProfileSettings
from elasticd.config.flags import parse_flags
from elasticd.config.resume import build_resume_spec
from elasticd.trainer.frameworks import session
from tests.trainer_files import SAVERS, save, save_hugging_face, save_lightning

HF = "--profile huggingface train.py --output_dir out"
LIGHTNING = "--profile lightning train.py"


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "out"


class Launch:
    """One `elasticd run`, as its scanner sees it."""

    def __init__(self, command, run_id=None, **context):
        settings = parse_flags(shlex.split(command), {})
        self.spec = build_resume_spec(settings, None)
        self.scanner = CheckpointScanner(self.spec, settings.script_args, None)
        self.run_id = run_id or secrets.token_hex(4)
        self.restart(**context)
        if self.refusal:
            self.end("failed")

    def scan(self, purpose, **context):
        self.result = self.scanner.scan(purpose, self.run_id, ScanContext(**context))
        self.refusal = self.result.refusal_reason
        return self

    def restart(self, **context):
        self.launch = self.scan("launch", **context).result.launch
        return self

    def trains(self, directory=None, start_step=0, versions_root="", **context):
        trainer = TrainerReport(True, "", str(directory or self.spec.directory), str(versions_root))
        return self.scan("watch", trainer=trainer, start_step=start_step, is_live=True, **context)

    def saves_snapshot(self, step, after_s=3600):
        path = self.spec.snapshot_dir / self.launch.snapshot_series / f"call/step-{step:08d}"
        save(path / ".metadata")
        os.utime(path, (now := time.time() + after_s, now))
        return self

    def end(self, purpose):
        self.scanner.scan(purpose, self.run_id)
        return self

    @property
    def steps(self):
        """The steps of the checkpoint and of the snapshot that the launch is given."""
        assert self.refusal is None
        return self.result.newest and self.result.newest.step, self.result.snapshot_step


def ended_run(out, end, checkpoints=(10, 20), snapshot=25):
    first = Launch(HF).trains()
    for step in checkpoints:
        save_hugging_face(out, step)
    return first.saves_snapshot(snapshot).end(end)


@pytest.mark.parametrize(
    ("end", "command", "steps"),
    [
        ("stopped", HF, (20, 25)),
        ("stopped", f"{HF} --run_name later", (20, 25)),
        ("stopped", f"--fresh {HF}", (20, 25)),
        ("stopped", f"--snapshot-every 0 {HF}", (20, None)),
        ("failed", HF, (20, 25)),
        ("failed", f"{HF} --lr 2 --resume_from_checkpoint true", (20, None)),
        ("failed", f"--fresh {HF} --lr 2", (None, None)),
        ("failed", f"--resume-existing {HF} --lr 2", (20, None)),
        ("succeeded", HF, (20, None)),
        ("succeeded", f"--fresh {HF}", (None, None)),
    ],
)
def test_only_the_run_that_saved_a_snapshot_is_given_its_series(out, end, command, steps):
    first = ended_run(out, end)
    assert first.spec.snapshot_dir.exists() == (end != "succeeded")
    second = Launch(command)
    assert second.steps == steps
    assert (second.launch.snapshot_series == first.launch.snapshot_series) == bool(steps[1])


def test_an_older_series_is_kept_until_the_new_run_has_a_checkpoint(out):
    ended_run(out, "failed")
    second = Launch(f"--fresh {HF} --lr 2").trains()
    assert len(list(out.glob("_elasticd/*/*/step-*"))) == 1
    second.saves_snapshot(3)
    save_hugging_face(out, 30)
    second.trains()
    assert [path.name for path in out.glob("_elasticd/*/*/step-*")] == ["step-00000003"]


def test_a_snapshot_alone_is_saved_work(out):
    ended_run(out, "failed", checkpoints=())
    assert "step-00000025 is from before this run" in Launch(f"{HF} --lr 2").refusal
    assert "snapshots are now off" in Launch(f"--snapshot-every 0 {HF}").refusal
    assert Launch(HF).end("stopped").steps == (None, 25)
    shutil.rmtree(out)
    assert "only a snapshot, of step 25, which has vanished" in Launch(HF).refusal
    assert Launch(f"--fresh {HF}").steps == (None, None)


def test_an_early_failure_does_not_hold_up_the_next_attempt(out):
    Launch(HF).trains().saves_snapshot(3, after_s=30).end("failed")
    assert Launch(f"{HF} --batch_size 4").steps == (None, None)


def test_a_snapshot_that_a_later_training_call_deletes_is_not_missed(out):
    job = Launch(HF).saves_snapshot(7).trains()
    shutil.rmtree(job.spec.snapshot_dir)
    assert job.trains().restart().steps == (None, None)


def test_a_checkpoint_that_is_put_back_from_a_backup_goes_back_in_time(out):
    ended_run(out, "stopped", checkpoints=(20,))
    shutil.rmtree(out / "checkpoint-20")
    save_hugging_face(out, 10)
    assert Launch(HF).steps == (10, None)


@pytest.mark.parametrize("command", [HF, "--profile huggingface train.py"])
def test_a_new_leader_with_other_arguments_continues_the_run(command):
    first = Launch(f"{command} --node_rank 0").trains()
    save_hugging_face(first.spec.directory, 10)
    second = Launch(f"{command} --node_rank 1", first.run_id)
    assert (second.steps, second.launch.snapshot_series) == (
        (10, None),
        first.launch.snapshot_series,
    )
    assert first.trains(start_step=0).steps == (10, None)


def test_a_new_leader_that_sees_none_of_the_checkpoints_does_not_start_from_step_0():
    assert "the same --checkpoint-dir" in Launch(HF, has_checkpoint=True).refusal


def test_several_training_calls_may_share_a_directory(out):
    job = Launch(HF).trains()
    save_hugging_face(out, 100)
    assert not job.restart().launch.trusts_callback
    save_hugging_face(out, 20)  # by the second call
    assert job.trains(start_step=100).refusal is None

    save_hugging_face(out, 120)
    state = {"stateful_callbacks": {"elasticd_training_call": {"number": 1}}}
    save(out / "checkpoint-120/trainer_state.json", json.dumps(state))
    assert job.restart().launch.trusts_callback
    save_hugging_face(out, 20)  # by the first call, which runs again
    assert job.trains(start_step=0).refusal is None


def test_other_experiments_in_lightnings_root_directory_are_no_obstacle(tmp_path):
    save_lightning(tmp_path / "logs/other/version_0/checkpoints", 500)
    assert Launch(f"--checkpoint-dir mine {LIGHTNING} --default_root_dir logs").refusal is None


def test_a_finished_run_in_the_default_directory_is_not_continued(tmp_path):
    first = Launch(LIGHTNING)
    save_lightning(tmp_path / "lightning_logs/version_0/checkpoints", 10)
    first.end("succeeded")
    assert Launch(LIGHTNING).steps == (None, None)


@pytest.mark.parametrize(
    ("flags", "before_training", "afterward"),
    [("--profile accelerate", False, True), ("--profile huggingface --no-python", False, False)],
)
def test_the_flag_is_left_out_only_if_a_callback_can_do_without(flags, before_training, afterward):
    job = Launch(f"--resume-existing {flags} train --output_dir out")
    assert job.launch.may_omit_flags == before_training
    assert job.trains().restart().launch.may_omit_flags == afterward


def test_a_snapshot_whose_run_marker_is_lost_is_from_before_the_run(out):
    ended_run(out, "stopped", checkpoints=())
    for marker in out.parent.rglob(f"*{run_marker.FILE_NAME}"):
        marker.unlink()
    assert "is from before this run" in Launch(HF).refusal
    assert Launch(f"--resume-existing {HF}").steps == (None, 25)


def test_changed_arguments_that_the_only_snapshot_does_not_fit_end_the_job(out):
    ended_run(out, "stopped", checkpoints=())
    changed = Launch(f"{HF} --lr 2").trains(start_step=0)
    assert "does not fit the script's new arguments" in changed.refusal
    changed.end("failed")
    assert "is from before this run" in Launch(f"{HF} --lr 2").refusal
    assert Launch(HF).end("stopped").steps == (None, 25)
    assert Launch(f"{HF} --run_name later").trains(start_step=25).refusal is None


def test_deleting_checkpoints_goes_back_in_time_and_a_corrupt_one_does_not(out):
    ended_run(out, "stopped", checkpoints=(10, 20, 30), snapshot=35)
    (out / "checkpoint-30/trainer_state.json").write_text("{")
    assert Launch(HF).end("stopped").steps == (20, 35)
    shutil.rmtree(out / "checkpoint-20")
    set_back = Launch(HF).end("stopped")
    assert (set_back.steps, "were set back" in set_back.result.notices[0]) == ((10, None), True)
    set_back.saves_snapshot(15)
    shutil.rmtree(out / "checkpoint-10")
    assert "checkpoint-10, which has vanished" in Launch(HF).refusal
    assert Launch(f"--fresh {HF}").steps == (None, None)


@pytest.mark.parametrize("is_paused", [True, False])
def test_a_snapshot_in_memory_is_abandoned_only_if_a_paused_job_is_set_back(out, is_paused):
    job = Launch(HF)
    series = job.launch.snapshot_series
    for step in (10, 20):
        save_hugging_face(out, step)
    job.trains()
    shutil.rmtree(out / "checkpoint-20")
    job.scan("watch", is_live=not is_paused).restart(has_snapshot_in_memory=True)
    assert (job.steps, job.launch.snapshot_series != series) == ((10, None), is_paused)


def test_a_run_that_saves_only_weights_restarts_from_its_snapshot(out):
    job = Launch(HF)
    save_hugging_face(out, 5, ["model.safetensors"])
    assert job.restart(has_snapshot_in_memory=True).refusal is None
    assert "cannot resume from it" in job.scan("launch").refusal
    assert job.saves_snapshot(7).restart().steps == (None, 7)


def test_no_pattern_takes_the_snapshots_for_a_checkpoint(out):
    job = Launch(f"--checkpoint-glob '*' {HF}").saves_snapshot(7)
    assert (job.restart().steps, job.result.notices) == ((None, 7), ())


def test_a_run_of_the_first_release_gets_a_series(out):
    save_hugging_face(out, 20)
    stored = {"directory": str(out), "found": {}, "pointed_at": None, "arguments": "0", "format": 1}
    save(out / run_marker.FILE_NAME, json.dumps(stored))
    job = Launch(HF).saves_snapshot(25)
    assert job.restart().steps == (20, 25)


@pytest.mark.parametrize("flags", SAVERS)
def test_resume_existing_adopts_earlier_checkpoints_and_is_safe_in_a_requeue(out, flags):
    command = f"{flags} --checkpoint-dir out train.py"
    SAVERS[flags](out, 500)
    assert "pass --resume-existing" in Launch(command).refusal
    first = Launch(f"--resume-existing {command}")
    assert first.steps == (500, None)
    SAVERS[flags](out, 600)
    first.end("stopped")
    assert Launch(f"--resume-existing {command}").steps == (600, None)


@pytest.mark.parametrize(
    ("command", "directory"),
    [
        (LIGHTNING, "lightning_logs/version_3/checkpoints"),
        (f"{LIGHTNING} --default_root_dir out", "out/lightning_logs/version_3/checkpoints"),
        (f"{LIGHTNING} fit --config job.yaml", "runs/lightning_logs/version_0/checkpoints"),
        ("--profile huggingface train.py", "trainer_output"),
        ("--profile huggingface train.py --config job.yaml", "out"),
        ("--profile huggingface --checkpoint-dir wrong train.py --output_dir out", "out"),
    ],
)
def test_earlier_checkpoints_are_found_before_the_launch(tmp_path, command, directory):
    save(tmp_path / "job.yaml", "output_dir: out\ntrainer:\n  default_root_dir: runs\n")
    (save_lightning if "lightning" in command else save_hugging_face)(tmp_path / directory, 500)
    assert f"{tmp_path / directory}/" in Launch(command).refusal


@pytest.mark.parametrize(
    ("command", "earlier", "directory", "root", "advice"),
    [
        (HF, "out/a", "out/a", "", "out/a"),
        (LIGHTNING, "ckpts", "ckpts", "", "ckpts"),
        (LIGHTNING, "tb/x/version_0/checkpoints", "tb/x/version_1/checkpoints", "tb/x", "tb/x"),
        (LIGHTNING, "wb/x/k3f9/checkpoints", "wb/x/a81c/checkpoints", "wb/x", "wb"),
    ],
)
def test_earlier_checkpoints_where_the_trainer_really_saves_end_the_job(
    tmp_path, command, earlier, directory, root, advice
):
    (save_hugging_face if command == HF else save_lightning)(tmp_path / earlier, 500)
    place = {"directory": tmp_path / directory, "versions_root": root and tmp_path / root}
    flags = f"--checkpoint-dir {tmp_path / advice} --resume-existing"
    for _ in range(2):  # the snapshot of the refused run must not let the next one pass
        job = Launch(command)
        assert job.steps == (None, None)
        assert flags in job.trains(**place).refusal
        job.saves_snapshot(2).end("failed")
    assert Launch(f"{flags} {command}").end("stopped").steps == (500, None)


@pytest.mark.parametrize(("flags", "start_step"), [("--fresh", 0), ("", 500)])
def test_the_trainers_real_directory_is_followed(tmp_path, flags, start_step):
    save_hugging_face(real := tmp_path / "real", 900)
    job = Launch(f"{flags} {HF}").trains(real, start_step)
    assert (job.steps, f"saves in {real}" in job.result.notices[0]) == ((None, None), True)
    save_hugging_face(real, 510)
    job.end("stopped")
    assert Launch(f"{flags} {HF}").result.newest.path == f"{real}/checkpoint-510"


def test_another_jobs_version_is_not_followed(tmp_path):
    root = tmp_path / "tb"
    job = Launch(LIGHTNING).trains(root / "version_0/checkpoints", versions_root=root)
    save_lightning(root / "version_0/checkpoints", 10)
    save_lightning(root / "version_1/checkpoints", 99)
    assert job.restart().steps == (10, None)
    job.trains(root / "version_2/checkpoints", 10, root)
    save_lightning(root / "version_2/checkpoints", 20)
    assert job.restart().steps == (20, None)


def test_the_named_directory_wins_over_that_of_an_earlier_stage(out, tmp_path):
    job = Launch(HF).trains(first_stage := tmp_path / "first")
    save_hugging_face(first_stage, 900)
    save_hugging_face(out, 10)
    assert job.restart().steps == (10, None)
    save_hugging_face(first_stage, 5)
    assert job.trains(first_stage).steps == (10, None)


def test_scripts_that_share_the_default_directory_do_not_continue_each_other(tmp_path):
    first = Launch(LIGHTNING).trains(tmp_path / "a")
    save_lightning(tmp_path / "a", 10)
    first.end("stopped")
    edited = Launch(LIGHTNING).trains(tmp_path / "b", start_step=10)
    assert f"the trainer now saves in {tmp_path / 'b'}" in edited.refusal
    edited.end("failed")
    second = Launch(LIGHTNING)
    assert second.steps == (None, None)
    save_lightning(tmp_path / "lightning_logs/version_0/checkpoints", 10)
    second.end("stopped")
    assert "is from before this run" in Launch("--profile lightning other.py").refusal


@pytest.mark.parametrize(("start_step", "is_refused"), [(0, True), (500, False)])
def test_a_script_that_ignores_its_own_resume_flag_is_stopped(out, start_step, is_refused):
    save_hugging_face(out, 500)
    job = Launch(f"{HF} --resume_from_checkpoint true").trains(start_step=start_step)
    assert ("has started from step 0 beside" in (job.refusal or "")) == is_refused


def test_a_rejected_flag_is_remembered_until_the_arguments_change(out):
    job = Launch(HF)
    assert not job.launch.may_omit_flags
    save_hugging_face(out, 10)
    assert job.trains().restart().launch.may_omit_flags
    job.restart(omits_flags=True).trains(start_step=10, omits_flags=True).end("stopped")
    assert Launch(HF).end("stopped").launch.omits_flags
    assert not Launch(f"{HF} --lr 2").end("stopped").launch.omits_flags
    assert not Launch(f"--resume-add '--load ${{checkpoint}}' {HF}").launch.may_omit_flags


def test_only_a_directory_that_has_nothing_but_snapshots_is_emptied_on_request(out):
    job = Launch(HF).saves_snapshot(7).trains().restart()
    assert job.launch.has_only_snapshots
    save(log := out / "train.log", "")
    assert job.restart(needs_empty_directory=True).steps == (None, 7)
    log.unlink()
    assert job.restart(needs_empty_directory=True).steps == (None, None)
    assert (list(out.iterdir()), job.launch.has_only_snapshots) == ([], False)


@pytest.mark.parametrize(("earlier", "start_step", "waits"), [(1, 0, 1), (1, 9, 0), (0, 0, 0)])
def test_a_trainer_does_not_save_before_the_check(out, monkeypatch, earlier, start_step, waits):
    (out / ("checkpoint-9" if earlier else "logs")).mkdir(parents=True)
    monkeypatch.setattr(session, "time", SimpleNamespace(sleep=(sleeps := []).append))
    monkeypatch.setattr(session.TrainerSession, "_has_any_started", False)
    trainer = session.TrainerSession({}, str(out))
    trainer._profile = ProfileSettings("huggingface", "elsewhere", "")
    for _ in range(2):  # a later training call is not checked
        trainer._wait_for_directory_check(start_step)
    assert len(sleeps) == waits
