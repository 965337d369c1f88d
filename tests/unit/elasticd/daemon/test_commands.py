"""Operator commands on their way from the daemon to a real core, over a connection that fails."""

import asyncio

import pytest

from elasticd.agent.core.events import MessageReceived
from elasticd.agent.core.messages import CommandRequest
from elasticd.agent.core.model import replace
from elasticd.agent.view import make_view
from elasticd.daemon import commands
from tests.story import Story


class LossyAgent:
    """Drops the first `losses` requests, and calls `on_loss` with the story after each."""

    def __init__(self, losses, on_loss=lambda story: None):
        self.story, self.losses, self.on_loss = Story(), losses, on_loss
        self.story.launch()
        self.last_request = None

    def view(self):
        return make_view(self.story.node, self.story.now)

    def emit(self, request):
        self.last_request = request
        self.losses -= 1
        if self.losses < 0:
            self.story.tell(request)
        else:
            self.on_loss(self.story)

    def execute(self, command):
        return asyncio.run(commands.execute_command(self, command, {"force": True}))


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(commands, "_RESEND_INTERVAL_S", 0)


def test_a_command_is_resent_until_it_is_acknowledged_and_applied_only_once():
    agent = LossyAgent(losses=2)
    assert agent.execute("pause") == {"order": "pause", "node": "a", "generation": 1}
    assert agent.view().cluster_state.job.paused
    late_copy = agent.last_request
    agent.execute("resume")
    agent.story.tell(late_copy)
    assert not agent.view().cluster_state.job.paused


def test_a_command_that_is_never_acknowledged_is_an_error(monkeypatch):
    monkeypatch.setattr(commands, "_ACKNOWLEDGE_TIMEOUT_S", 0.05)
    with pytest.raises(commands.CommandRejected, match=r"not confirmed.*leader has not answered"):
        LossyAgent(losses=10**9).execute("pause")


def succeed(story):
    for rank in story.ranks:
        story.exits(rank, 0)
    story.wait(60)


def stop_by_another_command(story):
    story.tell(MessageReceived(CommandRequest(story.node.policy.me, "stop", "a", "a test")))
    for rank in story.ranks:
        story.exits(rank, -15)
    story.wait(60)


@pytest.mark.parametrize(
    ("command", "end_job", "state"),
    [("stop", succeed, "succeeded"), ("pause", stop_by_another_command, "stopped")],
)
def test_a_command_that_arrives_after_the_jobs_end_is_an_error(command, end_job, state):
    with pytest.raises(commands.CommandRejected, match=f"the job {state} before the command"):
        LossyAgent(losses=1, on_loss=end_job).execute(command)


def test_a_stop_succeeds_if_another_stop_came_first():
    agent = LossyAgent(losses=1, on_loss=stop_by_another_command)
    assert agent.execute("stop")["order"] == "stop"
    assert not agent.view().cluster_state.job.applied_command_ids


def test_a_node_that_has_just_left_is_not_reported_as_quarantined():
    agent = LossyAgent(losses=0)
    agent.execute("quarantine")
    request = replace(agent.last_request.message, node="gone", id="late")
    with pytest.raises(commands.CommandRejected, match="node gone has left the job"):
        asyncio.run(commands._send_until_acknowledged(agent, request))
