"""Scenarios of membership changes and leader elections, in the simulator."""

import pytest

from elasticd.agent.core import events
from elasticd.agent.core.model.cluster_state import PersistentState
from elasticd.agent.core.model.goodput import after_agent_restart
from elasticd.agent.runtime.ipc.worker_messages import StepCompleted
from tests.simulation.jobs import form, generation, logged, node_ranks
from tests.simulation.world import BACKEND, LOST_PEER

pytestmark = pytest.mark.parametrize("backend", ["c10d", "etcd"])


def test_joiners_who_come_close_together_cost_one_restart(backend):
    world, _ = form(backend, 2, (2, 8))
    for number in range(4):
        world.add(f"late{number}").start()
        world.run(1.5)
    world.run(10)
    assert (generation(world), len(node_ranks(world))) == (2, 6)


def test_a_node_that_flaps_waits_longer_each_time(backend):
    world, machines = form(backend, 4, (3, 4))
    waits_s = []
    for _ in range(4):
        machines[3].die()
        world.run(2)
        machines[3].start()
        began = world.now
        assert world.run(100, lambda: [len(group) for group in world.training()] == [4])
        waits_s.append(round(world.now - began, -1))
    assert waits_s == [0, 10, 20, 40]


def test_only_allowed_sizes_train(backend):
    world, machines = form(backend, 5, (2, 8), node_sizes=(2, 4, 8))
    sizes = [len(node_ranks(world))]
    for machine in machines[:2]:
        machine.die()
        world.run(10)
        sizes.append(len(node_ranks(world)))
    assert sizes == [4, 4, 2]


def test_survivors_keep_their_ranks_when_the_job_shrinks(backend):
    world, _ = form(backend, 4, (2, 4))
    before = node_ranks(world)
    by_rank = sorted(before, key=before.get)
    world.machines[by_rank[1]].die()
    world.run(5)
    assert node_ranks(world) == {by_rank[0]: 0, by_rank[3]: 1, by_rank[2]: 2}


def test_a_spare_stays_a_spare_through_many_crashes(backend):
    world, machines = form(backend, 3, (2, 2))
    world.max_delay_s, before = 0.3, node_ranks(world)
    for crash in range(20):
        world.rng.choice(world.training()[0]).end_workers(1)
        assert world.run(60, lambda crash=crash: generation(world) == crash + 2)
        world.run(2)
        assert node_ranks(world) == before
    assert all(machine.node and len(logged(machine, "incident")) == 20 for machine in machines)


def test_of_two_equal_halves_one_trains(backend):
    world, machines = form(backend, 4, (2, 4))
    world.sides = dict.fromkeys(machines[2:], "far")
    world.run(60)
    assert set(node_ranks(world)) == {"n0", "n1"}
    world.sides = {}
    world.run(30)
    assert len(node_ranks(world)) == 4


def test_a_job_that_loses_its_backend_trains_on(backend):
    world, machines = form(backend, 3, (2, 3))
    world.sides = {BACKEND: "far"}
    for machine in machines:
        machine.hosted_backend = None
    world.run(300)
    assert (generation(world), logged(machines[1], "incident")) == (1, [])


@pytest.mark.parametrize("nodes", [16, 128])
def test_a_round_costs_a_few_messages_a_node_and_a_few_backend_operations(backend, nodes):
    world, machines = form(backend, nodes, (nodes - 1, nodes))
    cost = world.cost_of_losing(machines[-1])
    assert nodes <= cost["messages"] <= 16 * nodes
    assert cost["backend"] <= 10


def test_a_node_that_had_finished_and_dies_as_the_job_restarts_is_lost(backend):
    world, machines = form(backend, 3, (1, 3))
    machines[2].end_workers(0)
    world.run(0.2)
    machines[2].launch = lambda order: setattr(machines[2], "frozen", True)
    machines[2].node.consensus.update_report = lambda *_: None  # its last report stays the last
    machines[1].end_workers(1)
    assert world.run(30, lambda: [len(group) for group in world.training()] == [2])


def test_a_pause_does_not_use_up_the_wait_for_nodes(backend):
    world, machines = form(backend, 3, (3, 3), policy={"join_timeout_s": 60})
    machines[2].die()
    for command in ("pause", "resume"):
        world.run(5)
        machines[0].send_command(command)
        world.run(100 if command == "pause" else 5)
    machines[2].start()
    assert world.run(30, world.training)


def test_a_node_that_has_lost_its_disk_knows_old_incidents_as_history(backend):
    world, machines = form(backend, 3, (2, 3))
    for _ in range(2):
        machines[2].end_workers(1)
        world.run(5)
        is_history = [event.is_history for event in machines[2].journal if event.type == "incident"]
        machines[2].die()
        machines[2].disk, machines[2].journal = PersistentState(), []
        world.run(2)
        machines[2].start()
        world.run(10)
    assert is_history == [True, True, False]  # the first crash, its loss, and the second crash


def test_a_silent_node_costs_detection_time_even_if_one_state_replaces_it(backend):
    world, machines = form(backend, 3, (2, 2))
    world.run(5)
    machines[1].frozen = True
    machines[0].end_workers(1, error_output=LOST_PEER)
    world.run(20)
    assert machines[0].node.consensus_state.goodput.seconds["detection"] > 3


def test_a_restarted_leaders_old_statistics_do_not_replace_a_followers(backend):
    world, (first, second) = form(backend, 2, (2, 2))
    for step in range(1, 41):
        for machine in (first, second):
            for rank in machine.workers.ranks:
                machine.tell(events.WorkerMessage(rank, StepCompleted(step)))
        world.run(1)
        if step == 5:
            written = first.node.consensus_state.goodput
    second.frozen = True  # so that the first node wins the election again
    first.die()
    first.start(after_agent_restart(written))
    world.run(2)
    second.thaw()
    assert world.run(30, world.training)
    state = first.node.consensus_state
    assert state.cluster_state.leader == state.me
    assert state.goodput.seconds["training"] > 35


@pytest.mark.parametrize("away_s", [1, 8, 30])
@pytest.mark.parametrize("keeps_its_disk", [True, False])
def test_a_leader_that_comes_back_to_a_fixed_size_leaves_one_history(
    backend, away_s, keeps_its_disk
):
    for seed in range(10):
        world, (first, second) = form(backend, 2, (2, 2), seed)
        first.die()
        first.disk = first.disk if keeps_its_disk else PersistentState()
        world.run(away_s + world.rng.random())
        first.start()
        assert world.run(30, world.training)
        assert len({cluster_id for cluster_id, _ in world.checker.states}) == 1
        assert logged(first, "incident") == logged(second, "incident") != []


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_every_incident_of_a_mass_loss_reaches_every_survivor(backend, is_cut_off):
    """A node that misses the state with the incidents gets them later."""
    world, machines = form(backend, 4, (2, 4))
    spares = [world.add(f"spare{number}") for number in range(64)]
    for machine in spares:
        machine.start()
    world.run(3)
    world.cut = {(machines[0], machines[1])} if is_cut_off else set()
    # The leader is suspended briefly, so that it learns of all the losses at once.
    machines[0].frozen = True
    for machine in spares:
        machine.die()
    world.run(0.1)
    for machine in spares:
        machine.start()  # c10d needs their votes
    world.run(0.1)
    machines[0].thaw()
    world.run(0.5)
    machines[2].end_workers(1)
    world.run(1)
    world.cut = set()
    world.run(10)
    for machine in machines:
        lost = [
            event["node"] for event in logged(machine, "incident") if event["cause"] == "node_lost"
        ]
        assert sorted(lost) == sorted(spare.name for spare in spares)


def test_a_node_that_is_cut_off_expects_a_soft_quarantine_to_be_lifted(backend):
    world, (leader, other) = form(backend, 2, (1, 1))
    leader.finds("nvlink_down")
    assert world.run(10, lambda: world.training() == [[other]])
    world.sides = {other: "far"}
    world.run(30)
    assert world.training() == [[leader]]


def test_a_late_heartbeat_of_an_earlier_agent_does_not_displace_the_restarted_one(backend):
    world, (leader, _, node) = form(backend, 3, (2, 3))
    heartbeat = node.node.consensus_state.make_heartbeat(world.now)
    node.die(powered=False)
    node.start()
    assert world.run(2, lambda: logged(leader, "incident"))
    leader.tell(events.MessageReceived(heartbeat))
    world.run(10)
    assert [incident["node"] for incident in logged(leader, "incident")] == [node.name]
    assert len(node_ranks(world)) == 3
