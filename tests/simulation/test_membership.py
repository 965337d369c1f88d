"""Named stories of several nodes, on the simulator."""

import pytest

from elasticd.agent.core.record import Settings
from tests.simulation.checker import Checker
from tests.simulation.world import STORE, World

pytestmark = pytest.mark.parametrize("store", ["c10d", "etcd"])


def form(store, nodes, nnodes, seed=0, **settings):
    """A job that trains. Its first machine leads."""
    settings = Settings(nnodes, rdzv_backend=store, max_restarts=1000, **settings)
    world = World(seed, settings, Checker(), external=store == "etcd")
    machines = [world.add(f"n{number}") for number in range(nodes)]
    world.endpoints = machines[:2] if store == "c10d" else []
    machines[0].start()
    world.run(1.5)
    for machine in machines[1:]:
        machine.start()
    assert world.run(30, world.training)
    world.run(1)
    return world, machines


def seats(world):
    (group,) = world.training()
    return {machine.name: machine.workers.order.seat for machine in group}


def generation(world):
    return max((group[0].workers.order.generation for group in world.training()), default=0)


def notes(machine, kind):
    return [note.details for note in machine.journal if note.type == kind]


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
