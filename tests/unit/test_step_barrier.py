"""A rank's side of the agreement on a step to save, against a scripted agent."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from elasticd.agent.guest.connection import Connection
from elasticd.agent.snapshots.messages import Holding, Opened, Orders
from elasticd.trainer.checkpoint import desk as desks
from elasticd.trainer.checkpoint.copier import Copier
from elasticd.trainer.link import Link
from tests.harness import wait_until


@pytest.fixture
def rank():
    """A rank that has passed step 10, and holds for call 1."""
    ours, theirs = socket.socketpair()
    desk = desks.Desk(Link(Connection(ours), "run", 1), Opened(True, "a"), Copier([]))
    with ours, theirs, contextlib.closing(desk):
        desk.agent = Connection(theirs)
        desk.pass_step(10)
        yield desk


def order(rank, **fields):
    rank.agent.send(Orders(**fields))
    wait_until(lambda: rank.orders == Orders(**fields))


def answer(rank, step):
    rank.pass_step(step)
    return rank.answer_call(step)


def test_a_rank_holds_until_the_step_is_named(rank):
    order(rank, call=1)
    assert rank.agent.receive()[0] == Holding(1, 10)
    with ThreadPoolExecutor(1) as pool:
        passing = pool.submit(answer, rank, 11)
        assert wait([passing], timeout=0.2).not_done
        order(rank, call=1, call_step=11, call_stops=True, called_step=11)
        assert passing.result() == (True, True)
    assert answer(rank, 12) == (False, False)


def test_a_rank_that_gave_up_holding_never_saves_late(rank, monkeypatch):
    monkeypatch.setattr(desks, "_HOLD_S", 0.01)
    order(rank, call=1)
    assert answer(rank, 11) == (False, False)
    order(rank, call=1, call_step=11, called_step=11)
    assert answer(rank, 12) == (False, False)


def test_a_step_stays_called_when_the_next_call_overtakes_the_news(rank):
    order(rank, call=1)
    order(rank, call=2, call_stops=True, called_step=11)
    order(rank, call=2, call_step=12, call_stops=True, called_step=12)
    assert [answer(rank, step) for step in (11, 12)] == [(True, False), (True, True)]
