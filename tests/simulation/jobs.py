"""Simulated jobs to tell stories about."""

from elasticd.agent.core.model.settings import JobSettings
from tests.simulation.checker import Checker
from tests.simulation.world import World


def form(store, nodes, nnodes, seed=0, policy=None, **settings):
    """A job that trains. Its first machine leads, and its last are the spares."""
    settings = JobSettings(nnodes, rdzv_backend=store, **{"max_restarts": 1000} | settings)
    world = World(seed, settings, Checker(), external=store == "etcd", **policy or {})
    machines = [world.add(f"n{number}") for number in range(nodes)]
    world.endpoints = machines[:2] if store == "c10d" else []
    machines[0].start()
    world.run(1.5)
    for machine in machines[1 : nnodes[1]]:
        machine.start()
        world.run(0.6)
    assert world.run(30, world.training)
    for machine in machines[nnodes[1] :]:
        machine.start()
        world.run(0.6)
    world.run(1)
    return world, machines


def seats(world):
    (group,) = world.training()
    return {machine.name: machine.workers.order.node_rank for machine in group}


def generation(world):
    return max((group[0].workers.order.generation for group in world.training()), default=0)


def notes(machine, kind):
    return [note.details for note in machine.journal if note.type == kind]
