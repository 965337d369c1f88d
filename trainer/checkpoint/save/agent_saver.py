"""Saves through the agent: the rank fills a buffer, and the agent replicates and writes it."""

import contextlib
import time
from pathlib import Path

from elasticd.agent.runtime.ipc import snapshot_messages
from elasticd.agent.runtime.ipc.worker_messages import PhaseKind
from elasticd.agent.snapshots import checksums
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.save import intervals
from elasticd.trainer.checkpoint.save.planner import SavePlanner
from elasticd.trainer.checkpoint.save.thread_saver import SAVE_TIMEOUT_S
from elasticd.trainer.checkpoint.snapshot_client import SnapshotClient
from elasticd.trainer.checkpoint.snapshot_format import SnapshotPayload
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.client.phases import library_phase, phase

_BUFFER_WAIT_S = 1.0  # for the leader to release an older snapshot
_ALLOCATE_TIMEOUT_S = 600.0
# Includes another rank's wait for a buffer. A pause of half the node timeout would make the leader
# give up on a node whose agent is silent, although its workers are training.
_VOTE_TIMEOUT_S = 1.5


class AgentSaver:
    def __init__(
        self,
        planner: SavePlanner,
        stager: Stager,
        client: SnapshotClient,
        snapshot_every: int | None,
        is_external: bool = False,
    ) -> None:
        """`is_external` is for a framework's trainer, whose automatic interval is longer."""
        self._planner = planner
        self._stager = stager
        self._client = client
        self._barrier = client.barrier
        self._snapshot_every = snapshot_every
        self._start_step = 0
        max_overhead = intervals.MAX_EXTERNAL_OVERHEAD if is_external else intervals.MAX_OVERHEAD
        self._timings = intervals.SnapshotTimings(max_overhead)
        self._counted_device_stall_s = 0.0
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
        self._start_step = step
        self._timings.forget_steps()
        self._barrier.advance_to_step(step)

    def step_done(self, step: int, is_due: bool) -> None:
        """Takes a snapshot if one is needed. `is_due` says that the step is to be saved to disk."""
        plan = self._barrier.advance_to_step(step)
        if plan.fatal_error:
            raise CheckpointError(plan.fatal_error)
        outcome = self._barrier.pop_barrier(step)
        should_save = is_due or outcome.should_save
        self._is_checkpoint_due = self._is_checkpoint_due or should_save
        if outcome.should_stop:
            self._snapshot_and_stop(step)
        elif should_save:
            self.take_snapshot(step)
        else:
            self.take_snapshot_if_due(step)

    def take_snapshot_if_due(self, step: int) -> None:
        """Takes a snapshot if the interval asks for one, and all ranks can take it."""
        client = self._client
        if self._is_first_requested_snapshot(step):
            self.take_snapshot(step)
            return
        if not (self._has_built_payload and client.buffer_size):
            self.build_payload(step)
        if not (client.proposed_step or self._snapshot_every):
            client.propose_snapshot(self._next_periodic_step(step))
        if client.plan.snapshot_every != 0 and 0 < client.proposed_step <= step:
            self._take_periodic_snapshot(step)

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
            self.take_snapshot(step, is_required=True, final=True)
            self._barrier.wait_for(lambda: is_saved() or error(), SAVE_TIMEOUT_S)
        if is_saved():
            return ""
        return error() or f"the save did not finish within {SAVE_TIMEOUT_S / 60:.0f} minutes"

    def wait(self) -> None:
        self._stager.wait()

    def close(self) -> None:
        self._client.close()

    def _is_first_requested_snapshot(self, step: int) -> bool:
        """Returns True at the first step that `snapshot_every` asks for.

        That step needs no vote, because each rank waits until its buffers are allocated.
        """
        every = self._snapshot_every
        if not every or self._client.proposed_step or self._client.plan.snapshot_every == 0:
            return False
        return step // every > self._start_step // every

    @library_phase("stopping", None, PhaseKind.STOPPING)
    def _snapshot_and_stop(self, step: int) -> None:
        self.take_snapshot(step, is_required=True)
        self._stager.wait()
        self._barrier.wait_for_stop()

    def _take_periodic_snapshot(self, step: int) -> None:
        """Takes a snapshot if all ranks have a buffer for it. Otherwise, all skip it."""
        client = self._client
        deadline = time.monotonic() + _VOTE_TIMEOUT_S
        # An interval that the user has set is worth a short wait, but not one that must time out.
        is_worth_waiting = self._snapshot_every and client.plan.checksum_s < _BUFFER_WAIT_S
        if is_worth_waiting and client.may_take_periodic_snapshots:
            self._wait_for_buffer(_BUFFER_WAIT_S)
        began = time.monotonic()
        # A rank that has given up on a vote does not wait, which says nothing about the leader.
        is_timed = client.may_take_periodic_snapshots
        timeout_s = max(0.0, deadline - began)
        is_agreed = client.agree_on_snapshot(step, self._next_periodic_step(step), timeout_s)
        if is_timed:
            now = time.monotonic()
            self._timings.add_vote(step, now - began, now)
        if is_agreed:
            self.take_snapshot(step)
        else:
            self._skip_snapshot(step)

    def take_snapshot(self, step: int, is_required: bool = False, final: bool = False) -> None:
        """Copies the state to a free buffer, at a step at which all ranks do so.

        It waits for a buffer that is about to become free, or for any if `is_required`. Without
        one, it skips the snapshot: a buffer in use may hold the only complete snapshot.
        """
        client, stager = self._client, self._stager
        began = stager.host_clock()
        is_first = not self._has_built_payload
        payload = self.build_payload(step)
        planning_s = 0.0 if is_first else stager.host_clock() - began
        self._wait_for_buffer(max(_BUFFER_WAIT_S, 2 * client.plan.checksum_s), is_required)
        if client.has_free_buffer:
            began = stager.host_clock()
            self._fill_buffer(payload, step, final)
            # The stall of a copy that overlaps training is known only by the next snapshot.
            device_stall_s = stager.device_stalled_s() - self._counted_device_stall_s
            self._counted_device_stall_s += device_stall_s
            cost_s = planning_s + stager.host_clock() - began + device_stall_s
            self._timings.add(step, cost_s, time.monotonic())
        else:
            self._skip_snapshot(step)
        client.propose_snapshot(self._next_periodic_step(step))

    def build_payload(self, step: int) -> SnapshotPayload:
        """Also asks the agent for buffers, if there are none of the size that the payload needs."""
        payload = self._stager.collect(lambda: self._planner.build_payload(step))
        self._has_built_payload = True
        if checksums.size_with_checksums(payload.size) > self._client.buffer_size:
            self._client.request_buffers(payload.buffer_size)
            self._is_allocating = True
        return payload

    def _fill_buffer(self, payload: SnapshotPayload, step: int, final: bool) -> None:
        buffer_id, buffer = self._client.take_buffer()
        filled = snapshot_messages.BufferFilled(
            buffer_id=buffer_id,
            step=step,
            final=final,
            is_due_for_save=self._is_checkpoint_due,
            size=payload.size,
            float_ranges=payload.layout.float_ranges,
            snapshot_every=self._own_interval(),
        )
        self._stager.stage(payload, buffer, lambda: self._client.send(filled))
        self._is_checkpoint_due = self._is_allocating = self._has_wait_timed_out = False

    def _own_interval(self) -> int:
        completion_s = self._stager.last_copy_s + self._client.plan.checksum_s
        return self._snapshot_every or self._timings.interval(completion_s)

    def _next_periodic_step(self, step: int) -> int:
        """Returns the next multiple of the longest interval that any rank is known to want."""
        others_interval = self._client.plan.snapshot_every or 1
        interval = self._snapshot_every or max(self._own_interval(), others_interval)
        step += self._timings.steps_without_vote(is_automatic=not self._snapshot_every)
        return (step // interval + 1) * interval

    def _skip_snapshot(self, step: int) -> None:
        self._stager.wait()  # so that an earlier snapshot is reported first
        self._client.send(snapshot_messages.SnapshotSkipped(step))

    def _wait_for_buffer(self, wait_s: float, is_required: bool = False) -> None:
        """Waits for a free buffer. Unless one is required, it ends early if none is expected."""
        client = self._client

        def is_over() -> bool:
            is_pointless = client.plan.off_reason or (client.is_out_of_buffers and not is_required)
            return client.has_free_buffer or bool(is_pointless)

        is_unlimited = self._is_allocating or is_required
        # After one timeout, do not stall every step.
        if client.has_free_buffer or (self._has_wait_timed_out and not is_unlimited):
            return
        wait_s = _ALLOCATE_TIMEOUT_S if is_unlimited else wait_s
        waiting = phase("waiting for memory for a snapshot", 2 * _ALLOCATE_TIMEOUT_S)
        with waiting if wait_s > _BUFFER_WAIT_S else contextlib.nullcontext():
            self._barrier.wait_for(is_over, min(wait_s, _ALLOCATE_TIMEOUT_S))
        self._is_allocating = False
        self._has_wait_timed_out = not client.has_free_buffer
