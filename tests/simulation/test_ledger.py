"""The leader's ledger, against model nodes whose every message and errand is late at random."""

import random
from dataclasses import replace

import pytest

from elasticd.agent.core import saving
from elasticd.agent.core.ledger import Ledger, Scene
from elasticd.agent.core.partners import partner
from elasticd.agent.core.record import Job, Member, Peer, Stamp, found
from elasticd.agent.core.settings import Settings
from elasticd.agent.core.stock import Directive, Held, Key, Outcome, Series, Stock

NODES = 3
SERIES = Series(1, 1, 0, "run", "staging", 3, None, 0, None)


class Node:
    def __init__(self, rank, slots):
        self.rank, self.slots = rank, slots
        self.own, self.replicas = {}, set()  # own: whether it is due, by key
        self.stock = Stock(series=SERIES, is_open=True, slots=slots, replicates=slots > 2)
        self.directive = Directive()

    def step_done(self, step):
        key = Key(1, 1, step, False, "run", NODES)
        if len(self.own) < self.slots:
            self.own[key] = step % 10 == 0
        self.stock = replace(self.stock, seen=key)

    def obey(self, directive):
        self.directive = directive
        for key in [*self.own, *self.replicas]:
            if directive.drops(key):
                self.own.pop(key, None)
                self.replicas.discard(key)

    def report(self):
        mine, theirs = (self.rank,), ((self.rank - 1) % NODES,)
        held = [
            Held(key, mine * own + theirs * (key in self.replicas), mine * own, self.own.get(key))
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
        ledger, heard = Ledger(Stamp("1-a", 1, 1), 0), {str(n.rank): n.report() for n in nodes}
        step = best = safest = disk = 0
        for now in range(3000):
            node, deed = dice.choice(nodes), dice.random()
            copy, save = node.directive.copy, node.directive.save
            if deed < 0.04:
                step += 1
                for each in nodes:
                    each.step_done(step)
            elif deed < 0.4:
                heard[str(node.rank)] = node.report()
                ledger.review(
                    Scene(Job("run", 1, live=True, size=NODES), heard, heard, ()), now / 1000
                )
            elif deed < 0.7:
                node.obey(ledger.directive)
            elif deed < 0.9 and copy:
                nodes[(node.rank + 1) % NODES].replicas |= {copy.key} & node.own.keys()
                node.stock = replace(node.stock, copied=Outcome(copy.token))
            elif deed >= 0.9 and save and node.stock.written != Outcome(save.token):
                assert save.key in node.own or save != ledger.directive.save
                node.stock = replace(node.stock, written=Outcome(save.token))
                if all(each.stock.written == node.stock.written for each in nodes):
                    disk = save.key.step
                    node.stock = replace(node.stock, committed=("staging", disk))
            assert whole(nodes) >= best
            best, safe = whole(nodes), max(disk, min(whole(nodes, lost) for lost in nodes))
            assert safe >= safest
            safest = safe
        assert best > step - 40 and (slots == 2 or safest > step - 50) and (slots < 7 or disk)


def test_partners_are_on_other_hosts_and_each_keeps_one_nodes_copies():
    peers = [Peer(f"n{seat}", f"host{seat // 2}:{seat}", "") for seat in range(6)]
    members = tuple(Member(peer, seat, active=True) for seat, peer in enumerate(peers))
    record = replace(found(peers[0], Settings(), None), members=members)
    chosen = {peer: partner(record, peer.name, ()) for peer in peers}
    assert set(chosen.values()) == set(peers)
    assert all(ours.address[:5] != theirs.address[:5] for ours, theirs in chosen.items())
    assert partner(record, "n0", ("n0", chosen[peers[0]].name)) not in (peers[0], chosen[peers[0]])


@pytest.mark.parametrize(
    ("cost_s", "faults_a_day", "period_s"),
    [(None, 0, 60), (0.001, 1, 30), (2, 24, 120), (8, 24, 240), (100, 1, 1800), (2000, 1, 4000)],
)
def test_the_period_follows_the_cost_and_the_rate_of_faults(cost_s, faults_a_day, period_s):
    assert saving.period_s(cost_s, 24 * 3600, faults_a_day) == period_s


class Alone:
    """One node that takes every order at once."""

    def __init__(self, slots, series=SERIES):
        self.ledger, self.now = Ledger(Stamp("1-a", 1, 1), 0), 0
        self.stock = Stock(series=series, is_open=True, slots=slots)

    def review(self, job=None, **changes):
        self.stock, self.now = replace(self.stock, **changes), self.now + 0.01
        job = job or Job("run", self.stock.series.generation, live=True, size=1)
        self.ledger.review(Scene(job, {"a": self.stock}, ["a"] * job.live, ()), self.now)
        directive = self.ledger.directive
        held = tuple(one for one in self.stock.held if not directive.drops(one.key))
        self.stock = replace(self.stock, held=held)
        return directive

    def takes(self, step, due=False, job=None, final=False):
        series = self.stock.series
        key = Key(series.generation, series.serial, step, final, series.directory, 1)
        return self.review(job, held=(*self.stock.held, Held(key, (0,), (0,), due)), seen=key)

    def answers(self, passed, job=None):
        return self.review(job, holding=(self.review(job).call.token, passed))

    def writes(self, error=""):
        save = self.review().save
        committed = self.stock.committed if error else (save.staging, save.key.step)
        return self.review(written=Outcome(save.token, error), committed=committed)


STOPPING = Job("run", 1, live=True, size=1, winding_down="asked")
PAUSED = Job("run", 1, size=1, paused=True)


def test_the_last_snapshot_stands_in_for_a_called_step_that_never_comes():
    node = Alone(slots=3)
    node.takes(100)
    assert node.answers(100, STOPPING).call.step == 101
    assert node.review(PAUSED, is_open=False).save.key.step == 100


def test_with_one_slot_the_clock_keeps_calling():
    node = Alone(slots=1, series=replace(SERIES, period_s=60))
    node.review()
    for step in (10, 20, 30):
        node.now += 61
        assert node.answers(step - 1).call.step == step
        node.takes(step, due=True)
        assert node.writes().keep == ()


def test_with_one_slot_a_stop_keeps_its_step_while_the_disk_is_failing():
    node = Alone(slots=1)
    node.takes(10, due=True)
    node.writes("full")
    assert node.answers(14, STOPPING).keep == ()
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
    node = Alone(slots=3, series=replace(SERIES, serial=2, directory="second"))
    wanted = node.takes(50).newest
    node.review(series=replace(SERIES, generation=2, start=9, disk_step=9))
    assert wanted in node.takes(9, final=True).keep
    second = replace(SERIES, generation=2, serial=2, directory="second", start=50)
    assert node.review(series=second).newest == wanted


def test_the_last_steps_second_snapshot_takes_no_place_in_the_queue():
    node = Alone(slots=6)
    for step in range(1, 7):
        node.takes(step, due=True)
    assert [key.step for key in node.takes(6, due=True, final=True).keep] == [1, 4, 5, 6]


def test_a_stop_during_the_replay_of_an_earlier_stage_saves_the_later_stages_snapshot():
    node = Alone(slots=3, series=replace(SERIES, serial=2, directory="second", staging="its own"))
    wanted = node.takes(50).newest
    node.review(series=replace(SERIES, generation=2, start=9, disk_step=9))
    save = node.review(replace(PAUSED, generation=2), is_open=False).save
    assert (save.key, save.staging, node.ledger.unsaved) == (wanted, "its own", wanted)
