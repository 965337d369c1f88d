"""As the leader: which snapshots are whole, and which to keep, copy, save or call for.

None of this is in the record, so it goes on while the store is out. A new leader works it out
again from the nodes' reports. If it errs or is late, a snapshot is missed; a wrong one cannot be
restored, since the ranks check for themselves that theirs is whole.
"""

import itertools
import math
from collections.abc import Collection, Mapping

from msgspec import Struct

from elasticd.agent.core.checkpointing import save_scheduler
from elasticd.agent.core.checkpointing.inventory import SnapshotInventory
from elasticd.agent.core.checkpointing.rescue_scheduler import RescueScheduler
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import StateVersion
from elasticd.agent.core.model.job import Job
from elasticd.agent.core.model.snapshots import (
    BarrierRequest,
    CheckpointerInfo,
    ReplicateRequest,
    RescueRequest,
    SnapshotKey,
    SnapshotPlan,
    SnapshotReport,
)

BARRIER_TIMEOUT_S = 2.0  # for all ranks to answer a call
_BARRIER_RETRY_S = 30.0
_REPLICATE_RETRY_S, _REPLICA_REPORT_TIMEOUT_S = 5.0, 2.0
_MAX_DIRECTORIES = 16
_FINAL_SAVE_ATTEMPTS = 2  # of a save that a node or the job is waiting for


class PlannerInput(Struct, frozen=True):
    job: Job
    snapshot_reports: Mapping[str, SnapshotReport]  # of every node that is present
    training_nodes: Collection[str]  # the nodes that have begun a live generation
    leaving_nodes: tuple[str, ...]

    @property
    def has_all_checkpointers(self) -> bool:
        """Does every rank have a Checkpointer?"""
        everyone = len(self.training_nodes) == self.job.node_count > 0
        return everyone and all(self.snapshot_reports[name].is_open for name in self.training_nodes)

    @property
    def is_stopping(self) -> bool:
        return bool(self.job.graceful_stop_reason) or any(
            name in self.training_nodes for name in self.leaving_nodes
        )

    @property
    def has_stopped_training(self) -> bool:
        """No further step is in sight, so the last one belongs on disk."""
        job = self.job
        return not job.live and bool(
            job.pending_result or job.paused or job.is_stop_requested or self.leaving_nodes
        )


class SnapshotPlanner:
    def __init__(self, stamp: StateVersion, now: float) -> None:
        # No two leaders of a job have a token in common, and a later one's are higher.
        term = int(stamp.cluster_id.partition("-")[0]) * 10**6 + stamp.term
        self._request_ids = itertools.count(term * 10**9)
        self._save_scheduler = save_scheduler.SaveScheduler(self._request_ids, now)
        self._rescue_scheduler = RescueScheduler(self._request_ids)
        self.wants_automatic_rescue = self.has_tried_automatic_rescue = False
        self.snapshot_plan = self._last_drop_plan = SnapshotPlan()
        self.wake_at = math.inf
        self.can_stop_at_barrier = self.is_ready_to_stop = False
        self._inventory = SnapshotInventory({})
        self._leaving_nodes: tuple[str, ...] = ()
        self._leading_since = self._barrier_requested_at = self._replicas_sent_at = now
        self._generations: set[int] = set()
        self._checkpointers_by_directory: dict[
            str, CheckpointerInfo
        ] = {}  # each with its newest step on disk
        self._later_stage: CheckpointerInfo | None = None
        self._wants_save = False
        self._barrier: BarrierRequest | None = None
        self._last_barrier_step: int | None = None
        self._barrier_retry_at = self._replicate_retry_at = -math.inf  # not before
        self._replication: ReplicateRequest | None = None
        self._last_replicated: tuple[SnapshotKey, tuple[str, ...]] | None = None
        self._senders: set[str] = set()
        self._failures_at_stop: int | None = None  # of saves, when the job came to rest

    @property
    def unsaved_snapshot(self) -> SnapshotKey | None:
        """The newest complete snapshot, if it is not in the checkpoint directory."""
        newest = self.snapshot_plan.newest_complete
        return None if newest is None or self._save_scheduler.needs_no_save(newest) else newest

    @property
    def last_save_has_failed(self) -> bool:
        """Whether saves have failed repeatedly since the workers stopped. They are still tried."""
        if self._failures_at_stop is None:
            return False
        return (
            self._save_scheduler.consecutive_failures - self._failures_at_stop
            >= _FINAL_SAVE_ATTEMPTS
        )

    def needs_node(self, leaver: str, job_goes_on: bool) -> bool:
        """Should that node stay, for the sake of what it has in memory?"""
        newest = self.snapshot_plan.newest_complete
        if newest is None or leaver not in self._inventory.holders[newest]:
            return False
        if self._inventory.count_copies(newest, excluding=self._leaving_nodes):
            return self.unsaved_snapshot is not None and not (
                job_goes_on or self.last_save_has_failed
            )
        return self.unsaved_snapshot is not None or self._replication is not None

    def request_rescue(self, request: RescueRequest) -> None:
        if self._rescue_scheduler.submit(request) and request.min_step:
            self.request_save()  # for a snapshot of the next step

    def request_save(self) -> None:
        self._wants_save, self._barrier_retry_at = True, -math.inf

    def update_plan(self, scene: PlannerInput, now: float) -> None:
        known = [
            self.snapshot_plan.checkpointer,
            *(stock.checkpointer for stock in scene.snapshot_reports.values()),
        ]
        series = max(filter(None, known), key=lambda series: series.sort_key, default=None)
        if series is None:
            return
        self.wake_at, self._leaving_nodes = math.inf, scene.leaving_nodes
        self._inventory = census = SnapshotInventory(scene.snapshot_reports)
        # A report may be older than the order to drop what it lists.
        copies = {
            k: census.count_copies(k)
            for k in sorted(census.holders)
            if not self._last_drop_plan.should_drop(k)
        }
        whole = [key for key in copies if copies[key] and not series.has_abandoned(key)]
        series = self._choose_checkpointer(scene, series, whole)
        elsewhere = [key for key in whole if key.directory != series.directory]
        whole = [key for key in whole if key.directory == series.directory]
        newest = whole[-1] if whole else None
        self._save_scheduler.apply_reports(series, scene.snapshot_reports, now)
        self._track_checkpointer(series)
        self._plan_final_save(scene, newest, now)
        self._plan_barrier(scene, series, newest, now)
        self._plan_replication(scene, newest, now)
        self._rescue_scheduler.update(
            census, scene.snapshot_reports, newest, scene.has_all_checkpointers
        )
        if self._rescue_scheduler.result and self._rescue_scheduler.result.request.is_automatic:
            self.has_tried_automatic_rescue = True
        safe = next((key for key in reversed(whole) if copies[key] > 1), None)
        if safe and safe.step < (self._save_scheduler.durable_step or 0):
            safe = None
        active = [scene.snapshot_reports[name] for name in scene.training_nodes]
        slots = min(
            (stock.buffers_per_rank for stock in active if stock.buffers_per_rank), default=None
        )
        keep = self._plan_retention(scene, whole, safe, slots, now)
        # After a restart, a script may pass through one Checkpointer on its way to the next.
        if slots != 1 and not any(series.owns(key) and not key.final for key in whole):
            keep += tuple(key for key in elsewhere if key.generation < series.generation)[-1:]
        self.can_stop_at_barrier = scene.has_all_checkpointers
        self.is_ready_to_stop = scene.has_all_checkpointers and all(
            stock.is_ready_to_stop for stock in active
        )
        self.snapshot_plan = SnapshotPlan(
            checkpointer=series,
            newest_complete=newest,
            newest_replicated=safe,
            retained=keep,
            drop_up_to=_reported_by_all(scene, series),
            snapshot_every=None
            if slots is None
            else 0
            if slots == 1
            else max(s.snapshot_every for s in active),
            barrier=self._barrier,
            replicate=self._replication,
            save=self._save_scheduler.request,
            durable_step=self._save_scheduler.durable_step,
            save_failure=self._save_scheduler.last_failure,
            last_barrier_step=self._last_barrier_step,
            rescue=self._rescue_scheduler.save_request,
            rescue_result=self._rescue_scheduler.result,
            wants_automatic_rescue=self.wants_automatic_rescue,
        )
        if self.snapshot_plan.drop_up_to:
            self._last_drop_plan = self.snapshot_plan
        self._wait_until(self._save_scheduler.retry_at, now)

    def _track_checkpointer(self, series: CheckpointerInfo) -> None:
        known = self._checkpointers_by_directory
        known.pop(series.directory, None)
        known[series.directory] = replace(series, disk_step=self._save_scheduler.durable_step)
        if len(known) > _MAX_DIRECTORIES:
            del known[next(iter(known))]

    def _choose_checkpointer(
        self, scene: PlannerInput, newest: CheckpointerInfo, whole: list[SnapshotKey]
    ) -> CheckpointerInfo:
        """Returns the newest series, or a later stage that has an unsaved snapshot.

        After a restart, a script passes through its finished stages again. If the job stops
        meanwhile, the snapshot to save is that of the stage which the restart interrupted.
        """
        if not scene.has_stopped_training:
            self._later_stage = None
        elif self._later_stage is None:
            earlier = [key for key in whole if key.generation < newest.generation]
            has_trained = any(
                newest.owns(key) and key.step > (newest.start_step or 0) for key in whole
            )
            if earlier and earlier[-1].directory != newest.directory and not has_trained:
                stage = self._checkpointers_by_directory.get(earlier[-1].directory)
                if stage and earlier[-1].step > (stage.disk_step or 0):
                    self._later_stage = stage
        return self._later_stage or newest

    def _plan_final_save(self, scene: PlannerInput, newest: SnapshotKey | None, now: float) -> None:
        if not scene.has_stopped_training:
            self._failures_at_stop = None
        elif self._failures_at_stop is None:
            self._failures_at_stop, self._save_scheduler.retry_at = (
                self._save_scheduler.consecutive_failures,
                now,
            )
        else:
            self._save_scheduler.retry_at = min(self._save_scheduler.retry_at, now + 1)
        if newest and (
            scene.has_stopped_training or (self._wants_save and not scene.has_all_checkpointers)
        ):
            self._save_scheduler.reset_required_step(newest.step)
            self._wants_save = False

    def _plan_barrier(
        self, scene: PlannerInput, series: CheckpointerInfo, newest: SnapshotKey | None, now: float
    ) -> None:
        before = self.snapshot_plan.checkpointer
        if (
            before and before.sort_key[:2] != series.sort_key[:2]
        ):  # another Checkpointer counts its own steps
            self._barrier = self._last_barrier_step = None
        if not scene.has_all_checkpointers:
            self._barrier = None
            return
        call, active = (
            self._barrier,
            [scene.snapshot_reports[name] for name in scene.training_nodes],
        )
        if call and call.step is None:
            answers = [
                s.barrier_reached[1]
                for s in active
                if s.barrier_reached and s.barrier_reached[0] == call.request_id
            ]
            if len(answers) == len(active):
                self._barrier = call = replace(call, step=max(answers) + 1)
                self._last_barrier_step = call.step
                self._save_scheduler.require_step(max(answers) + 1)
            elif not self._wait_until(self._barrier_requested_at + BARRIER_TIMEOUT_S, now):
                # Some rank or agent is held up. The others must not be.
                self._barrier, self._barrier_retry_at, call = None, now + _BARRIER_RETRY_S, None
                self._save_scheduler.require_step(newest.step if newest else 0)
        if scene.is_stopping:
            if call is None or not call.is_for_stop:
                self._barrier, self._barrier_requested_at = (
                    BarrierRequest(next(self._request_ids), is_for_stop=True),
                    now,
                )
        elif call is None or call.step is not None:
            due_at = now if self._wants_save else self._next_save_at(series, now)
            reached = _reported_by_all(scene, series)
            is_open = call and not (reached and reached.step >= (call.step or 0))
            if not self._wait_until(max(due_at, self._barrier_retry_at), now) and (
                self._wants_save or not is_open
            ):
                self._barrier, self._barrier_requested_at = (
                    BarrierRequest(next(self._request_ids), is_for_stop=False),
                    now,
                )
                self._wants_save = False

    def _next_save_at(self, series: CheckpointerInfo, now: float) -> float:
        self._generations.add(series.generation)
        if series.save_interval_s is None or self._save_scheduler.request:
            return math.inf
        watched = (now - self._leading_since, len(self._generations) - 1)
        period_s = series.save_interval_s or save_scheduler.auto_save_interval_s(
            self._save_scheduler.last_duration_s, *watched
        )
        last_call_at = self._barrier_requested_at if self._barrier else -math.inf
        return max(self._save_scheduler.requested_at, last_call_at) + period_s

    def _plan_replication(
        self, scene: PlannerInput, newest: SnapshotKey | None, now: float
    ) -> None:
        if self._replication and self._is_replication_done(self._replication, scene, now):
            self._replication = None
        stayers = len(scene.snapshot_reports) - len(scene.leaving_nodes)
        if (
            self._replication
            or newest is None
            or self._last_replicated == (newest, scene.leaving_nodes)
        ):
            return
        if scene.leaving_nodes:
            if not stayers or self._inventory.count_copies(newest, excluding=scene.leaving_nodes):
                return
        elif (
            stayers < 2
            or newest.generation != scene.job.generation
            or not all(stock.can_replicate for stock in scene.snapshot_reports.values())
            or self._wait_until(self._replicate_retry_at, now)
        ):
            return
        holders = self._inventory.holders[newest]
        self._senders = {
            *self._inventory.owners[newest],
            *(n for n in scene.leaving_nodes if n in holders),
        }
        self._replication = ReplicateRequest(next(self._request_ids), newest, scene.leaving_nodes)
        self._last_replicated, self._replicas_sent_at = (newest, scene.leaving_nodes), now

    def _is_replication_done(self, copy: ReplicateRequest, scene: PlannerInput, now: float) -> bool:
        if (
            copy.leaving_nodes != scene.leaving_nodes
            or not self._senders <= scene.snapshot_reports.keys()
        ):
            return True
        outcomes = [scene.snapshot_reports[name].replicate_result for name in self._senders]
        if not all(outcome and outcome.request_id == copy.request_id for outcome in outcomes):
            self._replicas_sent_at = now
            return False
        if any(outcome and outcome.error for outcome in outcomes):
            self._replicate_retry_at = now + _REPLICATE_RETRY_S
            return True
        # The receivers' reports may come after the senders'.
        has_arrived = self._inventory.count_copies(copy.key, excluding=copy.leaving_nodes) > (
            not copy.leaving_nodes
        )
        return has_arrived or not self._wait_until(
            self._replicas_sent_at + _REPLICA_REPORT_TIMEOUT_S, now
        )

    def _plan_retention(
        self,
        scene: PlannerInput,
        whole: list[SnapshotKey],
        safe: SnapshotKey | None,
        slots: int | None,
        now: float,
    ) -> tuple[SnapshotKey, ...]:
        """Returns what to keep. One slot is left for the next snapshot, unless these fill all."""

        def needed() -> set[SnapshotKey]:
            order, copy = self._save_scheduler.request, self._replication
            keys = {order and order.key, copy and copy.key, safe}
            if whole and not (slots == 1 and self._needs_no_save(whole[-1])):
                keys.add(whole[-1])
            if scene.is_stopping and slots and len(keys - {None}) >= slots:
                last_step = (
                    self._barrier.step if self._barrier and self._barrier.is_for_stop else None
                )
                has_room = whole and (slots > 1 or whole[-1].step >= (last_step or math.inf))
                keys = {order and order.key, whole[-1] if has_room else None}
            keys.add(
                self._rescue_scheduler.save_request and self._rescue_scheduler.save_request.key
            )
            return {key for key in keys if key}

        room = (slots or math.inf) - 1 - len(needed())
        queue = self._save_scheduler.schedule(self._inventory, whole, int(min(room, 1000)), now)
        return tuple(sorted({*needed(), *queue}))

    def _needs_no_save(self, key: SnapshotKey) -> bool:
        return key not in self._inventory.due_for_save or self._save_scheduler.needs_no_save(key)

    def _wait_until(self, at: float, now: float) -> bool:
        """Is that still to come? Then the leader is woken for it."""
        if at > now:
            self.wake_at = min(self.wake_at, at)
        return at > now


def _reported_by_all(scene: PlannerInput, series: CheckpointerInfo) -> SnapshotKey | None:
    """Between generations nothing is dropped: a node that has the missing parts may come back."""
    seen = [scene.snapshot_reports[name].last_reported_key for name in scene.training_nodes]
    if (
        not scene.has_all_checkpointers
        or series.start_step is None
        or not all(key and series.owns(key) for key in seen)
    ):
        return None
    return min(filter(None, seen))
