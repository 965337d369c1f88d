"""The leader's ledger, against model nodes whose every message and errand is late at random."""

import random
from dataclasses import replace

import pytest

from elasticd.agent.core import saving
from elasticd.agent.core.ledger import Ledger, Scene
from elasticd.agent.core.partners import partner
from elasticd.agent.core.record import Job, Member, Peer, Settings, Stamp, found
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
