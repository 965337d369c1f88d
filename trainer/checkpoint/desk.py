"""A Checkpointer's line to its agent. A thread listens, so that a rank answers in mid-step."""

import contextlib
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from elasticd.agent.guest import wire
from elasticd.agent.snapshots import messages
from elasticd.trainer.checkpoint.copier import Copier
from elasticd.trainer.checkpoint.snapshot import Slot
from elasticd.trainer.link import Link
from elasticd.trainer.shield import Shield

EXIT_STOPPED = 75
_HOLD_S = 3.0  # longer than the leader waits for all ranks to hold
_ANSWER_S = 3600.0


class Desk:
    def __init__(self, link: Link, node: str, copier: Copier) -> None:
        self.node = node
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
        self._answered_call = 0
        self._shield = Shield()
        self._thread = threading.Thread(target=self._listen, name="elasticd-desk", daemon=True)
        self._thread.start()

    @classmethod
    def open(cls, link: Link, request: messages.Open, copier: Copier) -> "Desk | None":
        """None if this worker has one already."""
        link.tell(request)
        opened, _ = link.connection.receive()
        assert isinstance(opened, messages.Opened)
        return cls(link, opened.node, copier) if opened.is_admitted else None

    def reopen(self, request: messages.Open) -> None:
        """Begins a new series, once the agent has all of this one's snapshots."""
        self._copier.wait()
        self._give_slots_back(0)
        self._ask(request, [])

    def find(self) -> list[dict[str, Any]]:
        found, _ = self._ask(messages.Find(), [])
        assert isinstance(found, messages.Found)
        return found.snapshots

    def fetch(self, order: messages.Fetch, into: int | None) -> int | None:
        fetched, fds = self._ask(order, [] if into is None else [into])
        assert isinstance(fetched, messages.Fetched)
        if fetched.error:
            raise OSError(fetched.error)
        return fds[0] if fds else None

    def pass_step(self, step: int) -> messages.Orders:
        """Returns the orders for that step. No call can name it afterwards."""
        with self._changed:
            if self._is_holding():
                patience_s = self._hold_until - time.monotonic()
                self._changed.wait_for(lambda: not self._is_holding(), patience_s)
            self._passed = step
            return self.orders

    def answer_call(self, orders: messages.Orders, step: int) -> bool:
        """Is this the step that was called for? It is true once for each call."""
        is_called = orders.call != self._answered_call and step >= (orders.call_step or step + 1)
        if is_called:
            self._answered_call = orders.call
        return is_called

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
        self._thread.join(_HOLD_S)
        self._slots.clear()
        self._shield.lower()

    def _give_slots_back(self, next_size: int) -> None:
        with self._changed:
            self.slot_size, self._free, old, self._slots = next_size, [], self._slots, {}
        self._copier.wait()
        for slot in old.values():
            self._copier.unpin(slot)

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
            if is_new_call and self._is_holding():
                self._hold_until = time.monotonic() + _HOLD_S
                self.tell(messages.Holding(orders.call, self._passed))
            self._changed.notify_all()
        if orders.is_dismissed:
            self._shield.give_way()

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
