import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elasticd.agent.core import events
from elasticd.agent.core.actions import SignalWorkers
from elasticd.agent.core.model.job import JobState
from elasticd.agent.core.model.snapshots import SnapshotReport
from elasticd.agent.core.supervisor.worker_group import KILL_TIMEOUT_S
from elasticd.agent.runtime.ipc.worker_messages import StepCompleted
from tests.story import LOST_PEER, Story


def test_the_next_generation_waits_until_the_last_is_gone():
    story = Story(max_restarts=1)
    story.launch()
    story.exits(0, -9)
    story.tell(events.WorkerExited(1, story.now, -15))
    assert len(story.starts) == 1
    story.tell(events.WorkerReaped(1))
    assert [start.generation for start in story.starts] == [1, 2]


def test_a_worker_that_survives_sigkill_costs_the_node_and_ends_the_job():
    story = Story(max_restarts=1, restart_grace_s=3)
    story.launch()
    story.exits(0, 1)
    story.wait(3)
    assert story.signals == [signal.SIGTERM, signal.SIGKILL]
    story.wait(KILL_TIMEOUT_S)
    last = story.logged("incident")[-1]
    assert (last["cause"], last["ranks"], last["action"]) == ("node_fault", [0, 1], "quarantine")
    assert "processes of rank 1 survived" in last["evidence"]
    assert (story.result.exit_status, len(story.starts)) == (1, 1)


def test_a_stop_passes_its_signal_on_and_blames_nobody():
    story = Story(stop_grace_s=60)
    story.launch()
    story.tell(events.StopRequested(signal.SIGUSR1))
    story.wait(59)
    story.fails(code=1)
    assert story.signals == [signal.SIGUSR1]
    assert (story.result.exit_status, story.logged("incident")) == (75, [])


def test_a_second_ctrl_c_kills_but_one_that_a_wrapper_forwards_does_not():
    story = Story()
    story.launch()
    story.tell(events.StopRequested(signal.SIGINT), events.StopRequested(signal.SIGINT))
    assert story.signals == [signal.SIGINT]
    story.wait(0.3)
    story.tell(events.StopRequested(signal.SIGINT))
    assert story.signals == [signal.SIGINT, signal.SIGKILL]


def test_a_stop_during_the_backoff_starts_nothing_more():
    story = Story(max_restarts=9)
    for _ in range(2):
        story.launch()
        story.fails()
    story.tell(events.StopRequested(signal.SIGTERM))
    assert (story.result.state, len(story.starts)) == (JobState.STOPPED, 2)


MOVES = ("raise", "victim", "kill", "finish", "stop", "step", "wait")


@given(st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 2)), max_size=40))
def test_generations_never_overlap_and_a_stop_always_ends_the_job(moves):
    story = Story(workers=3, max_restarts=5)
    alive, launched = set(), 0
    for move, rank in moves:
        if len(story.starts) > launched:
            assert not alive
            alive, launched = set(story.ranks), launched + 1
            story.launch()
        if move == "wait":
            story.wait(4)
        elif move == "stop":
            story.tell(events.StopRequested(signal.SIGTERM))
        elif rank not in alive:
            continue
        elif move == "step":
            story.sends(rank, StepCompleted(1))
        elif move in ("raise", "victim"):
            story.raises(rank, LOST_PEER if move == "victim" else "ValueError")
        else:
            alive.remove(rank)
            story.exits(rank, -9 if move == "kill" else 0)
    story.tell(events.StopRequested(signal.SIGTERM))
    story.wait(1000)
    assert len(story.logged("job_ended")) == 1
    crashes = [i for i in story.logged("incident") if i["cause"] == "crash"]
    assert len(crashes) <= len(story.starts) <= 6


@pytest.mark.parametrize("resume", [None, 5])
def test_a_signal_before_the_first_step_waits_for_the_step_barrier(resume):
    """Another node may have reported that step already, and the ranks can then save the next."""
    story = Story(stop_grace_s=60)
    story.launch(resume=resume)
    story.tell(events.SnapshotsChanged(SnapshotReport(is_open=True)))
    first = story.node.step(events.StopRequested(signal.SIGUSR1), story.now)
    assert not any(isinstance(action, SignalWorkers) for action in first)
