"""Helpers that set up and inspect simulated jobs."""

from elasticd.agent.core.model.settings import JobSettings
from tests.simulation.checker import Checker
from tests.simulation.world import World


def form(backend, nodes, nnodes, seed=0, policy=None, on=None, **settings):
    """Starts a job and lets it train. Its first machine leads, and its last ones are the spares.

    With `on`, the nodes are pods, and each character names the failure domain of one.
    """
    settings = JobSettings(nnodes, rdzv_backend=backend, **{"max_restarts": 1000} | settings)
    world = World(seed, settings, Checker(), external=backend != "c10d", **policy or {})
    machines = [world.add(f"n{number}", None, on and on[number]) for number in range(nodes)]
    world.endpoints = machines[:2] if backend == "c10d" else []
    machines[0].start()
    world.run(1.5)
    for machine in machines[1 : nnodes[1]]:
        machine.start()
        world.run(min(0.6, 5 / nodes))  # simulating a slow start of a large job takes long
    assert world.run(30, world.training)
    for machine in machines[nnodes[1] :]:
        machine.start()
        world.run(0.6)
    world.run(1)
    return world, machines


def node_ranks(world):
    (group,) = world.training()
    return {machine.name: machine.workers.order.node_rank for machine in group}


def generation(world):
    return max((group[0].workers.order.generation for group in world.training()), default=0)


def logged(machine, kind):
    return [event.details for event in machine.journal if event.type == kind]
