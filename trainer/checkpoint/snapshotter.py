"""Under an agent: fills the slots that it lends. It sees to replicas and the disk by itself."""

import contextlib
import time
from collections import deque
from pathlib import Path

from elasticd.agent.snapshots import blocks, messages
from elasticd.trainer.checkpoint import cadence
from elasticd.trainer.checkpoint.capture import Capturer
from elasticd.trainer.checkpoint.copier import Copier
from elasticd.trainer.checkpoint.desk import Desk
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.saver import SAVE_S
from elasticd.trainer.phases import phase
from elasticd.trainer.restart import unwinding

_SLOT_S = 1.0  # for the leader to say that an older snapshot can go
_ALLOCATE_S = 600.0


class Snapshotter:
    def __init__(self, capturer: Capturer, copier: Copier, desk: Desk, every: int | None) -> None:
        self._capturer = capturer
        self._copier = copier
        self._desk = desk
        self._every = every
        self._costs_s: deque[float] = deque(maxlen=9)
        self._is_due = False  # the next snapshot is for the disk
        self._is_allocating = self._is_late = False
        self._has_captured = False  # the first capture is collective, so no rank may skip it

    def use(self, capturer: Capturer) -> None:
        self._capturer, self._has_captured = capturer, False

    def begin(self, step: int, staging: Path, is_on_disk: bool) -> None:
        """The agent learns of the staging folder and the disk's steps from the first rank."""
        self._step = step
        self._timed: deque[tuple[int, float]] = deque(maxlen=9)  # at the last snapshots
        self._desk.pass_step(step)

    def step_done(self, step: int, is_due: bool) -> None:
        orders, last, self._step = self._desk.pass_step(step), self._step, step
        if orders.fatal:
            raise CheckpointError(orders.fatal)
        is_called, stops = self._desk.answer_call(step)
        every = 0 if orders.every == 0 else self._every or orders.every or 1
        is_turn = every and step // every > last // every
        self._is_due = self._is_due or is_due or is_called
        if stops:
            self._park(step)
        elif is_due or is_called or (is_turn and self._every):
            self._take(step, patience_s=_SLOT_S)
        elif not (self._has_captured and self._desk.slot_size) or (is_turn and self._desk.has_slot):
            self._take(step, patience_s=0)
        elif is_turn:
            self._skip(step)

    def finish(self, step: int) -> str:
        """Returns why the step is not on disk."""
        desk = self._desk

        def is_saved() -> bool:
            return (desk.orders.durable_step or 0) >= step

        if not self._has_captured:
            self._capturer.capture(step)  # ranks may differ on `is_saved`, which is news to them
        if not is_saved():
            self._is_due = True
            self._take(step, _ALLOCATE_S, final=True)
            desk.wait_for(lambda: is_saved() or desk.orders.failure or desk.orders.fatal, SAVE_S)
        late = f"it was not on disk after {SAVE_S / 60:.0f} minutes"
        return "" if is_saved() else desk.orders.fatal or desk.orders.failure or late

    def wait(self) -> None:
        self._copier.wait()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a broken GPU has its own report
            self._copier.wait()
        self._desk.close()

    @phase("stopping", None)
    def _park(self, step: int) -> None:
        self._take(step, _ALLOCATE_S)
        self._copier.wait()
        self._desk.park()

    def _take(self, step: int, patience_s: float, final: bool = False) -> None:
        """Without a free slot it is skipped, since an older one may be the only whole one."""
        desk, began = self._desk, time.monotonic()
        contents, self._has_captured = self._capturer.capture(step), True
        cost_s = time.monotonic() - began
        if blocks.sealed_size(contents.size) > desk.slot_size:
            self._copier.notice(contents)
            desk.need_slots(contents.slot_size)
            self._is_allocating = True
        if patience_s and not desk.has_slot:
            self._await_slot(patience_s)
        if not desk.has_slot:
            self._skip(step)
            return
        began, (number, slot) = time.monotonic(), desk.take_slot()
        self._timed.append((step, began))
        first_step, first_at = self._timed[0]
        step_s = (began - first_at) / max(1, step - first_step)
        every = self._every or cadence.snapshot_every(self._costs_s, step_s)
        about = (step, final, self._is_due, contents.size, contents.layout.floats, every)

        def publish() -> None:
            # On a GPU, the copy may have waited for kernels that were then aborted.
            if not (self._copier.is_deferred and unwinding.is_ordered.is_set()):
                desk.tell(messages.Filled(number, *about))

        self._copier.copy(contents, slot, publish)
        self._costs_s.append(cost_s + time.monotonic() - began)
        self._is_due = self._is_allocating = self._is_late = False

    def _skip(self, step: int) -> None:
        self._copier.wait()  # an earlier step is reported first
        self._desk.tell(messages.Skipped(step))

    def _await_slot(self, patience_s: float) -> None:
        desk = self._desk
        if self._is_allocating or patience_s > _SLOT_S:
            may_skip = patience_s <= _SLOT_S
            with phase("waiting for memory for a snapshot", 2 * _ALLOCATE_S):
                desk.wait_for(
                    lambda: desk.has_slot or (may_skip and desk.orders.is_full), _ALLOCATE_S
                )
            self._is_allocating = False
        elif not self._is_late:
            desk.wait_for(lambda: desk.has_slot or desk.orders.is_full, patience_s)
            self._is_late = not desk.has_slot
