"""A Checkpointer's line to its agent. A thread listens, so that a rank answers in mid-step."""

import contextlib
import os
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from elasticd.agent.runtime.ipc import framing, snapshot_messages
from elasticd.trainer.checkpoint.snapshot_format import MappedBuffer
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.client import connection
from elasticd.trainer.client.connection import AgentConnection
from elasticd.trainer.client.phases import phase
from elasticd.trainer.client.slurm_signals import SlurmSignalGuard

EXIT_STOPPED = 75
_BARRIER_TIMEOUT_S = (
    120.0  # the leader names the step or withdraws the call within seconds, unless it is lost
)
_CLOSE_TIMEOUT_S = 3.0
_REPLY_TIMEOUT_S = 3600.0


_open_clients: weakref.WeakSet["SnapshotClient"] = weakref.WeakSet()  # of this process
os.register_at_fork(after_in_child=_open_clients.clear)


def open_session(
    request: snapshot_messages.OpenSession, copier: Stager
) -> tuple[AgentConnection | None, "SnapshotClient | None"]:
    """Opens a session with the agent.

    There is no link without an agent, or in a program that a training worker has started, such as
    an evaluation. There is no desk if this process has one already, or counts ranks in its own way.
    """
    agent = connection.connect()
    if agent is None:
        return None, None
    agent.send(request)
    opened, _ = agent.connection.receive()
    assert isinstance(opened, snapshot_messages.SessionOpened)
    if opened.has_open_session and not _open_clients:
        agent.connection.close()
        return None, None
    return agent, SnapshotClient(agent, opened, copier) if opened.is_admitted else None


class SnapshotClient:
    def __init__(
        self, link: AgentConnection, opened: snapshot_messages.SessionOpened, copier: Stager
    ) -> None:
        self.node = opened.node
        self.history = opened  # what the job remembers about the directory
        self.send = link.send
        self.plan = snapshot_messages.RankPlan()
        self.buffer_size = 0
        self._connection = link.connection
        self._stager = copier
        self._changed = threading.Condition()
        self._last_step = 0
        self._barrier_deadline = 0.0
        self._buffers: dict[int, MappedBuffer] = {}  # by number
        self._free_ids: list[int] = []
        self._replies: queue.Queue[tuple[framing.IpcMessage | None, list[int]]] = queue.Queue(
            maxsize=8
        )
        self._is_disconnected = False
        self._barrier_steps: dict[int, bool] = {}  # those ahead, and whether each is for a stop
        self._signal_guard = SlurmSignalGuard()
        self._thread = threading.Thread(target=self._listen, name="elasticd-desk", daemon=True)
        self._thread.start()
        _open_clients.add(self)

    def reopen(self, request: snapshot_messages.OpenSession) -> None:
        """Begins a new series, once the agent has all of this one's snapshots."""
        self._stager.wait()
        self._release_buffers(0)
        opened, _ = self._request(request, [])
        assert isinstance(opened, snapshot_messages.SessionOpened)
        self.history = opened

    def list_snapshots(self) -> list[dict[str, Any]]:
        found, _ = self._request(snapshot_messages.ListSnapshots(), [])
        assert isinstance(found, snapshot_messages.SnapshotList)
        if found.error:
            raise ConnectionError(found.error)
        return found.snapshots

    def fetch_shard(self, order: snapshot_messages.FetchShard, into: int | None) -> int | None:
        fetched, fds = self._request(order, [] if into is None else [into])
        assert isinstance(fetched, snapshot_messages.ShardFetched)
        if fetched.error:
            raise OSError(fetched.error)
        return fds[0] if fds else None

    def advance_to_step(self, step: int) -> snapshot_messages.RankPlan:
        """Returns the orders for that step. No call can name it afterwards."""
        if self._is_barrier_pending() and time.monotonic() < self._barrier_deadline:
            with phase("agreeing on a step to save", 2 * _BARRIER_TIMEOUT_S):
                self._wait_for_barrier_step()
        with self._changed:
            self._wait_for_barrier_step()  # one may have begun just now
            self._last_step = step
            return self.plan

    def pop_barrier(self, step: int) -> tuple[bool, bool]:
        """Returns whether the step just passed was called for, and whether the job stops at it."""
        with self._changed:
            reached = [called for called in self._barrier_steps if called <= step]
            stops = [self._barrier_steps.pop(called) for called in reached]
        return bool(reached), any(stops)

    def wait_for_stop(self) -> NoReturn:
        """The other ranks may still need this one's connections to finish the step."""
        self.send(snapshot_messages.ReadyToStop())
        self.wait_for(lambda: self.plan.should_exit, _REPLY_TIMEOUT_S)
        raise SystemExit(EXIT_STOPPED)

    def wait_for(self, condition: Callable[[], object], timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._is_disconnected, timeout_s)

    def request_buffers(self, size: int) -> None:
        self._release_buffers(size)
        self.send(snapshot_messages.RequestBuffers(size))

    @property
    def has_free_buffer(self) -> bool:
        return bool(self._free_ids)

    def take_buffer(self) -> tuple[int, MappedBuffer]:
        with self._changed:
            number = self._free_ids.pop()
            return number, self._buffers[number]

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join(_CLOSE_TIMEOUT_S)
        _open_clients.discard(self)
        self._buffers.clear()
        self._signal_guard.restore()

    def _release_buffers(self, next_size: int) -> None:
        with self._changed:
            self.buffer_size, self._free_ids, old, self._buffers = next_size, [], self._buffers, {}
        self._stager.wait()
        for slot in old.values():
            self._stager.unpin(slot)

    def _wait_for_barrier_step(self) -> None:
        """Waits until the leader has named the step of the open call, or withdrawn it."""
        with self._changed:
            while self._is_barrier_pending() and not self._is_disconnected:
                if not self._changed.wait(max(0, self._barrier_deadline - time.monotonic())):
                    return

    def _is_barrier_pending(self) -> bool:
        return bool(self.plan.barrier_id) and self.plan.barrier_step is None

    def _request(
        self, question: framing.IpcMessage, fds: list[int]
    ) -> tuple[framing.IpcMessage, list[int]]:
        self._connection.send(question, fds)
        with contextlib.suppress(queue.Empty):
            answer, fds = self._replies.get(timeout=_REPLY_TIMEOUT_S)
            if answer is not None:
                return answer, fds
        raise ConnectionError("the agent does not answer")

    def _listen(self) -> None:
        try:
            while True:
                message, fds = self._connection.receive(None)
                if isinstance(message, snapshot_messages.RankPlan):
                    self._apply_plan(message)
                elif isinstance(message, snapshot_messages.GrantBuffer):
                    self._accept_buffer(message, fds[0])
                else:
                    if isinstance(message, snapshot_messages.SessionOpened):
                        self._apply_plan(snapshot_messages.RankPlan())
                        self._barrier_steps.clear()
                    self._replies.put_nowait((message, fds))
        except ConnectionError:
            pass
        finally:
            with self._changed:
                self._is_disconnected = True
                self._changed.notify_all()
            self._replies.put_nowait((None, []))

    def _apply_plan(self, orders: snapshot_messages.RankPlan) -> None:
        with self._changed:
            is_new_call, self.plan = orders.barrier_id != self.plan.barrier_id, orders
            self._add_barrier_steps(orders)
            if is_new_call and self._is_barrier_pending():
                self._barrier_deadline = time.monotonic() + _BARRIER_TIMEOUT_S
                self.send(snapshot_messages.BarrierReached(orders.barrier_id, self._last_step))
            self._changed.notify_all()
        if orders.should_exit:
            self._signal_guard.terminate()

    def _add_barrier_steps(self, orders: snapshot_messages.RankPlan) -> None:
        """A step stays called when a later call replaces its own, as other ranks may have saved it.

        A step that this rank has passed is ignored, since a later one would not be the others'.
        """
        if orders.last_barrier_step is not None and orders.last_barrier_step > self._last_step:
            self._barrier_steps.setdefault(orders.last_barrier_step, False)
        if orders.barrier_step is not None and orders.barrier_step > self._last_step:
            self._barrier_steps[orders.barrier_step] = orders.stops_at_barrier

    def _accept_buffer(self, loan: snapshot_messages.GrantBuffer, fd: int) -> None:
        slot = self._buffers.get(loan.buffer_id)
        if slot is None and loan.size == self.buffer_size:
            self._stager.pin(slot := MappedBuffer(fd))
        os.close(fd)
        with self._changed:
            if slot and loan.size == self.buffer_size:
                self._buffers[loan.buffer_id] = slot
                self._free_ids.append(loan.buffer_id)
                self._changed.notify_all()
