"""The leader's ledger, against model nodes whose every message and errand is late at random."""

import random

import pytest

from elasticd.agent.core.checkpointing import save_scheduler
from elasticd.agent.core.checkpointing.placement import choose_replica_peer
from elasticd.agent.core.checkpointing.planner import SnapshotPlanner
from elasticd.agent.core.checkpointing.planner_input import PlannerInput
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterMember, Peer, StateVersion, create_run
from elasticd.agent.core.model.job import Job
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.model.snapshots import (
    CheckpointerInfo,
    HeldSnapshot,
    RequestResult,
    SnapshotKey,
    SnapshotPlan,
    SnapshotReport,
)

NODES = 3
SERIES = CheckpointerInfo(1, 1, 0, "run", "staging", 3, None, 0, None)


class Node:
    def __init__(self, rank, slots):
        self.rank, self.slots = rank, slots
        self.own, self.replicas = {}, set()  # own: whether it is due, by key
        self.stock = SnapshotReport(
            checkpointer=SERIES, is_open=True, buffers_per_rank=slots, can_replicate=slots > 2
        )
        self.directive = SnapshotPlan()

    def step_done(self, step):
        key = SnapshotKey(1, 1, step, False, "run", NODES)
        if len(self.own) < self.slots:
            self.own[key] = step % 10 == 0
        self.stock = replace(self.stock, last_reported_key=key)

    def obey(self, directive):
        self.directive = directive
        for key in [*self.own, *self.replicas]:
            if directive.should_drop(key):
                self.own.pop(key, None)
                self.replicas.discard(key)

    def report(self):
        mine, theirs = (self.rank,), ((self.rank - 1) % NODES,)
        held = [
            HeldSnapshot(
                key, mine * own + theirs * (key in self.replicas), mine * own, self.own.get(key)
            )
            for key in sorted({*self.own, *self.replicas})
            for own in [key in self.own]
        ]
        return replace(self.stock, held=tuple(held))


def whole(nodes, lost=None):
    left = [node for node in nodes if node is not lost]
    parts = {(key, node.rank) for node in left for key in node.own}
    parts |= {(key, (node.rank - 1) % NODES) for node in left for key in node.replicas}
    return max((k.step for k, _ in parts if all((k, r) in parts for r in range(NODES))), default=0)


@pytest.mark.parametrize("slots", [2, 3, 4, 7])
def test_a_whole_step_is_never_given_up_and_every_tier_keeps_moving(slots):
    for seed in range(5):
        dice, nodes = random.Random(seed), [Node(rank, slots) for rank in range(NODES)]
        ledger, heard = (
            SnapshotPlanner(StateVersion("1-a", 1, 1), 0),
            {str(n.rank): n.report() for n in nodes},
        )
        step = best = safest = disk = 0
        for now in range(3000):
            node, deed = dice.choice(nodes), dice.random()
            copy, save = node.directive.replicate, node.directive.save
            if deed < 0.04:
                step += 1
                for each in nodes:
                    each.step_done(step)
            elif deed < 0.4:
                heard[str(node.rank)] = node.report()
                ledger.update_plan(
                    PlannerInput(Job("run", 1, live=True, node_count=NODES), heard, heard, ()),
                    now / 1000,
                )
            elif deed < 0.7:
                node.obey(ledger.snapshot_plan)
            elif deed < 0.9 and copy:
                nodes[(node.rank + 1) % NODES].replicas |= {copy.key} & node.own.keys()
                node.stock = replace(node.stock, replicate_result=RequestResult(copy.request_id))
            elif deed >= 0.9 and save and node.stock.save_result != RequestResult(save.request_id):
                assert save.key in node.own or save != ledger.snapshot_plan.save
                node.stock = replace(node.stock, save_result=RequestResult(save.request_id))
                if all(each.stock.save_result == node.stock.save_result for each in nodes):
                    disk = save.key.step
                    node.stock = replace(node.stock, last_commit=("staging", disk))
            assert whole(nodes) >= best
            best, safe = whole(nodes), max(disk, min(whole(nodes, lost) for lost in nodes))
            assert safe >= safest
            safest = safe
        assert best > step - 40 and (slots == 2 or safest > step - 50) and (slots < 7 or disk)


def test_partners_are_on_other_hosts_and_each_keeps_one_nodes_copies():
    peers = [Peer(f"n{seat}", f"host{seat // 2}:{seat}", "") for seat in range(6)]
    members = tuple(ClusterMember(peer, seat, active=True) for seat, peer in enumerate(peers))
    record = replace(create_run(peers[0], JobSettings(), None), members=members)
    chosen = {peer: choose_replica_peer(record, peer.name, ()) for peer in peers}
    assert set(chosen.values()) == set(peers)
    assert all(ours.address[:5] != theirs.address[:5] for ours, theirs in chosen.items())
    assert choose_replica_peer(record, "n0", ("n0", chosen[peers[0]].name)) not in (
        peers[0],
        chosen[peers[0]],
    )


@pytest.mark.parametrize(
    ("cost_s", "faults_a_day", "period_s"),
    [(None, 0, 60), (0.001, 1, 30), (2, 24, 120), (8, 24, 240), (100, 1, 1800), (2000, 1, 4000)],
)
def test_the_period_follows_the_cost_and_the_rate_of_faults(cost_s, faults_a_day, period_s):
    assert save_scheduler.auto_save_interval_s(cost_s, 24 * 3600, faults_a_day) == period_s


class Alone:
    """One node that takes every order at once."""

    def __init__(self, slots, checkpointer=SERIES):
        self.ledger, self.now = SnapshotPlanner(StateVersion("1-a", 1, 1), 0), 0
        self.stock = SnapshotReport(checkpointer=checkpointer, is_open=True, buffers_per_rank=slots)

    def review(self, job=None, **changes):
        self.stock, self.now = replace(self.stock, **changes), self.now + 0.01
        job = job or Job("run", self.stock.checkpointer.generation, live=True, node_count=1)
        self.ledger.update_plan(
            PlannerInput(job, {"a": self.stock}, ["a"] * job.live, ()), self.now
        )
        directive = self.ledger.snapshot_plan
        held = tuple(one for one in self.stock.held if not directive.should_drop(one.key))
        self.stock = replace(self.stock, held=held)
        return directive

    def takes(self, step, due=False, job=None, final=False):
        series = self.stock.checkpointer
        key = SnapshotKey(series.generation, series.index, step, final, series.directory, 1)
        return self.review(
            job, held=(*self.stock.held, HeldSnapshot(key, (0,), (0,), due)), last_reported_key=key
        )

    def answers(self, passed, job=None):
        return self.review(job, barrier_reached=(self.review(job).barrier.request_id, passed))

    def writes(self, error=""):
        save = self.review().save
        committed = self.stock.last_commit if error else (save.staging_dir, save.key.step)
        return self.review(save_result=RequestResult(save.request_id, error), last_commit=committed)


STOPPING = Job("run", 1, live=True, node_count=1, graceful_stop_reason="asked")
PAUSED = Job("run", 1, node_count=1, paused=True)


def test_the_last_snapshot_stands_in_for_a_called_step_that_never_comes():
    node = Alone(slots=3)
    node.takes(100)
    assert node.answers(100, STOPPING).barrier.step == 101
    assert node.review(PAUSED, is_open=False).save.key.step == 100


def test_with_one_slot_the_clock_keeps_calling():
    node = Alone(slots=1, checkpointer=replace(SERIES, save_interval_s=60))
    node.review()
    for step in (10, 20, 30):
        node.now += 61
        assert node.answers(step - 1).barrier.step == step
        node.takes(step, due=True)
        assert node.writes().retained == ()


def test_with_one_slot_a_stop_keeps_its_step_while_the_disk_is_failing():
    node = Alone(slots=1)
    node.takes(10, due=True)
    node.writes("full")
    assert node.answers(14, STOPPING).retained == ()
    node.takes(15, due=True, job=STOPPING)
    assert node.review(PAUSED, is_open=False).save.key.step == 15


def test_after_a_failure_the_newest_that_is_due_comes_first():
    node = Alone(slots=7)
    node.takes(90, due=True)
    node.takes(100, due=True, final=True)
    node.writes("full")
    node.now += 2
    assert node.review().save.key.final


def test_a_later_checkpointers_snapshot_outlasts_the_replay_of_an_earlier_one():
    node = Alone(slots=3, checkpointer=replace(SERIES, index=2, directory="second"))
    wanted = node.takes(50).newest_complete
    node.review(checkpointer=replace(SERIES, generation=2, start_step=9, disk_step=9))
    assert wanted in node.takes(9, final=True).retained
    second = replace(SERIES, generation=2, index=2, directory="second", start_step=50)
    assert node.review(checkpointer=second).newest_complete == wanted


def test_the_last_steps_second_snapshot_takes_no_place_in_the_queue():
    node = Alone(slots=6)
    for step in range(1, 7):
        node.takes(step, due=True)
    assert [key.step for key in node.takes(6, due=True, final=True).retained] == [1, 4, 5, 6]


def test_a_stop_during_the_replay_of_an_earlier_stage_saves_the_later_stages_snapshot():
    node = Alone(
        slots=3,
        checkpointer=replace(SERIES, index=2, directory="second", staging_dir="its own"),
    )
    wanted = node.takes(50).newest_complete
    node.review(checkpointer=replace(SERIES, generation=2, start_step=9, disk_step=9))
    save = node.review(replace(PAUSED, generation=2), is_open=False).save
    assert (save.key, save.staging_dir, node.ledger.unsaved_snapshot) == (wanted, "its own", wanted)
