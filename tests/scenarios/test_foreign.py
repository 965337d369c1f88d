"""A trainer that has its own checkpoints."""

import signal

from elasticd.agent.core import events
from elasticd.agent.core.record import JobState, Resume
from elasticd.agent.core.scout import Survey
from elasticd.agent.core.stock import Series, Stock
from tests.scenarios.story import Story


def test_its_checkpoints_are_progress_and_the_newest_is_resumed_from():
    story = Story(surveys=True)
    for step in range(1, 9):
        story.launch()
        story.survey = Survey(Resume(f"step-{step}", step, story.now))
        story.fails()
    story.launch()
    assert [start.resume and start.resume.step for start in story.starts] == [None, *range(1, 9)]


def test_zero_shards_of_another_size_make_it_wait_with_a_deadline():
    story = Story(surveys=True)
    story.launch()
    story.survey = Survey(Resume("step-1", 1, story.now, world_size=4))
    story.fails()
    story.wait(599)
    assert (story.node.record.job.state, len(story.starts)) == (JobState.WAITING, 1)
    story.wait(10)
    assert "2 workers, and the ZeRO shards of step-1 need 4" in story.verdict.reason


def test_nothing_starts_while_its_folder_cannot_be_read():
    story = Story(surveys=True)
    story.launch()
    story.survey = Survey(error="a stale file handle")
    story.fails()
    story.wait(60)
    assert (story.node.record.job.reason, len(story.starts)) == ("a stale file handle", 1)
    story.survey = Survey()
    assert story.pause() <= 2
    story.launched += 1
    story.tell(events.WorkerStarted(0, 1), events.WorkerStarted(1, 2))
    story.survey = Survey(error="a stale file handle")
    story.fails()
    story.wait(700)
    assert "a stale file handle" in story.verdict.reason


def test_its_save_for_a_stop_may_take_longer_than_the_way_there():
    story = Story(workers=1, stop_grace_s=30)
    story.launch(resume=0, step=1)
    series = Series(1, 1, 0, "", None, 1, None, 0, None)
    story.tell(events.Stocked(Stock(series=series, is_open=True)))
    story.tell(
        events.StopRequested(signal.SIGUSR1), events.PhaseBegan(0, 1, "saving for a stop", 600)
    )
    story.wait(200)
    assert story.signals == []
    story.tell(events.PhaseEnded(0, 1), events.WorkerSaved(0, 2))
    story.tell(events.Stocked(Stock(series=series, is_open=True, is_parked=True)))
    story.tell(events.Stocked(Stock(series=series)))
    story.exits(0, 75)
    assert (story.signals, story.verdict.exit_status) == ([signal.SIGUSR1], 75)
    assert story.records("checkpoint") == [{"step": 2, "directory": None}]


def test_saves_that_lie_elsewhere_are_no_reason_to_start_from_zero():
    story = Story(surveys=True)
    story.launch(resume=0, step=5)
    story.tell(events.WorkerSaved(0, 5))
    story.fails()
    assert "not where elasticd looks" in story.verdict.reason
