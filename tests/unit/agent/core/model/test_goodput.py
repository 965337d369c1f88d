"""Every second of a job is counted in the right category."""

import signal

import pytest

from elasticd.agent.core import events
from elasticd.agent.core.messages import CommandRequest
from elasticd.agent.core.model import goodput
from elasticd.agent.core.model.faults import HealthPolicy
from elasticd.agent.runtime.ipc.worker_messages import (
    BeginPhase,
    CollectiveProgress,
    EndPhase,
    PhaseKind,
    StepCompleted,
    TrainingResumed,
)
from tests.story import Story


def spent(story):
    seconds = story.node.consensus_state.goodput.advanced_to(story.now).seconds
    assert sum(seconds.values()) == pytest.approx(story.now - 1000)
    return {category: round(value, 1) for category, value in seconds.items() if value >= 0.05}


def start(story, importing_s, restoring_s, step):
    story.launch()
    story.wait(importing_s / 2)
    story.sends(0, CollectiveProgress(True))  # as DDP's constructor does
    story.wait(importing_s / 2)
    story.sends(0, BeginPhase(1, "any name", 3600, PhaseKind.RESTORE))
    story.wait(restoring_s)
    story.sends(0, TrainingResumed(step), EndPhase(1))


def train(story, first, last, stall_s=0.0):
    for done, step in enumerate(range(first, last + 1)):
        story.wait(1 + stall_s * bool(done))
        story.all_send(StepCompleted(step, done * stall_s))


def test_a_crash_costs_the_restart_the_restore_and_the_steps_that_are_done_again():
    story = Story()
    start(story, importing_s=4, restoring_s=0, step=0)
    story.wait(2)  # the first step compiles
    train(story, 1, 11, stall_s=0.2)
    story.wait(0.5)
    story.fails()
    start(story, importing_s=2, restoring_s=3, step=8)
    train(story, 9, 15)
    story.wait(0.6)
    assert spent(story) == {
        "training": 15.6,
        "start_up": 6,
        "restart": 2,
        "restore": 3,
        "repeated_steps": 3.5,
        "checkpoint_stall": 2,
    }
    assert story.node.consensus_state.goodput.advanced_to(story.now).ratio == pytest.approx(
        15.6 / 32.1, abs=0.01
    )


def test_a_hang_is_detection_from_the_last_progress_and_a_pause_does_not_count():
    story = Story(health=HealthPolicy())
    start(story, importing_s=2, restoring_s=0, step=0)
    train(story, 1, 8)
    story.inspect = lambda rank: [
        events.WorkerSampled(rank, 0, is_stopped=rank == 1),
        *[events.WorkerProbed(0, True, "job.py:1")] * (rank == 0),
    ]
    hung_at = story.now
    story.wait(100, until=lambda: story.logged("incident"))
    detection_s, story.inspect = story.now - hung_at, lambda rank: []
    assert story.logged("incident")[0]["cause"] == "hang"
    story.tell(events.MessageReceived(CommandRequest(story.node.policy.me, "pause", "a")))
    for rank in story.ranks:
        story.exits(rank, -9)
    story.wait(1000)
    found = spent(story)
    assert found.pop("detection") + found.pop("repeated_steps", 0) == pytest.approx(
        detection_s, abs=0.1
    )
    assert found == {"training": 8, "start_up": 2, "paused": 1000}
    assert story.node.consensus_state.goodput.ratio == pytest.approx(
        8 / (10 + detection_s), abs=0.01
    )


@pytest.mark.parametrize(("communicates", "start_up"), [(True, {"start_up": 4}), (False, {})])
def test_without_steps_the_time_is_known_but_the_goodput_is_not(communicates, start_up):
    story = Story()
    story.launch()
    story.wait(4)
    if communicates:
        story.sends(0, CollectiveProgress(True))
    story.wait(96)
    assert spent(story) == {"training": 100 - sum(start_up.values()), **start_up}
    assert story.node.consensus_state.goodput.ratio is None


@pytest.mark.parametrize(("stops", "gap"), [(False, "waiting_for_nodes"), (True, "paused")])
def test_the_statistics_go_on_after_the_agent_has_been_away(stops, gap):
    story = Story(workers=1)
    start(story, importing_s=2, restoring_s=0, step=0)
    train(story, 1, 5)
    story.wait(0.5)
    if stops:
        story.tell(events.StopRequested(signal.SIGTERM))
        story.exits(0, -15)
    stats = goodput.after_agent_restart(story.node.consensus_state.goodput.advanced_to(story.now))
    story = Story(
        workers=1, persistent_state=story.persistent_state, now=story.now + 60, goodput=stats
    )
    start(story, importing_s=0, restoring_s=0, step=3)
    train(story, 4, 6)
    story.wait(0.5)
    assert spent(story) == {"training": 7, "start_up": 2, "repeated_steps": 2, gap: 60}
