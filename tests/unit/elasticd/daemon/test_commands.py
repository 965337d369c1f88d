"""Operator commands on their way from the daemon to a real core, over a connection that fails."""

import asyncio

import pytest

from elasticd.agent.view import make_view
from elasticd.daemon import commands
from tests.story import Story


class LossyAgent:
    """Drops the first `losses` requests."""

    def __init__(self, losses):
        self.story, self.losses = Story(), losses
        self.story.launch()
        self.last_request = None

    def view(self):
        return make_view(self.story.node, self.story.now)

    def emit(self, request):
        self.last_request = request
        self.losses -= 1
        if self.losses < 0:
            self.story.tell(request)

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
