"""Named stories of several nodes, on the simulator."""

import pytest

from tests.simulation.jobs import form, generation, notes, seats
from tests.simulation.world import STORE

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
