"""A job of several nodes whose script has no known way to resume."""

from elasticd.agent.core.model.job import JobState
from tests.simulation.jobs import form, generation, logged


def test_a_lost_node_ends_the_job_although_a_spare_could_replace_it():
    world, (leader, lost, _) = form("etcd", 3, (2, 2), max_restarts=None)
    lost.die()
    assert world.run(30, lambda: logged(leader, "job_ended"))
    (end,) = logged(leader, "job_ended")
    assert end["state"] == JobState.FAILED.value and "not restarted" in end["reason"]
    assert [incident["action"] for incident in logged(leader, "incident")] == ["fail"]
    assert len(logged(leader, "generation")) == 1


def test_a_node_that_joins_stays_a_spare():
    world, _ = form("etcd", 2, (2, 3), max_restarts=None)
    world.add("late").start()
    world.run(90)
    assert generation(world) == 1
