"""A rank's side of the agreement on a step to save, against a scripted agent."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from elasticd.agent.runtime.ipc.connection import IpcConnection
from elasticd.agent.runtime.ipc.snapshot_messages import BarrierReached, RankPlan, SessionOpened
from elasticd.trainer.checkpoint import snapshot_client as desks
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.client.connection import AgentConnection
from tests.harness import wait_until


@pytest.fixture
def rank():
    """A rank that has passed step 10, and holds for call 1."""
    ours, theirs = socket.socketpair()
    desk = desks.SnapshotClient(
        AgentConnection(IpcConnection(ours), "run", 1), SessionOpened(True, "a"), Stager([])
    )
    with ours, theirs, contextlib.closing(desk):
        desk.agent = IpcConnection(theirs)
        desk.advance_to_step(10)
        yield desk


def order(rank, **fields):
    rank.agent.send(RankPlan(**fields))
    wait_until(lambda: rank.plan == RankPlan(**fields))


def answer(rank, step):
    rank.advance_to_step(step)
    return rank.pop_barrier(step)


def test_a_rank_holds_until_the_step_is_named(rank):
    order(rank, barrier_id=1)
    assert rank.agent.receive()[0] == BarrierReached(1, 10)
    with ThreadPoolExecutor(1) as pool:
        passing = pool.submit(answer, rank, 11)
        assert wait([passing], timeout=0.2).not_done
        order(rank, barrier_id=1, barrier_step=11, stops_at_barrier=True, last_barrier_step=11)
        assert passing.result() == (True, True)
    assert answer(rank, 12) == (False, False)


def test_a_rank_that_gave_up_holding_never_saves_late(rank, monkeypatch):
    monkeypatch.setattr(desks, "_BARRIER_TIMEOUT_S", 0.01)
    order(rank, barrier_id=1)
    assert answer(rank, 11) == (False, False)
    order(rank, barrier_id=1, barrier_step=11, last_barrier_step=11)
    assert answer(rank, 12) == (False, False)


def test_a_step_stays_called_when_the_next_call_overtakes_the_news(rank):
    order(rank, barrier_id=1)
    order(rank, barrier_id=2, stops_at_barrier=True, last_barrier_step=11)
    order(rank, barrier_id=2, barrier_step=12, stops_at_barrier=True, last_barrier_step=12)
    assert [answer(rank, step) for step in (11, 12)] == [(True, False), (True, True)]
