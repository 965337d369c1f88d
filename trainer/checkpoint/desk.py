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

from elasticd.agent.guest import wire
from elasticd.agent.snapshots import messages
from elasticd.trainer import link
from elasticd.trainer.checkpoint.copier import Copier
from elasticd.trainer.checkpoint.snapshot import Slot
from elasticd.trainer.link import Link
from elasticd.trainer.phases import phase
from elasticd.trainer.shield import Shield

EXIT_STOPPED = 75
_HOLD_S = 120.0  # the leader names the step or withdraws the call within seconds, unless it is lost
_CLOSE_S = 3.0
_ANSWER_S = 3600.0


_open_desks: weakref.WeakSet["Desk"] = weakref.WeakSet()  # of this process
os.register_at_fork(after_in_child=_open_desks.clear)


def connect(request: messages.Open, copier: Copier) -> tuple[Link | None, "Desk | None"]:
    """Opens a session with the agent.

    There is no link without an agent, or in a program that a training worker has started, such as
    an evaluation. There is no desk if this process has one already, or counts ranks in its own way.
    """
    agent = link.connect()
    if agent is None:
        return None, None
    agent.tell(request)
    opened, _ = agent.connection.receive()
    assert isinstance(opened, messages.Opened)
    if opened.is_occupied and not _open_desks:
        agent.connection.close()
        return None, None
    return agent, Desk(agent, opened, copier) if opened.is_admitted else None


class Desk:
    def __init__(self, link: Link, opened: messages.Opened, copier: Copier) -> None:
        self.node = opened.node
        self.history = opened  # what the job remembers about the directory
        self.tell = link.tell
        self.orders = messages.Orders()
        self.slot_size = 0
        self._connection = link.connection
        self._copier = copier
        self._changed = threading.Condition()
        self._passed = 0
        self._hold_until = 0.0
        self._slots: dict[int, Slot] = {}  # by number
        self._free: list[int] = []
        self._answers: queue.Queue[tuple[wire.Message | None, list[int]]] = queue.Queue(maxsize=8)
        self._is_cut_off = False
        self._called_steps: dict[int, bool] = {}  # those ahead, and whether each is for a stop
        self._shield = Shield()
        self._thread = threading.Thread(target=self._listen, name="elasticd-desk", daemon=True)
        self._thread.start()
        _open_desks.add(self)

    def reopen(self, request: messages.Open) -> None:
        """Begins a new series, once the agent has all of this one's snapshots."""
        self._copier.wait()
        self._give_slots_back(0)
        opened, _ = self._ask(request, [])
        assert isinstance(opened, messages.Opened)
        self.history = opened

    def find(self) -> list[dict[str, Any]]:
        found, _ = self._ask(messages.Find(), [])
        assert isinstance(found, messages.Found)
        if found.error:
            raise ConnectionError(found.error)
        return found.snapshots

    def fetch(self, order: messages.Fetch, into: int | None) -> int | None:
        fetched, fds = self._ask(order, [] if into is None else [into])
        assert isinstance(fetched, messages.Fetched)
        if fetched.error:
            raise OSError(fetched.error)
        return fds[0] if fds else None

    def pass_step(self, step: int) -> messages.Orders:
        """Returns the orders for that step. No call can name it afterwards."""
        if self._is_holding() and time.monotonic() < self._hold_until:
            with phase("agreeing on a step to save", 2 * _HOLD_S):
                self._wait_for_call()
        with self._changed:
            self._wait_for_call()  # one may have begun just now
            self._passed = step
            return self.orders

    def answer_call(self, step: int) -> tuple[bool, bool]:
        """Returns whether the step just passed was called for, and whether the job stops at it."""
        with self._changed:
            reached = [called for called in self._called_steps if called <= step]
            stops = [self._called_steps.pop(called) for called in reached]
        return bool(reached), any(stops)

    def park(self) -> NoReturn:
        """The other ranks may still need this one's connections to finish the step."""
        self.tell(messages.Parked())
        self.wait_for(lambda: self.orders.is_dismissed, _ANSWER_S)
        raise SystemExit(EXIT_STOPPED)

    def wait_for(self, condition: Callable[[], object], timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._is_cut_off, timeout_s)

    def need_slots(self, size: int) -> None:
        self._give_slots_back(size)
        self.tell(messages.NeedSlots(size))

    @property
    def has_slot(self) -> bool:
        return bool(self._free)

    def take_slot(self) -> tuple[int, Slot]:
        with self._changed:
            number = self._free.pop()
            return number, self._slots[number]

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join(_CLOSE_S)
        _open_desks.discard(self)
        self._slots.clear()
        self._shield.lower()

    def _give_slots_back(self, next_size: int) -> None:
        with self._changed:
            self.slot_size, self._free, old, self._slots = next_size, [], self._slots, {}
        self._copier.wait()
        for slot in old.values():
            self._copier.unpin(slot)

    def _wait_for_call(self) -> None:
        """Waits until the leader has named the step of the open call, or withdrawn it."""
        with self._changed:
            while self._is_holding() and not self._is_cut_off:
                if not self._changed.wait(max(0, self._hold_until - time.monotonic())):
                    return

    def _is_holding(self) -> bool:
        return bool(self.orders.call) and self.orders.call_step is None

    def _ask(self, question: wire.Message, fds: list[int]) -> tuple[wire.Message, list[int]]:
        self._connection.send(question, fds)
        with contextlib.suppress(queue.Empty):
            answer, fds = self._answers.get(timeout=_ANSWER_S)
            if answer is not None:
                return answer, fds
        raise ConnectionError("the agent does not answer")

    def _listen(self) -> None:
        try:
            while True:
                message, fds = self._connection.receive(None)
                if isinstance(message, messages.Orders):
                    self._obey(message)
                elif isinstance(message, messages.Lend):
                    self._borrow(message, fds[0])
                else:
                    if isinstance(message, messages.Opened):
                        self._obey(messages.Orders())
                        self._called_steps.clear()
                    self._answers.put_nowait((message, fds))
        except ConnectionError:
            pass
        finally:
            with self._changed:
                self._is_cut_off = True
                self._changed.notify_all()
            self._answers.put_nowait((None, []))

    def _obey(self, orders: messages.Orders) -> None:
        with self._changed:
            is_new_call, self.orders = orders.call != self.orders.call, orders
            self._note_called_steps(orders)
            if is_new_call and self._is_holding():
                self._hold_until = time.monotonic() + _HOLD_S
                self.tell(messages.Holding(orders.call, self._passed))
            self._changed.notify_all()
        if orders.is_dismissed:
            self._shield.give_way()

    def _note_called_steps(self, orders: messages.Orders) -> None:
        """A step stays called when a later call replaces its own, as other ranks may have saved it.

        A step that this rank has passed is ignored, since a later one would not be the others'.
        """
        if orders.called_step is not None and orders.called_step > self._passed:
            self._called_steps.setdefault(orders.called_step, False)
        if orders.call_step is not None and orders.call_step > self._passed:
            self._called_steps[orders.call_step] = orders.call_stops

    def _borrow(self, loan: messages.Lend, fd: int) -> None:
        slot = self._slots.get(loan.slot)
        if slot is None and loan.size == self.slot_size:
            self._copier.pin(slot := Slot(fd))
        os.close(fd)
        with self._changed:
            if slot and loan.size == self.slot_size:
                self._slots[loan.slot] = slot
                self._free.append(loan.slot)
                self._changed.notify_all()
