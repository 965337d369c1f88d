"""How the job's events reach every journal, and what the leader's messages cost."""

import pytest

from elasticd.agent.core import actions, events
from elasticd.agent.core.consensus import event_log, updates
from elasticd.agent.core.messages import EventBatch, LeaderUpdate
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import JobEvent, Peer, PersistentState, create_run
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.transport import codec
from elasticd.state import journal
from tests.harness import ROOT
from tests.simulation.checker import Checker
from tests.simulation.jobs import form, logged
from tests.simulation.world import World

both_backends = pytest.mark.parametrize("backend", ["c10d", "etcd"])


@pytest.fixture
def pulled(monkeypatch):
    """As in a large job, a committed state brings no events along."""
    monkeypatch.setattr(updates, "ATTACHED_EVENT_BYTES", 0)


def form_six(backend):
    """Returns a job with three voters, and a follower that does not vote."""
    world, machines = form(backend, 6, (2, 6), policy={"max_voters": 3})
    voters = machines[0].node.cluster_state.voters.names
    return world, machines, next(m for m in reversed(machines) if m.name not in voters)


def log_notices(leader, texts):
    """Adds events to the leader's next proposal."""
    controller = leader.node.consensus.role._controller

    def add_once(proposal):
        del controller._apply_commands
        for text in texts:
            proposal.log_event({"type": "notice", "text": text})

    controller._apply_commands = add_once


def numbered(count, prefix="notice"):
    return [f"{prefix} {number}" for number in range(count)]


def notices(machine):
    return [
        event.details["text"] for event in machine.journal if event.type == "notice" and event.id
    ]


def record_actions(world):
    """Returns a list that receives (machine, action) from now on."""
    taken = []
    world.trace = lambda machine, _, new: taken.extend((machine, action) for action in new)
    return taken


def sent(taken, kind, to=None):
    sends = [action for _, action in taken if isinstance(action, actions.SendMessage)]
    return [s.message for s in sends if isinstance(s.message, kind) and to in (None, s.address)]


def drop_batches(world):
    send = world.send
    world.send = lambda *args: isinstance(args[-1], EventBatch) or send(*args)


@both_backends
def test_the_journals_of_a_small_job_are_never_behind_its_state(backend):
    world, machines = form(backend, 4, (2, 4))
    behind = []
    world.trace = lambda machine, *_: behind.append(
        machine.node.consensus_state.event_log.lacks_events
    )
    machines[2].end_workers(1)
    world.run(2)
    assert all(logged(machine, "incident") for machine in machines) and not any(behind)


@both_backends
def test_events_survive_a_leader_that_dies_as_it_commits_them(backend, pulled):
    world, (leader, *others), _ = form_six(backend)
    leader.after_commit = leader.die
    log_notices(leader, numbered(100))
    world.run(5)
    assert leader.node is None
    assert [notices(machine) for machine in others] == [numbered(100)] * 5


def test_no_incident_is_lost_if_500_nodes_and_then_the_leader_are():
    settings = JobSettings((2, 512), max_restarts=9, rdzv_backend="etcd")
    world = World(0, settings, Checker(), external=True)
    leader, *others = [world.add(f"n{number}") for number in range(512)]
    leader.start()
    world.run(0.1)
    for machine in others:
        machine.start()
    assert world.run(10, lambda: logged(others[-1], "generation"))
    voters = leader.node.cluster_state.voters.names
    lost = [machine for machine in others if machine.name not in voters][:500]
    leader.frozen, leader.after_commit = True, leader.die
    for machine in lost:
        machine.die()
    world.run(0.05)
    leader.thaw()
    world.run(3)
    assert len(logged(leader, "incident")) == 500
    for machine in set(others) - set(lost):
        names = [incident["node"] for incident in logged(machine, "incident")]
        assert sorted(names) == sorted(other.name for other in [leader, *lost])


def test_a_candidate_that_got_a_state_without_its_events_gets_them_with_the_votes(pulled):
    world, (leader, *_), bystander = form_six("c10d")
    _, first, second = (world.machines[name] for name in leader.node.cluster_state.voters.names)
    drop_batches(world)
    for host in world.endpoints:
        host.hosted_backend = None  # the stores would have the events too
    world.cut = {(leader, first)}
    log_notices(leader, numbered(100))
    assert world.run(1, lambda: notices(second))
    world.run(0.01)
    announcement = bystander.node.consensus_state.make_announcement(has_leader=True)
    first.tell(events.MessageReceived(announcement))
    del world.send
    world.cut = set()
    leader.die()
    world.run(5)
    assert first.node.cluster_state.leader.name == first.name
    assert notices(first) == notices(bystander) == numbered(100)


def test_the_backend_holds_the_events_of_a_mass_loss_only_until_every_node_has_them():
    world, machines, _ = form_six("etcd")
    texts = numbered(1000, "an incident of the usual size " * 10)
    log_notices(machines[0], texts)
    assert world.run(1, lambda: notices(machines[0]))
    assert [event.details.get("text") for event in world.backend.announcement.events][
        -1000:
    ] == texts
    log_notices(machines[0], numbered(500, "\N{SNOWMAN}" * 300))
    assert world.run(1, lambda: len(notices(machines[0])) == 1500)
    assert len(codec.encode_announcement(world.backend.announcement)) < 1 << 20
    world.run(1)
    assert all(notices(machine) == notices(machines[0]) for machine in machines)
    log_notices(machines[0], ["last"])
    world.run(1)
    assert len(world.backend.announcement.events) == event_log.HISTORY_EVENTS


@both_backends
def test_nodes_at_one_position_share_each_bounded_batch_and_get_it_once(backend, pulled):
    world, (leader, *_), bystander = form_six(backend)
    world.max_delay_s = 0.05
    taken = record_actions(world)
    log_notices(leader, numbered(40, "x" * 8000))
    assert world.run(1, lambda: sent(taken, EventBatch, bystander.address))
    leader.tell(events.MessageReceived(bystander.node.consensus_state.make_heartbeat(0)))
    world.run(1)
    batches = sent(taken, EventBatch, bystander.address)
    assert [len(batch.events) for batch in batches] == [17, 17, 6]
    assert len(set(map(id, sent(taken, EventBatch)))) <= 4 < len(sent(taken, EventBatch))


@both_backends
def test_stale_heartbeats_get_the_state_again_only_after_a_delay(backend):
    world, (leader, *others), _ = form_six(backend)
    stale = [machine.node.consensus_state.make_heartbeat(0) for machine in others]
    log_notices(leader, ["new"])
    assert world.run(1, lambda: notices(leader))
    for delay_s, count in ((0, 0), (1, 5)):
        world.run(delay_s)
        taken = record_actions(world)
        for heartbeat in stale * 3:
            leader.tell(events.MessageReceived(heartbeat))
        copies = [update for update in sent(taken, LeaderUpdate) if update.cluster_state]
        assert len(copies) == count and len(set(map(id, copies))) <= 1


@both_backends
def test_a_finding_costs_a_follower_that_does_not_vote_one_small_message(backend, monkeypatch):
    monkeypatch.setattr(updates, "_GOODPUT_COPIES_PER_S", 1e-3)  # as rare as in a large job
    world, machines, bystander = form_six(backend)
    world.codecs = {}
    log_notices(machines[0], ["the first state on a connection is sent whole"])
    world.run(2)
    before = world.counts["bytes", bystander]
    world.run(5)
    assert world.counts["bytes", bystander] - before < 10 * 40  # ten idle updates

    taken = record_actions(world)
    assert world.run(1, lambda: sent(taken, LeaderUpdate))
    world.run(0.01)
    taken.clear()
    before, heartbeat_at = (
        world.counts["bytes", bystander],
        bystander.node.consensus.role.next_tick_at,
    )
    machines[0].finds("ecc_corrected")
    world.run(0.02)
    assert len(logged(bystander, "finding")) == len(sent(taken, object, bystander.address)) == 1
    assert world.counts["bytes", bystander] - before < 600
    assert bystander.node.consensus.role.next_tick_at == heartbeat_at
    assert not any(m is bystander and isinstance(a, actions.PersistState) for m, a in taken)


@both_backends
def test_a_joining_node_gets_some_history_and_a_returning_one_all_that_it_missed(backend):
    world, machines = form(backend, 3, (2, 4))
    old_disk = machines[2].disk
    log_notices(machines[0], numbered(5, "before"))
    world.run(1)
    machines[2].die()
    machines[2].disk = old_disk  # the journal was written, but not job.json
    log_notices(machines[0], numbered(100))
    world.run(1)
    late = world.add("late")
    late.start()
    world.run(0.4)
    machines[2].start()
    world.run(2)
    assert notices(machines[2]) == numbered(5, "before") + numbered(100)
    assert sum(event.is_history for event in late.journal) == 32


@both_backends
def test_events_that_the_leader_has_dropped_are_reported_and_block_nothing(backend, monkeypatch):
    monkeypatch.setattr(event_log, "MAX_LOG_BYTES", 20_000)
    world, machines = form(backend, 3, (2, 3))
    machines[2].die()
    world.run(1)
    log_notices(machines[0], numbered(200))
    world.run(1)
    machines[2].start()
    world.run(5)
    assert len(logged(machines[2], "events_missed")) == 1
    assert notices(machines[2])[-32:] == numbered(200)[-32:]
    assert logged(machines[2], "generation")[-1]["node_count"] == 3


@both_backends
@pytest.mark.parametrize("outage_s", [2, 60])
def test_the_end_of_the_job_waits_for_the_journals_but_not_for_ever(backend, outage_s, pulled):
    world, machines, bystander = form_six(backend)
    drop_batches(world)
    world.at(outage_s, lambda: delattr(world, "send"))
    log_notices(machines[0], ["last"])
    world.run(0.6)
    for machine in machines:
        machine.end_workers(0)
    assert world.run(7, lambda: all(machine.result for machine in machines))
    types = [event.type for event in bystander.journal[-2:]]
    assert types == ["notice" if outage_s == 2 else "events_missed", "job_ended"]


def test_a_stored_value_of_the_first_release_gives_its_events_to_the_next_leader():
    value = (ROOT / "tests/samples/0.1.0/rendezvous/etcd-value").read_bytes()
    stored = codec.decode_announcement(value.split(b" ", 2)[2])
    world = World(0, stored.cluster_state.settings, Checker(), external=True)
    world.backend.announcement, world.backend.version = stored, "1"
    world.by_address[stored.sender.address] = world.add("gone")
    machine = world.add("a")
    machine.start()
    assert world.run(10, lambda: len(logged(machine, "generation")) == 3)
    assert [incident["cause"] for incident in logged(machine, "incident")] == ["crash", "node_lost"]


def test_after_a_forced_quorum_the_other_side_writes_the_events_whose_numbers_it_has_used():
    world, (first, second) = form("c10d", 2, (1, 2))
    world.checker.on_start = lambda *_: None  # both sides train
    world.sides = {second: "far"}
    world.run(8)
    first.frozen = True
    second.tell(events.QuorumForced())
    world.run(6)
    second.end_workers(1)
    world.run(2)
    world.sides = {}
    first.thaw()
    world.run(10)
    lost = [incident["node"] for incident in logged(first, "incident")]
    assert lost == ["n1", "n0", "n1"]  # its own side's, and then the loss and the crash


def allow_lost_commits(world):
    world.checker.on_persist = world.checker.on_start = lambda *_: None
    world.checker.journals.on_event = lambda *_: None


def test_a_sole_node_that_dies_between_its_journal_and_its_job_file_writes_the_later_events():
    world, (machine,) = form("c10d", 1, (1, 1))
    old_disk = machine.disk
    log_notices(machine, numbered(10))
    world.run(1)
    machine.die()
    machine.disk = old_disk
    allow_lost_commits(world)
    machine.start()
    world.run(10)
    assert [incident["cause"] for incident in logged(machine, "incident")] == ["node_lost"]
    assert len(logged(machine, "generation")) == 2


def test_a_follower_writes_the_events_of_a_leader_that_has_lost_its_last_commit():
    world, (leader, follower) = form("etcd", 2, (1, 2))
    old_disk, old_value = leader.disk, world.backend.announcement
    log_notices(leader, numbered(10))
    world.run(1)
    leader.die()
    follower.frozen = True
    leader.disk, world.backend.announcement = old_disk, old_value
    allow_lost_commits(world)
    leader.start()
    world.run(1)
    follower.thaw()
    world.run(10)
    assert logged(follower, "incident") == logged(leader, "incident") != []
    assert notices(follower) == numbered(10)


@pytest.mark.parametrize(
    ("target", "name", "broken", "complaint"),
    [
        (journal, "last_event_numbers", lambda entries: {}, "twice"),
        (event_log, "max_tail_bytes", lambda cluster: 0, "although it has been a member"),
        (event_log.EventLog, "_report_gap", lambda *_: None, "unreported gap"),
    ],
)
def test_the_checker_notices_a_broken_event_log(monkeypatch, target, name, broken, complaint):
    monkeypatch.setattr(target, name, broken)
    with pytest.raises(AssertionError, match=complaint):
        test_a_joining_node_gets_some_history_and_a_returning_one_all_that_it_missed("etcd")
        test_events_survive_a_leader_that_dies_as_it_commits_them("etcd", None)
        test_events_that_the_leader_has_dropped_are_reported_and_block_nothing("etcd", monkeypatch)


def test_a_committed_event_is_taken_from_the_tail_of_a_later_proposal():
    taken = []
    log = event_log.EventLog(PersistentState(), taken)
    committed = replace(create_run(Peer("a", "a:1", "a"), JobSettings(), None), last_event=1)
    log.on_accept(committed, (), is_own=False)
    log.on_commit(committed, is_participant=True, is_member=True)
    tail = (JobEvent(1, 0.0, "notice", 0, {}), JobEvent(2, 0.0, "incident", 0, {}))
    log.on_accept(replace(committed, last_event=2), tail, is_own=False)
    log.skip_missing(now=1.0)
    assert [action.type for action in taken] == ["notice"]


def test_a_restarted_member_with_an_empty_journal_reports_what_it_cannot_get(pulled):
    world, (leader, *_), node = form_six("c10d")
    node.die(powered=False)
    node.journal.clear()
    node.disk = replace(node.disk, last_logged_event=0, events=())
    del leader.node.consensus_state.event_log._events[1]
    for backend in (endpoint.hosted_backend for endpoint in world.endpoints):
        backend.announcement = replace(backend.announcement, events=())
    leader.node.consensus.role._controller._membership.admit_nodes = lambda _: None
    node.start()
    world.run(5)
    assert logged(node, "events_missed") == [{"first": 1, "last": 1}]
