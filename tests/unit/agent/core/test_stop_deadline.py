"""A node's own waits end before its platform kills it."""

import signal

import pytest

from elasticd.agent.core import events
from elasticd.agent.core.model.snapshots import CheckpointerInfo, SnapshotReport
from elasticd.agent.runtime.ipc.worker_messages import (
    BeginPhase,
    CheckpointSaved,
    EndPhase,
    PhaseKind,
)
from tests.story import Story
from tests.unit.agent.core.controller.test_final_save import CheckpointedJob


def stop(story, grace_period_s):
    deadline = events.StopDeadline.create(story.now, grace_period_s)
    story.tell(events.StopRequested(signal.SIGTERM), deadline)


def external_trainer():
    story = Story(workers=1)
    story.launch(resume=10, step=30)
    checkpointer = CheckpointerInfo(1, 1, 0, "", None, 0, None, 10, None)
    story.tell(events.SnapshotsChanged(SnapshotReport(checkpointer=checkpointer, is_open=True)))
    return story


def test_a_plain_script_has_nearly_all_of_the_grace_period_to_exit():
    story = Story(stop_grace_s=60)
    story.launch()
    stop(story, 20)
    story.wait(19.2)
    assert story.signals == [signal.SIGTERM]
    story.wait(0.4)  # the workers do not even die of SIGKILL
    assert story.signals == [signal.SIGTERM, signal.SIGKILL]
    assert (story.result.exit_status, len(story.logged("job_ended"))) == (75, 1)


def test_a_long_grace_period_does_not_extend_the_shutdown_timeout_of_a_plain_script():
    story = Story(stop_grace_s=5)
    story.launch()
    stop(story, 600)
    story.wait(5)
    assert story.signals == [signal.SIGTERM, signal.SIGKILL]


def test_the_wait_for_an_operator_ends_at_the_deadline():
    job = CheckpointedJob("disk full", "no room")
    job.worker_exits(0)
    job.serve(60)
    stop(job, 30)
    job.serve(29.5)
    assert (job.result.exit_status, job.result.lost_steps) == (1, 20)
    assert job.result.reason.endswith("steps 11 to 30 were lost; disk full")


def test_a_finished_job_whose_last_save_is_cut_short_can_be_resumed():
    job = CheckpointedJob()
    job.worker_exits(0)
    stop(job, 30)
    job.wait(29.5)
    assert (job.result.exit_status, job.result.lost_steps) == (75, 20)


def test_a_deadline_ends_the_wait_of_a_stop_command_for_a_slow_step():
    job = CheckpointedJob(snapshot_step=20)
    job.command("stop")
    job.serve(100)
    stop(job, 30)
    job.serve(29.5)
    assert (job.result.exit_status, job.result.lost_steps) == (75, 10)


def test_an_external_save_may_use_all_the_time_and_its_loss_is_named():
    story = external_trainer()
    stop(story, 100)
    story.sends(0, BeginPhase(1, "saving", 600, PhaseKind.SAVE_FOR_STOP))
    story.wait(99.2)
    assert story.signals == []
    story.wait(0.4)
    assert (story.result.exit_status, story.result.last_step) == (75, 30)
    assert "to 30 were lost" in story.result.reason


@pytest.mark.parametrize(("is_saving", "halt_after_s"), [(False, 19.25), (True, 28)])
def test_an_external_save_needs_half_the_time_of_the_last_one(is_saving, halt_after_s):
    story = external_trainer()
    story.sends(0, BeginPhase(1, "saving", 600, PhaseKind.STORAGE))
    story.wait(20)
    story.sends(0, EndPhase(1), CheckpointSaved(20))
    if is_saving:  # a periodic save, which an early halt would kill
        story.sends(0, BeginPhase(2, "saving", 600, PhaseKind.STORAGE))
    began = story.now
    stop(story, 30)
    story.wait(30, until=lambda: story.signals)
    assert story.now - began == pytest.approx(halt_after_s)
