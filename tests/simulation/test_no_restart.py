"""A job of several nodes whose script has no known way to resume."""

import pytest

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


@pytest.mark.parametrize("backend", ["c10d", "etcd", "kubernetes"])
def test_a_node_whose_workers_outlast_the_leader_exits_with_the_result(backend, monkeypatch):
    world, (leader, slow) = form(backend, 2, (2, 2), max_restarts=None)
    end_workers = slow.end_workers
    monkeypatch.setattr(slow, "end_workers", lambda code, *_, **__: end_workers(code, delay_s=8))
    leader.end_workers(3)
    assert world.run(7, lambda: leader.result) and not slow.result
    assert world.run(60, lambda: slow.result)
    assert slow.result == leader.result
    if world.backend:  # a node that starts later must still find the result
        assert world.backend.announcement.cluster_state.job.result == leader.result
