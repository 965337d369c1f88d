"""Quarantines, failure counts and replicas go by the machine when the nodes are pods."""

import itertools
import signal

import pytest

from elasticd.agent.core import events
from elasticd.agent.core.checkpointing.placement import choose_replica_peer
from elasticd.agent.core.controller.proposal import MAX_MACHINE_RECORDS
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterMember, Peer, create_run
from elasticd.agent.core.model.faults import FaultDomain, HealthPolicy
from elasticd.agent.core.model.settings import JobSettings
from tests.simulation.jobs import form, logged, node_ranks

SIGTERM = events.StopRequested(signal.SIGTERM)


def delete(world, pod):
    pod.tell(SIGTERM)
    assert world.run(10, lambda: pod.result)
    world.run(1)


def after(world, seconds=10):
    """Returns the names of the nodes that train after that time."""
    world.run(seconds)
    return set(node_ranks(world))


def quarantined(pod):
    return set(pod.node.cluster_state.quarantined_machines)


@pytest.mark.parametrize("backend", ["c10d", "etcd"])
@pytest.mark.parametrize("name", ["n3", "other"])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_replacement_on_the_bad_machine_is_refused_by_the_next_leader(backend, name, is_killed):
    world, pods = form(backend, 4, (2, 4), on="ABCD")
    pods[3].finds("gpu_lost")
    world.run(2)
    if is_killed:
        pods[3].die(powered=False)
    else:
        delete(world, pods[3])
    delete(world, pods[0])
    new = world.replace_pod(pods[3], name)
    assert after(world, 15) == {"n1", "n2"}
    assert logged(pods[1], "quarantined") == [{"node": name, "machine": "D", "reason": "gpu_lost"}]
    assert logged(pods[1], "incident")[0]["machine"] == "D"
    new.send_command("release")
    assert after(world) == {"n1", "n2", name}
    assert not quarantined(new)


@pytest.mark.parametrize("keeps_its_volume", [False, True])
def test_a_name_that_moves_to_another_machine_inherits_nothing(keeps_its_volume):
    world, pods = form("etcd", 3, (2, 3), on="ABC")
    for kind in ("gpu_lost", "ecc_contained"):
        pods[2].send_command("release")
        world.run(5)
        pods[2].finds(kind)
        world.run(5)
    pods[0].send_command("quarantine", machine="C")
    world.run(2)
    pods[2].die()
    new = world.replace_pod(pods[2], on="D")
    if keeps_its_volume:
        new.die()
        new.disk = pods[2].unsynced
        assert new.disk.quarantine
        new.start()
    assert after(world) == {"n0", "n1", "n2"}
    member = pods[0].node.cluster_state.members_by_name["n2"]
    assert (member.failure_times, member.loss_count, quarantined(new)) == ((), 0, {"C"})


def test_a_quarantine_outlives_the_run_and_all_its_pods():
    world, pods = form("etcd", 3, (2, 3), on="ABC")
    pods[2].finds("gpu_lost")
    world.run(2)
    for pod in pods:
        pod.tell(SIGTERM)
    assert world.run(10, lambda: all(pod.result for pod in pods))
    for pod in reversed(pods):
        world.replace_pod(pod)
    assert after(world) == {"n0", "n1"}


def test_a_bad_gpu_leaves_the_other_pods_on_its_machine_running():
    world, pods = form("etcd", 8, (4, 8), on="A" * 8)
    pods[3].finds("gpu_lost")
    assert len(after(world)) == 7
    delete(world, pods[3])
    world.replace_pod(pods[3])
    assert after(world) == {pod.name for pod in pods} - {"n3"}


def test_failures_of_successive_pods_count_against_their_machine():
    world, pods = form("etcd", 3, (2, 3), on="ABC")
    for number in range(3):
        pods[2].finds("ecc_contained")
        world.run(5)
        delete(world, pods[2])
        pods[2] = world.replace_pod(pods[2], f"new{number}")
        world.run(5)
    assert (after(world), quarantined(pods[0])) == ({"n0", "n1"}, {"C"})


@pytest.mark.parametrize(
    ("on", "failing", "left"),
    [
        ("AABBB", (2, 3, 4), {"n0", "n1"}),  # the machine is at fault
        ("AABBB", (2, 2, 2), {"n0", "n1", "n3", "n4"}),  # one GPU is
        ("AAAAA", (2, 3, 4, 1, 0), {"n0", "n1", "n2", "n3", "n4"}),  # there is no other machine
    ],
)
def test_failures_of_several_pods_take_out_their_machine(on, failing, left):
    world, pods = form("etcd", 5, (2, 5), on=on)
    for index in failing:
        pods[index].finds("ecc_contained")
        world.run(5)
    assert after(world) == left


def test_a_soft_quarantine_of_the_only_machine_ends_when_the_job_needs_it():
    world, pods = form("etcd", 3, (2, 3), on="AAA")
    pods[2].finds("host_memory_error", FaultDomain.NODE)
    assert after(world) == {"n0", "n1"}
    for pod in pods:
        pod.die(powered=False)
        world.replace_pod(pod)
    assert len(after(world, 30)) == 3


@pytest.mark.parametrize("backend", ["c10d", "etcd"])
def test_deleting_and_killing_pods_never_quarantines_their_machine(backend):
    world, pods = form(backend, 3, (2, 3), on="AAA")
    for number in range(9):
        index = number % 3
        if number % 4:
            pods[index].die(powered=number % 2 == 0)
        else:
            delete(world, pods[index])
        pods[index] = world.replace_pod(pods[index])
        assert world.run(60, lambda: [len(group) for group in world.training()] == [3])
    cluster = pods[0].node.cluster_state
    assert (cluster.machines, cluster.job.budget.failures) == ((), 0)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_probation_runs_for_the_machine_whatever_happens_to_its_pods(is_replaced):
    policy = {"health": HealthPolicy(probation_s=30)}
    world, pods = form("etcd", 3, (2, 2), on="ABC", policy=policy)
    pods[2].finds("ib_port_down", FaultDomain.NETWORK)
    world.run(15)
    delete(world, pods[2])
    if is_replaced:
        world.replace_pod(pods[2], "new")
    world.run(5)
    assert quarantined(pods[0]) == {"C"}
    world.run(12)
    assert not quarantined(pods[0])
    (released,) = logged(pods[0], "released")
    assert (released["node"], released["machine"]) == ("new" if is_replaced else None, "C")


def test_an_operator_quarantines_a_machine_with_or_without_pods():
    world, pods = form("etcd", 4, (2, 5), on="AABB")
    for machine in "BC":
        pods[0].send_command("quarantine", machine)
    world.run(1)
    world.add("late", failure_domain="C").start()
    assert after(world) == {"n0", "n1"}
    for machine in "BC":
        pods[0].send_command("release", machine)
    assert len(after(world)) == 5


def test_a_release_holds_against_the_disk_of_a_node_that_was_away():
    world, pods = form("etcd", 3, (2, 3), on="ABC")
    pods[2].finds("gpu_lost")
    world.run(2)
    delete(world, pods[2])
    pods[0].send_command("release", machine="C")
    world.run(1)
    assert pods[2].disk.quarantine
    pods[2].start()
    assert len(after(world)) == 3


def test_a_forgotten_pod_that_returns_does_not_repeat_its_old_findings():
    world, pods = form("etcd", 3, (2, 2), on="ABC")
    pods[1].finds("gpu_lost")
    world.run(2)
    pods[0].send_command("release", machine="B")
    world.run(2)
    world.sides[pods[1]] = "cut off"
    world.run(8)
    assert "n1" not in pods[0].node.cluster_state.members_by_name
    world.sides.clear()
    world.run(5)
    assert "n1" in pods[0].node.cluster_state.members_by_name and not quarantined(pods[0])


def test_a_pod_that_cannot_run_workers_keeps_its_replacement_out():
    world, pods = form("etcd", 3, (2, 3), on="ABC")
    pods[2].tell(events.LaunchFailed("the driver is stuck"))
    world.run(5)
    world.replace_pod(pods[2])
    assert after(world) == {"n0", "n1"}


def test_the_list_of_machines_is_bounded_and_forgets_failure_counts_first():
    world, pods = form("etcd", 2, (2, 2), on="AB")
    pods[0].send_command("quarantine", "first")
    pods[1].finds("ecc_contained")
    world.run(1)
    for number in range(MAX_MACHINE_RECORDS - 1):
        pods[0].send_command("quarantine", f"m{number}")
    world.run(1)
    assert len(quarantined(pods[0])) == MAX_MACHINE_RECORDS
    pods[0].send_command("quarantine", "last")
    world.run(1)
    assert {"first", "last"} & quarantined(pods[0]) == {"last"}


def pods_on(machines):
    peers = [Peer(f"n{n}", f"10.0.0.{n}:1", "", None, on) for n, on in enumerate(machines)]
    members = tuple(ClusterMember(peer, n, active=True) for n, peer in enumerate(peers))
    return peers, replace(create_run(peers[0], JobSettings(), None), members=members)


def test_replicas_go_to_another_machine_however_the_pods_were_scheduled():
    for machines in (*set(itertools.permutations("AAABBC")), "A" * 32 + "B" * 32):
        peers, cluster = pods_on(machines)
        chosen = {peer: choose_replica_peer(cluster, peer.name, ()) for peer in peers}
        assert set(chosen.values()) == set(peers)
        assert all(ours.machine != theirs.machine for ours, theirs in chosen.items())


def test_a_leaving_pod_hands_its_shards_to_another_machine_if_there_is_one():
    _, cluster = pods_on("AABB")
    assert choose_replica_peer(cluster, "n1", ("n1", "n3")).name == "n2"
    _, cluster = pods_on("AAA")
    assert [choose_replica_peer(cluster, f"n{n}", ()).name for n in range(3)] == ["n1", "n2", "n0"]
