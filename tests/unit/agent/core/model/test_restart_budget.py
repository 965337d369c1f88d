import pytest

from elasticd.agent.core import events
from elasticd.agent.core.model.job import JobState
from elasticd.agent.core.model.restart_budget import DAY_S, MAX_BACKOFF_S
from elasticd.agent.core.model.snapshots import SnapshotReport
from elasticd.agent.runtime.ipc.worker_messages import CollectiveProgress, FunctionEntered
from tests.story import Story


def fail(story, times, **launch):
    for _ in range(times):
        assert story.result is None
        story.launch(**launch)
        story.fails()


def test_three_failures_without_progress_end_the_job():
    story = Story()
    fail(story, 3, resume=40, step=45)
    assert story.result.exit_status == 1
    assert "3 failures in a row without getting past step 40" in story.result.reason
    assert [i["action"] for i in story.logged("incident")] == ["restart", "restart", "fail"]


def test_a_job_that_makes_progress_restarts_at_once_for_ever():
    story = Story()
    for step in range(0, 500, 10):
        fail(story, 1, resume=step, step=step + 1)
        assert story.wait_for_start() == 0
    assert len(story.starts) == 51


def test_a_checkpoint_counts_as_progress_before_anyone_has_resumed_from_it():
    story = Story()
    fail(story, 2, resume=0)
    story.launch(resume=0, step=10)
    story.saves(10, resumed_from=0)
    story.fails()
    fail(story, 3, resume=10)
    assert story.result.state is JobState.FAILED


def test_checkpoints_that_never_restore_are_not_progress_twice():
    story = Story()
    for _ in range(4):
        assert story.result is None
        story.launch(resume=10, step=20)
        story.saves(20, resumed_from=10)
        story.fails()
    assert story.result.state is JobState.FAILED


def test_a_script_with_no_known_way_to_resume_is_not_restarted():
    story = Story()
    fail(story, 1)
    assert (story.result.exit_status, len(story.starts)) == (1, 1)
    assert "not restarted" in story.result.reason and "--max-restarts" in story.result.reason
    assert [incident["action"] for incident in story.logged("incident")] == ["fail"]


def test_a_script_that_cannot_resume_is_not_restarted_after_its_agent_was_killed():
    first = Story()
    first.launch()
    second = Story(persistent_state=first.persistent_state)
    second.wait(10)
    assert (second.result.exit_status, second.starts) == (1, [])


def test_a_crash_during_the_first_restore_is_restarted():
    story = Story()
    story.launch()
    story.tell(
        events.SnapshotsChanged(SnapshotReport(is_open=True)),
        events.SnapshotsChanged(SnapshotReport()),
    )
    story.fails()
    assert (story.result, len(story.starts)) == (None, 2)


def run_two_stages(story, second_directory, resumed_from, saved):
    story.launch(resume=10_000)
    story.saves(10_000, resumed_from=10_000)
    story.saves(saved, resumed_from, second_directory, index=2)
    story.fails()


def test_a_second_stage_makes_progress_in_its_own_steps():
    story = Story()
    for step in range(0, 12_000, 2_000):
        run_two_stages(story, "second", step, step + 2_000)
    assert story.result is None
    for _ in range(3):
        run_two_stages(story, "second", 12_000, 12_000)
    assert "without getting past step 12000" in story.result.reason


def test_a_new_directory_at_each_start_is_no_progress():
    story = Story()
    for attempt in range(3):
        run_two_stages(story, f"attempt-{attempt}", 0, 500)
    assert story.result.state is JobState.FAILED


def test_a_restartable_function_without_steps_gets_three_restarts_a_day():
    story = Story()
    for _ in range(10):
        story.launch()
        story.sends(0, FunctionEntered(10))
        story.now += DAY_S / 3 + 1
        story.fails()
    fail(story, 1)
    assert "4 failures in 24 hours" in story.result.reason


def test_max_restarts_is_a_total_whatever_the_progress():
    story = Story(max_restarts=2)
    for step in (0, 10, 20):
        fail(story, 1, resume=step, step=step + 1)
    assert "--max-restarts 2" in story.result.reason


def test_the_backoff_grows_only_while_restarts_keep_failing():
    story = Story(max_restarts=100)
    delays = []
    for _ in range(8):
        fail(story, 1)
        delays.append(story.wait_for_start())
    assert delays == [0, 0.5, 1, 2, 4, MAX_BACKOFF_S, MAX_BACKOFF_S, MAX_BACKOFF_S]
    story.launch()
    story.sends(0, CollectiveProgress(True))
    story.fails()
    assert story.wait_for_start() == 0


def test_the_budget_outlives_the_agent_but_not_the_run():
    first = Story(max_restarts=2)
    fail(first, 2)
    second = Story(max_restarts=2, persistent_state=first.persistent_state)
    fail(second, 1)
    assert (second.result.state, second.starts[0].run_id) == (
        JobState.FAILED,
        first.starts[0].run_id,
    )
    third = Story(max_restarts=2, persistent_state=second.persistent_state)
    assert third.starts[0].restarts == 0
    assert third.starts[0].generation == second.starts[-1].generation + 1
    fail(third, 2)
    assert third.result is None


def test_a_warm_start_that_fails_in_a_new_way_is_tried_cold_for_free():
    story = Story(max_restarts=1)
    fail(story, 1, resume=0, step=5)
    story.launch(warm=True, resume=0)
    story.fails(location="cuda.py:7")
    assert story.starts[-1].cold_reason == "the warm start failed before its first step"
    story.launch(resume=0)
    story.fails(location="cuda.py:7")
    assert story.result.state is JobState.FAILED


def test_a_failure_that_also_happens_cold_is_not_free():
    story = Story(max_restarts=1)
    for warm in (False, True):
        story.launch(warm=warm)
        story.fails(location="job.py:3")
    assert story.result.state is JobState.FAILED


def test_restarts_stay_cold_after_two_warm_starts_in_a_row_have_failed():
    story = Story(max_restarts=10)
    for _ in range(2):
        fail(story, 1, step=5)
        assert story.starts[-1].cold_reason is None
        story.launch(warm=True)
        story.fails(code=-11)
    fail(story, 1, step=5)
    story.wait(MAX_BACKOFF_S)
    assert "2 warm starts in a row" in story.starts[-1].cold_reason


@pytest.mark.parametrize("is_preload_mismatch", [False, True])
def test_a_preload_mismatch_is_retried_cold_even_after_the_first_step(is_preload_mismatch):
    story = Story(workers=1, max_restarts=0)
    story.launch(warm=True, resume=0, step=5)
    story.tell(events.WorkerRaised(0, story.now, "text", is_preload_mismatch=is_preload_mismatch))
    story.exits(0, 1)
    retries = [bool(start.cold_reason) for start in story.starts[1:]]
    assert retries == ([True] if is_preload_mismatch else [])
