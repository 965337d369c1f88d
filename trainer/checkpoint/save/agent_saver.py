"""Saves through the agent: the rank fills a buffer, and the agent replicates and writes it."""

import contextlib
import time
from collections import deque
from pathlib import Path

from elasticd.agent.runtime.ipc import snapshot_messages
from elasticd.agent.runtime.ipc.worker_messages import PhaseKind
from elasticd.agent.snapshots import checksums
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.save import intervals
from elasticd.trainer.checkpoint.save.planner import SavePlanner
from elasticd.trainer.checkpoint.save.thread_saver import SAVE_TIMEOUT_S
from elasticd.trainer.checkpoint.snapshot_client import SnapshotClient
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.client import interrupt
from elasticd.trainer.client.phases import library_phase, phase

_BUFFER_WAIT_S = 1.0  # for the leader to release an older snapshot
_ALLOCATE_TIMEOUT_S = 600.0
_TIMING_SAMPLES = 9


class AgentSaver:
    def __init__(
        self,
        planner: SavePlanner,
        stager: Stager,
        client: SnapshotClient,
        snapshot_every: int | None,
    ) -> None:
        self._planner = planner
        self._stager = stager
        self._client = client
        self._barrier = client.barrier
        self._snapshot_every = snapshot_every
        self._step = 0
        self._costs_s: deque[float] = deque(maxlen=_TIMING_SAMPLES)
        # The step and the start time of the latest snapshots.
        self._snapshot_times: deque[tuple[int, float]] = deque(maxlen=_TIMING_SAMPLES)
        self._is_checkpoint_due = False  # the next snapshot is to be saved to disk
        self._is_allocating = False
        self._has_wait_timed_out = False
        # A planner's first payload runs a collective, so no rank may skip it.
        self._has_built_payload = False

    def set_planner(self, planner: SavePlanner) -> None:
        self._planner = planner
        self._has_built_payload = False

    def start_at(self, step: int, staging_dir: Path, is_on_disk: bool) -> None:
        """Counts from `step`. Ignores the other arguments, which rank 0 sends to the agent."""
        self._step = step
        self._snapshot_times.clear()
        self._barrier.advance_to_step(step)

    def step_done(self, step: int, is_due: bool) -> None:
        """Takes a snapshot if one is needed. `is_due` says that the step is to be saved to disk."""
        plan = self._barrier.advance_to_step(step)
        previous_step = self._step
        self._step = step
        if plan.fatal_error:
            raise CheckpointError(plan.fatal_error)
        outcome = self._barrier.pop_barrier(step)
        should_save = is_due or outcome.should_save
        self._is_checkpoint_due = self._is_checkpoint_due or should_save
        interval = self._snapshot_every or plan.snapshot_every or 1
        is_snapshot_due = plan.snapshot_every != 0 and step // interval > previous_step // interval
        is_first = not (self._has_built_payload and self._client.buffer_size)
        if outcome.should_stop:
            self._snapshot_and_stop(step)
        elif should_save or (is_snapshot_due and self._snapshot_every):
            self._take_snapshot(step, wait_s=_BUFFER_WAIT_S)
        elif is_first or (is_snapshot_due and self._client.has_free_buffer):
            self._take_snapshot(step, wait_s=0)
        elif is_snapshot_due:
            self._skip_snapshot(step)

    def finish(self, step: int) -> str:
        """Saves the last step and waits for the disk. Returns the error, or an empty string."""

        def is_saved() -> bool:
            return (self._barrier.plan.durable_step or 0) >= step

        def error() -> str | None:
            return self._barrier.plan.fatal_error or self._barrier.plan.save_error

        # Ranks get their plans at different times, so they may disagree on `is_saved`. The
        # collective must not depend on it.
        if not self._has_built_payload:
            self._planner.build_payload(step)
        if not is_saved():
            self._is_checkpoint_due = True
            self._take_snapshot(step, _ALLOCATE_TIMEOUT_S, final=True)
            self._barrier.wait_for(lambda: is_saved() or error(), SAVE_TIMEOUT_S)
        if is_saved():
            return ""
        return error() or f"the save did not finish within {SAVE_TIMEOUT_S / 60:.0f} minutes"

    def wait(self) -> None:
        self._stager.wait()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a GPU fault is reported elsewhere
            self._stager.wait()
        self._client.close()

    @library_phase("stopping", None, PhaseKind.STOPPING)
    def _snapshot_and_stop(self, step: int) -> None:
        self._take_snapshot(step, _ALLOCATE_TIMEOUT_S)
        self._stager.wait()
        self._barrier.wait_for_stop()

    def _take_snapshot(self, step: int, wait_s: float, final: bool = False) -> None:
        """Copies the state to a free buffer, or skips the snapshot if none is free within `wait_s`.

        A buffer in use is never overwritten, because it may hold the only complete snapshot.
        """
        client = self._client
        planning_began = time.monotonic()
        payload = self._planner.build_payload(step)
        self._has_built_payload = True
        planning_s = time.monotonic() - planning_began
        if checksums.size_with_checksums(payload.size) > client.buffer_size:
            self._stager.detect_device(payload)
            client.request_buffers(payload.buffer_size)
            self._is_allocating = True
        if wait_s and not client.has_free_buffer:
            self._wait_for_buffer(wait_s)
        if not client.has_free_buffer:
            self._skip_snapshot(step)
            return
        copy_began = time.monotonic()
        buffer_id, buffer = client.take_buffer()
        self._snapshot_times.append((step, copy_began))
        filled = snapshot_messages.BufferFilled(
            buffer_id=buffer_id,
            step=step,
            final=final,
            is_due_for_save=self._is_checkpoint_due,
            size=payload.size,
            float_ranges=payload.layout.float_ranges,
            snapshot_every=self._snapshot_every or self._affordable_interval(),
        )

        def publish() -> None:
            # On a GPU, the copy may have waited for kernels that were then aborted.
            if not (self._stager.is_async and interrupt.requested.is_set()):
                client.send(filled)

        self._stager.stage(payload, buffer, publish)
        self._costs_s.append(planning_s + time.monotonic() - copy_began)
        self._is_checkpoint_due = self._is_allocating = self._has_wait_timed_out = False

    def _affordable_interval(self) -> int:
        first_step, first_at = self._snapshot_times[0]
        last_step, last_at = self._snapshot_times[-1]
        step_s = (last_at - first_at) / max(1, last_step - first_step)
        return intervals.snapshot_interval(self._costs_s, step_s)

    def _skip_snapshot(self, step: int) -> None:
        self._stager.wait()  # so that an earlier snapshot is reported first
        self._client.send(snapshot_messages.SnapshotSkipped(step))

    def _wait_for_buffer(self, wait_s: float) -> None:
        """Waits for a free buffer. A short wait ends early if the agent expects none to come."""
        client = self._client
        may_skip = wait_s <= _BUFFER_WAIT_S

        def is_over() -> bool:
            return client.has_free_buffer or (may_skip and client.plan.is_out_of_buffers)

        if self._is_allocating or not may_skip:
            with phase("waiting for memory for a snapshot", 2 * _ALLOCATE_TIMEOUT_S):
                self._barrier.wait_for(is_over, _ALLOCATE_TIMEOUT_S)
            self._is_allocating = False
        elif not self._has_wait_timed_out:  # after one timeout, do not stall every step
            self._barrier.wait_for(is_over, wait_s)
            self._has_wait_timed_out = not client.has_free_buffer
