"""Jobs that have more nodes than voters."""

import signal
from collections import Counter
from unittest import mock

import pytest

from elasticd.agent.core import actions, events
from elasticd.agent.core.consensus.leader import Leader
from elasticd.agent.core.consensus.voters import choose_voters
from elasticd.agent.core.controller.node_tracker import NodeTracker
from elasticd.agent.core.messages import Heartbeat, LeaderUpdate, StateAnnouncement, VoteRequest
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import PersistentState, VoterSet
from tests.simulation.jobs import form, generation, logged
from tests.simulation.test_replaced_pods import cluster, trains_on

both_backends = pytest.mark.parametrize("backend", ["c10d", "etcd"])


def form_with_three_voters(backend, nodes, nnodes, **options):
    """Returns the world, its voters with the leader first, and its other machines."""
    world, machines = form(backend, nodes, nnodes, policy={"max_voters": 3}, **options)
    voters = [world.machines[name] for name in cluster(world).voters.names]
    assert len(voters) == 3 and voters[0] is leader_of(world)
    return world, voters, [machine for machine in machines if machine not in voters]


def leader_of(world):
    alive = [machine for machine in world.machines.values() if machine.node]
    (leader,) = [machine for machine in alive if isinstance(machine.node.consensus.role, Leader)]
    return leader


def record_actions(world):
    recorded = []
    world.trace = lambda machine, _, taken: recorded.extend((machine, action) for action in taken)
    return recorded


@both_backends
@pytest.mark.parametrize("end", ["exit", "silence", "leave"])
def test_a_leader_is_replaced_without_the_non_voters(backend, end):
    world, voters, others = form_with_three_voters(backend, 10, (2, 10))
    recorded = record_actions(world)
    if end == "leave":
        voters[0].tell(events.StopRequested(signal.SIGTERM))
    else:
        voters[0].die(powered=end == "exit")
    assert trains_on(world, 9, within_s=8 if end == "silence" else 3)
    world.run(0.1)  # a leader that leaves may start the generation before it is replaced
    leader, new_voters = leader_of(world), cluster(world).voters.names
    assert len(new_voters) == 3 and voters[0].name not in new_voters
    assert leader in voters or end == "leave"  # a leader that leaves first names a new voter
    non_voters = {machine.address for machine in others if machine.name not in new_voters}
    states = Counter()
    for machine, action in recorded:
        if machine.address in non_voters:
            assert action != actions.WatchBackend(True)
        if not isinstance(action, actions.SendMessage):
            continue
        message = action.message
        if machine.address in non_voters and isinstance(message, Heartbeat):
            assert action.address in (voters[0].address, leader.address)
        if action.address in non_voters:
            assert not isinstance(message, VoteRequest)
            if isinstance(message, LeaderUpdate) and message.cluster_state:
                assert message.committed_version == message.cluster_state.version
                states[action.address, message.cluster_state.version] += 1
    assert set(states.values()) == {1}


def test_nodes_without_a_leader_contact_few_nodes_and_exchange_no_known_state():
    world, voters, others = form_with_three_voters("c10d", 12, (2, 12))
    for machine in voters[:2]:
        machine.die()
    world.run(4)
    recorded = record_actions(world)
    world.run(0.5)
    sent = [action for _, action in recorded if isinstance(action, actions.SendMessage)]
    replies = [action.message for action in sent if isinstance(action.message, StateAnnouncement)]
    assert replies and not any(reply.cluster_state for reply in replies)
    assert len(sent) <= 20 * len(others)


def test_the_voters_can_be_lost_one_after_another_and_most_non_voters_at_once():
    world, voters, others = form_with_three_voters("c10d", 10, (2, 10))
    for machine in others[:4]:
        machine.die()
    for count, machine in zip((5, 4, 3), voters, strict=True):
        machine.die(powered=False)
        assert trains_on(world, count, within_s=10)


def test_voters_that_are_leaving_are_replaced_before_they_are_killed():
    world, voters, _ = form_with_three_voters("c10d", 6, (2, 6))
    for machine in voters[1:]:
        machine.end_workers = lambda *_, **__: None  # its workers take long to stop
        machine.tell(events.StopRequested(signal.SIGTERM))
    world.run(0.5)
    assert all(machine.node for machine in voters)
    for machine in voters[1:]:
        machine.die()
    assert trains_on(world, 4, within_s=10)


def test_voters_that_were_chosen_while_few_nodes_answered_are_spread_again():
    world, voters, _ = form_with_three_voters("c10d", 9, (2, 9))
    neighbours = VoterSet(("n0", "n1", "n2"), "n0")
    assert voters[0].name == "n0"
    with mock.patch("elasticd.agent.core.consensus.leader.choose_voters", return_value=neighbours):
        assert world.run(3, lambda: cluster(world).voters == neighbours)
    world.run(2 * world.timeout_s)
    assert sorted(int(name[1:]) // 3 for name in cluster(world).voters.names) == [0, 1, 2]
    assert generation(world) == 1


def test_a_state_in_which_all_nodes_vote_is_resumed_with_few_voters():
    world, machines = form("c10d", 6, (2, 6))
    run_id = cluster(world).job.run_id
    assert cluster(world).voters == VoterSet(tuple(world.machines), "n0")
    for machine in machines:
        machine.die(powered=False)
    world.policy["max_voters"] = 3
    for machine in machines[2:]:
        machine.start()
    assert trains_on(world, 4)
    state = cluster(world)
    assert state.job.run_id == run_id
    assert len(set(state.voters.names) - {"n0", "n1"}) == len(state.voters.names) == 3


def test_the_side_with_the_voters_goes_on_although_it_is_smaller():
    world, voters, _ = form_with_three_voters("c10d", 7, (2, 7))
    world.sides = dict.fromkeys(voters[1:], "far")
    world.run(30)
    assert world.training() == [voters[1:]]
    world.sides = {}
    assert trains_on(world, 7)


def test_a_group_without_a_leader_stops_if_spares_beyond_its_reach_can_train():
    world, machines = form("c10d", 9, (2, 2), policy={"max_voters": 3})
    (group,) = world.training()
    world.sides = dict.fromkeys(group, "far")
    world.run(30)
    (group,) = world.training()  # the checker fails if two groups train for long
    assert not set(group) & set(machines[:2])


def test_a_non_voter_can_force_a_quorum_and_the_others_follow_it():
    world, voters, others = form_with_three_voters("c10d", 9, (2, 4))
    for machine in (*voters, *others[-2:]):
        machine.die(powered=False)
    forcer = others[1]
    world.sides = {forcer: "far"}  # in a large job, it would have heard from few nodes
    world.run(20)
    world.sides = {}
    assert not world.training()
    assert "elasticctl force" in logged(forcer, "trouble")[-1]["reason"]
    forcer.tell(events.QuorumForced())
    assert trains_on(world, 4, within_s=10)
    world.run(world.timeout_s)
    lost = {incident["node"] for incident in logged(forcer, "incident")}
    assert lost == {machine.name for machine in (*voters, *others[-2:])}
    assert len(cluster(world).voters.names) == 3


def test_with_etcd_a_non_voter_takes_over_if_all_voters_are_gone():
    world, voters, _ = form_with_three_voters("etcd", 8, (2, 8))
    for machine in voters:
        machine.die()
    assert trains_on(world, 5, within_s=15)


@pytest.mark.parametrize("survivors", [0, 1])
def test_new_nodes_replace_the_voters_of_a_job_of_fixed_size(survivors):
    world, voters, _ = form_with_three_voters("c10d", 14, (14, 14))
    run_id = cluster(world).job.run_id
    new = [world.add(f"new{number}") for number in range(3 - survivors)]
    for machine in voters[: 3 - survivors]:
        machine.die()
    world.endpoints = new[:1]
    for machine in new:
        machine.start()
    assert trains_on(world, 14, within_s=30)
    assert cluster(world).job.run_id == run_id
    assert max(len(state.voters.names) for state in world.checker.states.values()) == 3


def test_voters_without_their_disks_do_not_forget_what_the_non_voters_know():
    """The checker fails if two states get one index, or two groups one generation."""
    world, voters, others = form_with_three_voters("c10d", 6, (2, 6))
    old = replace(voters[0].disk, committed=True)
    others[0].end_workers(1)
    assert world.run(10, lambda: generation(world) == 2)
    world.run(1)
    world.sides = dict.fromkeys(others, "far")
    for machine in voters:
        machine.die(powered=False)
    for machine, disk in zip(voters, (old, PersistentState(), PersistentState()), strict=True):
        machine.disk = disk
        machine.start()
    world.run(8)
    world.sides = {}
    assert world.run(60, lambda: generation(world) > 2)


@pytest.mark.parametrize("first_voter_fails", [False, True])
def test_voters_at_new_addresses_find_each_other_through_a_non_voters_store(first_voter_fails):
    world, voters, others = form_with_three_voters("c10d", 6, (2, 6))
    run_id = cluster(world).job.run_id
    for machine in (*voters, *others):
        machine.die(powered=False)

    def start_at_new_address(old):
        new = world.add(old.name)
        new.disk = old.disk
        world.endpoints = world.endpoints or [new]
        new.start()
        world.run(4)
        return new

    world.endpoints = []
    *_, first_voter = [start_at_new_address(old) for old in (*others, voters[0])]
    if first_voter_fails:
        first_voter.die(powered=False)
    for old in voters[1:]:
        start_at_new_address(old)
    assert trains_on(world, 6 - first_voter_fails, within_s=30)
    assert cluster(world).job.run_id == run_id


@pytest.mark.parametrize("leader_survives", [False, True])
def test_every_node_names_the_voters_that_the_job_waits_for(leader_survives):
    world, voters, others = form_with_three_voters("c10d", 8, (2, 8))
    lost = voters[1:] if leader_survives else voters[:2]
    for machine in lost:
        machine.die()

    def reason(machine):
        return machine.node.consensus.commit_problem(world.now + machine.skew).reason

    world.run(1.5)
    assert not any("force" in reason(machine) for machine in others)  # they have asked no voter
    world.run(25)
    advice = f"without the voters {lost[0].name}, {lost[1].name}. Start at least 1 of them"
    assert all(advice in reason(m) for m in (*voters, *others) if m.node)
    if leader_survives:
        assert reason(voters[0]).startswith("this node is no longer the leader")
    lost[0].start()
    assert trains_on(world, 7, within_s=20)


def test_the_voters_of_a_large_job_are_not_chosen_again_for_every_heartbeat(monkeypatch):
    world, voters, _ = form_with_three_voters("c10d", 4, (2, 4))
    monkeypatch.setattr(NodeTracker, "pause_s", lambda _, each_s: each_s * 1024)
    choose = mock.Mock(wraps=choose_voters)
    monkeypatch.setattr("elasticd.agent.core.consensus.leader.choose_voters", choose)
    for _ in range(20):
        voters[0].node.consensus.role.tick(world.now + voters[0].skew)
    assert choose.call_count <= 1
    world.run(3)
    assert choose.called
