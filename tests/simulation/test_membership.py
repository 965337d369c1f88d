"""Named stories of several nodes, on the simulator."""

import pytest

from elasticd.agent.core.model.cluster_state import PersistentState
from tests.simulation.jobs import form, generation, notes, seats
from tests.simulation.world import LOST_PEER, STORE

pytestmark = pytest.mark.parametrize("store", ["c10d", "etcd"])


def test_joiners_who_come_close_together_cost_one_restart(store):
    world, _ = form(store, 2, (2, 8))
    for number in range(4):
        world.add(f"late{number}").start()
        world.run(1.5)
    world.run(10)
    assert (generation(world), len(seats(world))) == (2, 6)


def test_a_node_that_flaps_has_to_stay_ever_longer(store):
    world, machines = form(store, 4, (3, 4))
    waits_s = []
    for _ in range(4):
        machines[3].die()
        world.run(2)
        machines[3].start()
        began = world.now
        assert world.run(100, lambda: [len(group) for group in world.training()] == [4])
        waits_s.append(round(world.now - began, -1))
    assert waits_s == [0, 10, 20, 40]


def test_only_legal_sizes_train(store):
    world, machines = form(store, 5, (2, 8), node_sizes=(2, 4, 8))
    sizes = [len(seats(world))]
    for machine in machines[:2]:
        machine.die()
        world.run(10)
        sizes.append(len(seats(world)))
    assert sizes == [4, 4, 2]


def test_survivors_keep_their_ranks_when_the_job_shrinks(store):
    world, _ = form(store, 4, (2, 4))
    before = seats(world)
    by_seat = sorted(before, key=before.get)
    world.machines[by_seat[1]].die()
    world.run(5)
    assert seats(world) == {by_seat[0]: 0, by_seat[3]: 1, by_seat[2]: 2}


def test_a_spare_stays_parked_through_many_crashes(store):
    world, machines = form(store, 3, (2, 2))
    world.max_delay_s, before = 0.3, seats(world)
    for crash in range(20):
        world.dice.choice(world.training()[0]).end_workers(1)
        assert world.run(60, lambda crash=crash: generation(world) == crash + 2)
        world.run(2)
        assert seats(world) == before
    assert all(machine.node and len(notes(machine, "incident")) == 20 for machine in machines)


def test_of_two_equal_halves_one_trains(store):
    world, machines = form(store, 4, (2, 4))
    world.sides = dict.fromkeys(machines[2:], "far")
    world.run(60)
    assert set(seats(world)) == {"n0", "n1"}
    world.sides = {}
    world.run(30)
    assert len(seats(world)) == 4


def test_a_job_that_loses_its_store_trains_on(store):
    world, machines = form(store, 3, (2, 3))
    world.sides = {STORE: "far"}
    for machine in machines:
        machine.board = None
    world.run(300)
    assert (generation(world), notes(machines[1], "incident")) == (1, [])


@pytest.mark.parametrize("nodes", [16, 128])
def test_a_round_costs_a_few_messages_a_node_and_a_few_store_operations(store, nodes):
    world, machines = form(store, nodes, (nodes - 1, nodes))
    cost = world.cost_of_losing(machines[-1])
    assert nodes <= cost["messages"] <= 16 * nodes
    assert cost["store"] <= 10


def test_a_node_that_had_finished_and_dies_as_the_job_restarts_is_lost(store):
    world, machines = form(store, 3, (1, 3))
    machines[2].end_workers(0)
    world.run(0.2)
    machines[2].launch = lambda order: setattr(machines[2], "frozen", True)
    machines[2].node.consensus.update_report = lambda *_: None  # its last report stays the last
    machines[1].end_workers(1)
    assert world.run(30, lambda: [len(group) for group in world.training()] == [2])


def test_a_pause_does_not_use_up_the_wait_for_nodes(store):
    world, machines = form(store, 3, (3, 3), policy={"join_timeout_s": 60})
    machines[2].die()
    for verb in ("pause", "resume"):
        world.run(5)
        machines[0].orders(verb)
        world.run(100 if verb == "pause" else 5)
    machines[2].start()
    assert world.run(30, world.training)


def test_a_node_that_has_lost_its_disk_knows_old_incidents_as_history(store):
    world, machines = form(store, 3, (2, 3))
    for _ in range(2):
        machines[2].end_workers(1)
        world.run(5)
        heard = [note.is_history for note in machines[2].journal if note.type == "incident"]
        machines[2].die()
        machines[2].disk, machines[2].journal = PersistentState(), []
        world.run(2)
        machines[2].start()
        world.run(10)
    assert heard == [True, True, False]  # the first crash, its loss, and the second crash


def test_a_silent_node_costs_detection_time_even_if_one_record_replaces_it(store):
    world, machines = form(store, 3, (2, 2))
    world.run(5)
    machines[1].frozen = True
    machines[0].end_workers(1, last_words=LOST_PEER)
    world.run(20)
    assert machines[0].node.consensus_state.goodput.seconds["detection"] > 3


@pytest.mark.parametrize("away_s", [1, 8, 30])
@pytest.mark.parametrize("keeps_its_disk", [True, False])
def test_a_leader_that_comes_back_to_a_fixed_size_leaves_one_history(store, away_s, keeps_its_disk):
    for seed in range(10):
        world, (first, second) = form(store, 2, (2, 2), seed)
        first.die()
        first.disk = first.disk if keeps_its_disk else PersistentState()
        world.run(away_s + world.dice.random())
        first.start()
        assert world.run(30, world.training)
        assert len({lineage for lineage, _ in world.checker.records}) == 1
        assert notes(first, "incident") == notes(second, "incident") != []


@pytest.mark.parametrize("is_deaf", [False, True])
def test_every_incident_of_a_mass_loss_reaches_every_survivor(store, is_deaf):
    """A node that misses the record with the incidents finds them in a later one."""
    world, machines = form(store, 4, (2, 4))
    spares = [world.add(f"spare{number}") for number in range(40)]
    for machine in spares:
        machine.start()
    world.run(3)
    world.cut = {(machines[0], machines[1])} if is_deaf else set()
    # The leader is suspended briefly, so that it hears of all the losses at once.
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
        lost = [note["node"] for note in notes(machine, "incident") if note["cause"] == "node_lost"]
        assert sorted(lost) == sorted(spare.name for spare in spares)
    machines[2].end_workers(1)
    world.run(5)
    assert len(machines[0].node.cluster_state.events) <= 32
