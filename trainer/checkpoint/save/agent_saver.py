"""Under an agent: fills the slots that it lends. It sees to replicas and the disk by itself."""

import contextlib
import time
from collections import deque
from pathlib import Path

from elasticd.agent.runtime.ipc import snapshot_messages
from elasticd.agent.snapshots import checksums
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.save import intervals
from elasticd.trainer.checkpoint.save.planner import SavePlanner
from elasticd.trainer.checkpoint.save.thread_saver import SAVE_TIMEOUT_S
from elasticd.trainer.checkpoint.snapshot_client import SnapshotClient
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.client import interrupt
from elasticd.trainer.client.phases import phase

_BUFFER_WAIT_S = 1.0  # for the leader to say that an older snapshot can go
_ALLOCATE_TIMEOUT_S = 600.0


class AgentSaver:
    def __init__(
        self, capturer: SavePlanner, copier: Stager, desk: SnapshotClient, every: int | None
    ) -> None:
        self._planner = capturer
        self._stager = copier
        self._client = desk
        self._snapshot_every = every
        self._costs_s: deque[float] = deque(maxlen=9)
        self._is_checkpoint_due = False  # the next snapshot is for the disk
        self._is_allocating = self._has_wait_timed_out = False
        self._has_captured = False  # the first capture is collective, so no rank may skip it

    def set_planner(self, capturer: SavePlanner) -> None:
        self._planner, self._has_captured = capturer, False

    def start_at(self, step: int, staging: Path, is_on_disk: bool) -> None:
        """The agent learns of the staging folder and the disk's steps from the first rank."""
        self._step = step
        self._snapshot_times: deque[tuple[int, float]] = deque(maxlen=9)  # at the last snapshots
        self._client.advance_to_step(step)

    def step_done(self, step: int, is_due: bool) -> None:
        orders, last, self._step = self._client.advance_to_step(step), self._step, step
        if orders.fatal_error:
            raise CheckpointError(orders.fatal_error)
        is_called, stops = self._client.pop_barrier(step)
        every = (
            0 if orders.snapshot_every == 0 else self._snapshot_every or orders.snapshot_every or 1
        )
        is_turn = every and step // every > last // every
        self._is_checkpoint_due = self._is_checkpoint_due or is_due or is_called
        if stops:
            self._snapshot_and_stop(step)
        elif is_due or is_called or (is_turn and self._snapshot_every):
            self._take_snapshot(step, patience_s=_BUFFER_WAIT_S)
        elif not (self._has_captured and self._client.buffer_size) or (
            is_turn and self._client.has_free_buffer
        ):
            self._take_snapshot(step, patience_s=0)
        elif is_turn:
            self._skip_snapshot(step)

    def finish(self, step: int) -> str:
        """Returns why the step is not on disk."""
        desk = self._client

        def is_saved() -> bool:
            return (desk.plan.durable_step or 0) >= step

        if not self._has_captured:
            self._planner.build_payload(
                step
            )  # ranks may differ on `is_saved`, which is news to them
        if not is_saved():
            self._is_checkpoint_due = True
            self._take_snapshot(step, _ALLOCATE_TIMEOUT_S, final=True)
            desk.wait_for(
                lambda: is_saved() or desk.plan.save_error or desk.plan.fatal_error, SAVE_TIMEOUT_S
            )
        late = f"it was not on disk after {SAVE_TIMEOUT_S / 60:.0f} minutes"
        return "" if is_saved() else desk.plan.fatal_error or desk.plan.save_error or late

    def wait(self) -> None:
        self._stager.wait()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a broken GPU has its own report
            self._stager.wait()
        self._client.close()

    @phase("stopping", None)
    def _snapshot_and_stop(self, step: int) -> None:
        self._take_snapshot(step, _ALLOCATE_TIMEOUT_S)
        self._stager.wait()
        self._client.wait_for_stop()

    def _take_snapshot(self, step: int, patience_s: float, final: bool = False) -> None:
        """Without a free slot it is skipped, since an older one may be the only whole one."""
        desk, began = self._client, time.monotonic()
        contents, self._has_captured = self._planner.build_payload(step), True
        cost_s = time.monotonic() - began
        if checksums.size_with_checksums(contents.size) > desk.buffer_size:
            self._stager.detect_device(contents)
            desk.request_buffers(contents.buffer_size)
            self._is_allocating = True
        if patience_s and not desk.has_free_buffer:
            self._wait_for_buffer(patience_s)
        if not desk.has_free_buffer:
            self._skip_snapshot(step)
            return
        began, (number, slot) = time.monotonic(), desk.take_buffer()
        self._snapshot_times.append((step, began))
        first_step, first_at = self._snapshot_times[0]
        step_s = (began - first_at) / max(1, step - first_step)
        every = self._snapshot_every or intervals.snapshot_interval(self._costs_s, step_s)
        about = (
            step,
            final,
            self._is_checkpoint_due,
            contents.size,
            contents.layout.float_ranges,
            every,
        )

        def publish() -> None:
            # On a GPU, the copy may have waited for kernels that were then aborted.
            if not (self._stager.is_async and interrupt.requested.is_set()):
                desk.send(snapshot_messages.BufferFilled(number, *about))

        self._stager.stage(contents, slot, publish)
        self._costs_s.append(cost_s + time.monotonic() - began)
        self._is_checkpoint_due = self._is_allocating = self._has_wait_timed_out = False

    def _skip_snapshot(self, step: int) -> None:
        self._stager.wait()  # an earlier step is reported first
        self._client.send(snapshot_messages.SnapshotSkipped(step))

    def _wait_for_buffer(self, patience_s: float) -> None:
        desk = self._client
        if self._is_allocating or patience_s > _BUFFER_WAIT_S:
            may_skip = patience_s <= _BUFFER_WAIT_S
            with phase("waiting for memory for a snapshot", 2 * _ALLOCATE_TIMEOUT_S):
                desk.wait_for(
                    lambda: desk.has_free_buffer or (may_skip and desk.plan.is_out_of_buffers),
                    _ALLOCATE_TIMEOUT_S,
                )
            self._is_allocating = False
        elif not self._has_wait_timed_out:
            desk.wait_for(lambda: desk.has_free_buffer or desk.plan.is_out_of_buffers, patience_s)
            self._has_wait_timed_out = not desk.has_free_buffer
