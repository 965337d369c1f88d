"""What an operator can type and sees about machines, from the daemon to a simulated job."""

import asyncio

import pytest

from elasticd.agent.view import make_view
from elasticd.ctl.views.incident import explain_job
from elasticd.ctl.views.status_table import print_status
from elasticd.daemon import commands
from elasticd.daemon.status import build_status
from elasticd.state.event_text import format_event
from tests.simulation.jobs import form, node_ranks
from tests.simulation.test_failure_domains import delete


class SimulatedAgent:
    def __init__(self, on):
        self.world, self.pods = form("etcd", 4, (2, 4), on=on)

    def view(self):
        return make_view(self.pods[0].node, self.world.now + self.pods[0].skew)

    def emit(self, event):
        self.pods[0].tell(event)
        self.world.run(5)

    def execute(self, command, node=None, **options):
        options = {"node": node, "force": True, **options}
        return asyncio.run(commands.execute_command(self, command, options))

    def status(self):
        return build_status("job", self.view(), {})

    def entries(self):
        return [event.to_entry() for event in self.pods[0].journal]


@pytest.mark.parametrize(
    ("name", "options", "machine", "left"),
    [
        ("n2", {}, "B", {"n0", "n1", "n3"}),
        ("B", {}, "B", {"n0", "n1"}),
        (None, {"machine": True}, "A", {"n2", "n3"}),
        ("C", {"machine": True}, "C", {"n0", "n1", "n2", "n3"}),
    ],
)
def test_quarantine_and_release_take_a_node_or_a_machine(name, options, machine, left):
    agent = SimulatedAgent("AABB")
    agent.execute("quarantine", name, reason="fans", **options)
    assert set(node_ranks(agent.world)) == left
    listed = {"name": machine, "reason": "fans", "soft": False}
    assert agent.status()["quarantined_machines"] == [listed]
    assert agent.execute("release", name)["machine"] == machine
    assert (len(node_ranks(agent.world)), agent.status()["quarantined_machines"]) == (4, [])


@pytest.mark.parametrize(
    ("on", "command", "name", "options", "error"),
    [
        ("AABB", "quarantine", "C", {}, "no node or machine C: .*\n.*add --machine"),
        ("AABB", "quarantine", "n2", {"machine": True}, "n2 is a node: its machine is B"),
        ("AABB", "release", "n2", {}, "machine B is not quarantined"),
        ("AABB", "drain", "B", {}, "the job has no node B"),
        (None, "quarantine", "C", {"machine": True}, "no node of this job has a --failure-domain"),
    ],
)
def test_a_wrong_name_is_refused(on, command, name, options, error):
    with pytest.raises(commands.CommandRejected, match=error):
        SimulatedAgent(on).execute(command, name, **options)


def test_the_machine_of_a_pod_that_is_gone_is_shown_and_released_by_the_pods_name(capsys):
    agent = SimulatedAgent(["gpu16", "gpu16", "gpu16", "gpu17"])
    agent.pods[3].finds("gpu_lost")
    agent.world.run(2)
    delete(agent.world, agent.pods[3])
    print_status(agent.status())
    text = capsys.readouterr().out
    assert "gpu17 is quarantined: gpu_lost" in text and "MACHINE" in text and "gpu16" in text
    document, lines = explain_job(agent.entries(), is_live=True)
    assert document["machine"] == "gpu17" and "on node n3 on machine gpu17" in "".join(lines)
    agent.execute("release", "n3")
    events = "\n".join(map(format_event, agent.entries()))
    for line in ("on n3 (machine gpu17): ", "n3 (machine gpu17) has left", "gpu17 is released"):
        assert line in events
