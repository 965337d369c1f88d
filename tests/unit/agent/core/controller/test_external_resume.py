"""An external trainer, which writes checkpoints in its own format."""

import signal

import pytest

from elasticd.agent.core import events
from elasticd.agent.core.model.external_checkpoints import ScanResult
from elasticd.agent.core.model.job import ExternalCheckpoint, JobState
from elasticd.agent.core.model.snapshots import CheckpointerInfo, SnapshotReport
from elasticd.agent.runtime.ipc.worker_messages import (
    BeginPhase,
    CheckpointSaved,
    EndPhase,
    PhaseKind,
)
from tests.story import Story


def test_its_checkpoints_are_progress_and_the_newest_is_resumed_from():
    story = Story(scans_checkpoints=True)
    for step in range(1, 9):
        story.launch()
        story.scan_result = ScanResult(ExternalCheckpoint(f"step-{step}", step, story.now))
        story.fails()
    story.launch()
    assert [
        start.external_checkpoint and start.external_checkpoint.step for start in story.starts
    ] == [None, *range(1, 9)]


def test_zero_shards_of_another_size_make_it_wait_with_a_deadline():
    story = Story(scans_checkpoints=True)
    story.launch()
    story.scan_result = ScanResult(ExternalCheckpoint("step-1", 1, story.now, world_size=4))
    story.fails()
    story.wait(599)
    assert (story.node.cluster_state.job.state, len(story.starts)) == (JobState.WAITING, 1)
    story.wait(10)
    assert "2 workers, and the ZeRO shards of step-1 need 4" in story.result.reason


def test_nothing_starts_while_its_directory_cannot_be_read():
    story = Story(scans_checkpoints=True)
    story.launch()
    story.scan_result = ScanResult(error="a stale file handle")
    story.fails()
    story.wait(60)
    assert (story.node.cluster_state.job.reason, len(story.starts)) == ("a stale file handle", 1)
    story.scan_result = ScanResult()
    assert story.wait_for_start() <= 2
    story.launched += 1
    story.tell(events.WorkerStarted(0, 1), events.WorkerStarted(1, 2))
    story.scan_result = ScanResult(error="a stale file handle")
    story.fails()
    story.wait(700)
    assert "a stale file handle" in story.result.reason


def test_its_save_for_a_stop_may_take_longer_than_the_shutdown_timeout():
    story = Story(workers=1, stop_grace_s=30)
    story.launch(resume=0, step=1)
    checkpointer = CheckpointerInfo(1, 1, 0, "", None, 1, None, 0, None)
    story.tell(events.SnapshotsChanged(SnapshotReport(checkpointer=checkpointer, is_open=True)))
    story.tell(
        events.StopRequested(signal.SIGUSR1),
        events.WorkerMessage(0, BeginPhase(1, "any name", 600, PhaseKind.SAVE_FOR_STOP)),
    )
    story.wait(200)
    assert story.signals == []
    story.sends(0, EndPhase(1), CheckpointSaved(2))
    story.tell(
        events.SnapshotsChanged(
            SnapshotReport(checkpointer=checkpointer, is_open=True, is_ready_to_stop=True)
        )
    )
    story.tell(events.SnapshotsChanged(SnapshotReport(checkpointer=checkpointer)))
    story.exits(0, 75)
    assert (story.signals, story.result.exit_status) == ([signal.SIGUSR1], 75)
    assert story.logged("checkpoint") == [{"step": 2, "directory": None}]


def test_saves_in_another_directory_end_the_job_instead_of_starting_from_zero():
    story = Story(scans_checkpoints=True)
    story.launch(resume=0, step=5)
    story.sends(0, CheckpointSaved(5))
    story.fails()
    assert "not where elasticd looks" in story.result.reason


def test_each_start_says_which_checkpoint_it_was_given():
    story = Story(scans_checkpoints=True)
    story.launch()
    story.scan_result = ScanResult(ExternalCheckpoint("step-7", 7, story.now))
    story.fails()
    story.launch()
    story.scan_result = ScanResult(ExternalCheckpoint("step-9", 9, story.now))
    story.wait(10)
    given = [{"path": None, "step": None}, {"path": "step-7", "step": 7}]
    assert story.logged("checkpoint_given") == given


@pytest.mark.parametrize(("step", "goes_on"), [(1, False), (8, True)])
def test_a_script_that_ignores_its_checkpoint_is_stopped_before_it_saves(step, goes_on):
    story = Story(scans_checkpoints=True)
    story.scan_result = ScanResult(ExternalCheckpoint("step-7", 7, story.now))
    story.launch()
    story.fails()
    story.launch(resume=0, step=step)
    story.wait(5)
    job = story.node.cluster_state.job
    assert job.live == goes_on
    assert goes_on or "was given step-7, of step 7, but has started from step 0" in job.reason


def test_a_refusal_ends_a_running_job():
    story = Story(scans_checkpoints=True)
    story.launch()
    story.scan_result = ScanResult(refusal_reason="it did not resume")
    story.wait(5)
    assert (story.node.cluster_state.job.reason, story.signals[0]) == (
        "it did not resume",
        signal.SIGTERM,
    )
