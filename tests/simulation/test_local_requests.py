"""Reloads and stop requests that reach one node of a simulated job."""

import signal

from elasticd.agent.core import events
from elasticd.agent.core.messages import CommandRequest
from elasticd.agent.core.model.faults import FaultAction, HealthPolicy
from elasticd.agent.core.model.snapshots import CheckpointerInfo, SnapshotReport
from elasticd.agent.runtime.ipc.worker_messages import BusyShareSample, StepCompleted
from elasticd.agent.view import make_view
from tests.simulation.jobs import form, generation, logged


def view(machine):
    return make_view(machine.node, machine.world.now + machine.skew)


def test_a_reloaded_policy_applies_only_on_the_node_that_reloads_and_restarts_nothing():
    world, (first, second) = form("etcd", 2, (1, 2))
    policy = HealthPolicy(action_overrides={"gpu_lost": FaultAction.IGNORE})
    first.tell(events.HealthPolicyChanged(policy))
    first.finds("gpu_lost")
    world.run(5)
    assert (generation(world), logged(first, "incident")) == (1, [])
    second.finds("gpu_lost")
    world.run(5)
    assert [incident["node"] for incident in logged(first, "incident")] == [second.name]


def test_the_leader_applies_a_reloaded_policy_to_its_own_decisions():
    world, (leader, slow, _) = form("etcd", 3, (2, 2))
    leader.tell(events.HealthPolicyChanged(HealthPolicy(stragglers="replace")))
    for _ in range(20):
        for machine, busy_share in ((leader, 0.6), (slow, 0.99)):
            sample = BusyShareSample(busy_share, 0, ["0"])
            machine.tell(events.WorkerMessage(machine.workers.ranks[0], sample))
        world.run(1)
    incident = logged(leader, "incident")[0]
    assert (incident["node"], incident["action"]) == (slow.name, "quarantine")


def test_only_a_signal_counts_as_the_signal_that_made_a_node_leave():
    world, (first, second, _) = form("etcd", 3, (1, 3))
    drain = CommandRequest(second.node.policy.me, "drain", second.name, "stopped by SIGUSR1")
    second.tell(events.MessageReceived(drain))
    assert world.run(5, lambda: view(second).leave_result)
    assert view(second).leave_signal is None
    first.tell(events.StopRequested(signal.SIGUSR1))
    assert view(first).leave_signal == signal.SIGUSR1


def report_checkpointers(machines, **fields):
    checkpointer = CheckpointerInfo(1, 1, 0, "", None, 1, None, 0, None)
    for machine in machines:
        report = SnapshotReport(checkpointer=checkpointer, is_open=True, **fields)
        machine.tell(events.SnapshotsChanged(report))


def test_the_leader_decides_on_a_signal_that_comes_before_a_nodes_first_step():
    world, machines = form("etcd", 2, (1, 2), policy={"stop_grace_s": 60})
    leader, follower = machines
    report_checkpointers(machines)
    leader.tell(events.WorkerMessage(leader.workers.ranks[0], StepCompleted(1)))
    world.run(1)
    assert not follower.node.supervisor.group.has_stepped

    follower.tell(events.StopRequested(signal.SIGUSR1))
    world.run(5)
    assert view(follower).has_running_workers
    assert view(follower).cluster_state.job.graceful_stop_reason

    report_checkpointers(machines, is_ready_to_stop=True)
    assert world.run(5, lambda: not view(follower).has_running_workers)
    assert follower.node.supervisor.group.stop_signal == signal.SIGUSR1
