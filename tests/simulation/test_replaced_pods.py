"""Pods that the platform replaces: each new one has a new address and an empty state directory."""

import signal

import pytest

from elasticd.agent.core import events
from elasticd.agent.core.controller.membership import LOST_POD_KEPT_S
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.snapshots import SnapshotReport
from tests.simulation.jobs import form, generation, logged, node_ranks

both_backends = pytest.mark.parametrize("backend", ["c10d", "etcd"])
SIGTERM = events.StopRequested(signal.SIGTERM)


def trains_on(world, count, within_s=60):
    return world.run(within_s, lambda: [len(group) for group in world.training()] == [count])


def cluster(world):
    return world.training()[0][0].node.cluster_state


@both_backends
@pytest.mark.parametrize("on", ["ABC", None])
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("end", ["reset", "silence", "terminating"])
def test_a_pod_returns_under_its_name_at_once(backend, on, victim, end):
    world, pods = form(backend, 3, (2, 3), on=on)
    run_id = cluster(world).job.run_id
    if end == "terminating":
        pods[victim].tell(SIGTERM)
    else:
        pods[victim].die(powered=end == "reset")
    new = world.replace_pod(pods[victim])
    assert world.run(
        30, lambda: any(new in group and len(group) == 3 for group in world.training())
    )
    job = cluster(world).job
    assert (job.run_id, job.budget.failures, len(cluster(world).members)) == (run_id, 0, 3)


@both_backends
@pytest.mark.parametrize("victim", [0, 2])
def test_a_pod_waits_for_a_predecessor_that_has_not_been_signaled_yet(backend, victim):
    world, pods = form(backend, 3, (2, 3), on="ABC", policy={"join_timeout_s": 20})
    new = world.replace_pod(pods[victim], on="D")
    world.run(40)
    assert (new.result, generation(world)) == (None, 1)
    (notice,) = logged(new, "notice")
    assert f"still has a node {new.name} on {pods[victim].failure_domain}" in notice["text"]
    pods[victim].tell(SIGTERM)
    assert world.run(30, lambda: any(new in group for group in world.training()))


def test_a_waiting_pod_does_not_depose_a_leader_that_waits_too():
    world, pods = form("etcd", 3, (3, 3), on="ABC")
    pods[2].die()
    world.replace_pod(pods[1])
    world.run(30)
    assert pods[0].node.cluster_state.version.term == 1


def test_a_new_pod_does_not_take_over_and_evict_its_terminating_predecessor():
    world, pods = form("etcd", 3, (1, 3), on="ABC")
    new = world.replace_pod(pods[1])
    world.run(1)
    pods[1].frozen = True  # the new pod would be the first to react
    pods[0].die()
    world.run(1)
    pods[1].thaw()
    world.run(5)
    assert set(world.training()[0]) == {pods[1], pods[2]} and not new.result


@both_backends
def test_pods_with_ever_new_names_leave_no_lost_members_behind(backend):
    world, pods = form(backend, 3, (2, 3), on="ABC")
    for number in range(12):
        pods[2].die(powered=bool(number % 2))
        world.run(6)
        pods[2] = world.replace_pod(pods[2], f"new{number}")
        assert trains_on(world, 3)
    assert list(cluster(world).members_by_name) == ["n0", "n1", "new11"]
    assert cluster(world).voters.names == ("n0", "n1", "new11")


def test_a_lost_pod_that_nothing_replaces_is_forgotten_and_a_host_is_not():
    world, pods = form("etcd", 3, (1, 3), on=["A", "B", None], node_timeout=10)
    pods[1].die()
    pods[2].die()
    world.run(60)
    assert list(cluster(world).members_by_name) == ["n0", "n1", "n2"]
    world.run(LOST_POD_KEPT_S)
    assert list(cluster(world).members_by_name) == ["n0", "n2"]


@both_backends
def test_a_majority_that_is_replaced_under_its_names_needs_no_operator(backend):
    world, pods = form(backend, 3, (2, 3), on="ABC")
    run_id = cluster(world).job.run_id
    for pod in pods[1:]:
        pod.die(powered=False)
    world.run(20)
    for pod in pods[1:]:
        world.replace_pod(pod)
    assert trains_on(world, 3)
    assert cluster(world).job.run_id == run_id


@pytest.mark.parametrize("on", ["AB", None])
def test_the_only_survivor_is_elected_with_the_vote_of_the_leaders_replacement(on):
    world, pods = form("c10d", 2, (1, 2), on=on)
    run_id = cluster(world).job.run_id
    pods[0].die(powered=False)
    world.run(3)
    world.replace_pod(pods[0])
    assert trains_on(world, 2, within_s=15)
    assert cluster(world).job.run_id == run_id


@pytest.mark.parametrize("on", ["ABC", None])
def test_a_replacement_elects_no_node_that_has_missed_a_commit(on):
    """The checker fails if the two sides commit different states, or start the same generation."""
    world, (leader, replaced, behind) = form("c10d", 3, (1, 3), on=on)
    world.sides[behind] = "cut off"
    assert world.run(30, lambda: generation(world) == 2)
    replaced.die()
    world.sides[replaced] = "cut off"
    world.replace_pod(replaced)
    world.run(12)
    assert world.training() == [[leader]]
    world.sides.clear()
    assert trains_on(world, 3)


def test_a_replacement_acknowledges_nothing_for_a_leader_that_was_deposed():
    world, (deposed, elected, replaced) = form("c10d", 3, (1, 3), on="ABC")
    deposed.frozen = True
    world.sides[deposed] = "cut off"
    assert world.run(30, lambda: generation(world) == 2)
    replaced.die()
    world.sides[replaced] = "cut off"
    world.replace_pod(replaced)
    deposed.thaw()
    world.run(12)
    assert world.training() == [[elected]]
    world.sides.clear()
    assert trains_on(world, 3)


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_replacement_gets_a_full_vote_if_the_other_voters_stay_away(survivor):
    world, pods = form("c10d", 3, (2, 3), on="ABC")
    run_id = cluster(world).job.run_id
    pods[1 - survivor].die()
    pods[2].die()
    world.replace_pod(pods[2])
    assert trains_on(world, 2, within_s=30)
    assert cluster(world).job.run_id == run_id


def end_all(world, pods, how):
    """Ends the pods as a suspended Job does, with or without enough time."""
    if how == "killed while stopping":
        pods[0].tell(events.SnapshotsChanged(SnapshotReport(is_open=True)))  # a save is awaited
    if how != "killed":
        for pod in pods:
            pod.tell(SIGTERM)
        world.run(3)
    for pod in pods:
        pod.die(powered=False)


@both_backends
@pytest.mark.parametrize("keeps_names", [True, False])
@pytest.mark.parametrize("max_restarts", [None, 3])
@pytest.mark.parametrize("how", ["stopped", "killed", "killed while stopping"])
def test_a_job_continues_after_all_its_pods_are_replaced(backend, keeps_names, max_restarts, how):
    world, pods = form(backend, 3, (2, 3), on="ABC", max_restarts=max_restarts)
    end_all(world, pods, how)
    new = [world.replace_pod(pod, None if keeps_names else f"new-{pod.name}") for pod in pods]
    assert trains_on(world, 3), [pod.result for pod in new]
    assert set(node_ranks(world)) == {pod.name for pod in new}
    assert len(cluster(world).members) == 3
    assert generation(world) > 1 or backend == "c10d"  # a c10d store ends with its pod


@pytest.mark.parametrize("count", [1, 2])
def test_pods_that_inherit_an_unfinished_stop_start_the_next_run(count):
    world, pods = form("etcd", count, (count, count), on="AB")
    end_all(world, pods, "killed while stopping")
    assert world.backend.announcement.cluster_state.job.pending_result
    for pod in pods:
        world.replace_pod(pod)
    assert trains_on(world, count)


@pytest.mark.parametrize("code", [0, 1])
@pytest.mark.parametrize("launch_id", ["first", "second", None])
def test_a_pod_that_starts_after_the_end_shares_the_result_of_its_own_launch(code, launch_id):
    world, pods = form("etcd", 2, (1, 2), on="AB", max_restarts=0, launch_id="first")
    for pod in pods:
        pod.end_workers(code)
    assert world.run(30, lambda: all(pod.result for pod in pods))
    world.policy["settings"] = replace(world.policy["settings"], launch_id=launch_id)
    new = world.replace_pod(pods[1])
    world.run(10)
    if launch_id == "first":
        assert (new.result, new.workers) == (pods[0].result, None)
    else:
        assert (new.result, generation(world)) == (None, 2)


def test_a_restarted_container_finds_the_failure_of_its_launch_without_a_backend():
    world, pods = form("c10d", 2, (2, 2), max_restarts=0, launch_id="first")
    pods[1].end_workers(1)
    assert world.run(30, lambda: all(pod.result for pod in pods))
    for pod in pods:
        pod.start()
    world.run(1)
    assert [pod.result.exit_status for pod in pods] == [1, 1]


def test_a_stopped_launch_is_resumed():
    world, pods = form("etcd", 2, (2, 2), on="AB", launch_id="first")
    end_all(world, pods, "stopped")
    for pod in pods:
        world.replace_pod(pod)
    assert trains_on(world, 2)
