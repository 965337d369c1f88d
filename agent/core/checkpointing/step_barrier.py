"""The leader's side of the step barrier, by which all ranks snapshot the same step.

1. The leader announces a barrier that has no step yet.
2. Each rank reports the last step that it has passed, and waits before it passes another.
3. The leader chooses the step after the highest one reported, and the ranks continue.

A barrier begins for a graceful stop, for `elasticctl checkpoint`, and when a timed save is due.
The ranks' side is `trainer/client/step_barrier.py`.
"""

import math
from collections.abc import Iterator

from elasticd.agent.core.checkpointing.planner_input import PlannerInput, PlanningClock
from elasticd.agent.core.checkpointing.save_scheduler import SaveScheduler, auto_save_interval_s
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.snapshots import BarrierRequest, CheckpointerInfo, SnapshotKey

_REPLY_TIMEOUT_S = 2.0  # for all ranks to report their last step
_DEADLINE_WAIT_S = 1.5  # a leaving node asks its platform for the deadline, and reports it later
_RETRY_S = 30.0


class BarrierScheduler:
    def __init__(self, request_ids: Iterator[int], saves: SaveScheduler, now: float) -> None:
        self._request_ids = request_ids
        self._saves = saves
        self.request: BarrierRequest | None = None
        self.last_step: int | None = None  # of the last barrier for which a step was chosen
        self.wants_save = False  # an operator's request for a save is still to be served
        self._requested_at = now
        self._retry_at = -math.inf
        # These two give the mean time between restarts, for the automatic save interval.
        self._leading_since = now
        self._seen_generations: set[int] = set()

    def request_save(self) -> None:
        self.wants_save = True
        self._retry_at = -math.inf

    def reset(self) -> None:
        """Forgets all barriers, because a new Checkpointer counts its own steps."""
        self.request = None
        self.last_step = None

    def update(
        self,
        inputs: PlannerInput,
        checkpointer: CheckpointerInfo,
        newest: SnapshotKey | None,
        clock: PlanningClock,
    ) -> None:
        if not inputs.has_all_checkpointers:
            self.request = None
            return
        if self.request and self.request.step is None:
            self._choose_step(self.request, inputs, checkpointer, newest, clock)
        if inputs.is_stopping:
            if self.request is None or not self.request.is_for_stop:
                self._begin(clock.now, is_for_stop=True)
        elif self.request is None or self.request.step is not None:
            self._begin_if_save_is_due(inputs, checkpointer, clock)

    def _choose_step(
        self,
        request: BarrierRequest,
        inputs: PlannerInput,
        checkpointer: CheckpointerInfo,
        newest: SnapshotKey | None,
        clock: PlanningClock,
    ) -> None:
        replies = [report.barrier_reached for report in inputs.training_reports]
        last_steps = [
            step for request_id, step in filter(None, replies) if request_id == request.request_id
        ]
        if len(last_steps) == len(replies):
            if self._awaits_deadline(inputs, checkpointer, clock):
                return
            self.last_step = max(last_steps) + 1
            skips = request.is_for_stop and inputs.should_skip_external_save(
                checkpointer, self.last_step
            )
            self.request = replace(request, step=self.last_step, skips_external_save=skips)
            if inputs.needs_last_step_on_disk or not checkpointer.is_external:
                self._saves.require_step(self.last_step)
        elif not clock.wait_until(self._requested_at + _REPLY_TIMEOUT_S):
            # A rank or an agent is slow. Cancel the barrier, so that the other ranks continue,
            # and save the newest snapshot instead.
            self.request = None
            self._retry_at = clock.now + _RETRY_S
            self._saves.require_step(newest.step if newest else 0)

    def _awaits_deadline(
        self, inputs: PlannerInput, checkpointer: CheckpointerInfo, clock: PlanningClock
    ) -> bool:
        """Returns True while a deadline may still arrive that rules out the trainer's own save."""
        has_slow_save = checkpointer.is_external and inputs.external_save_s > _DEADLINE_WAIT_S
        if not (has_slow_save and inputs.leaving_nodes) or inputs.stop_timing:
            return False
        return clock.wait_until(self._requested_at + _DEADLINE_WAIT_S)

    def _begin_if_save_is_due(
        self, inputs: PlannerInput, checkpointer: CheckpointerInfo, clock: PlanningClock
    ) -> None:
        due_at = clock.now if self.wants_save else self._next_save_at(checkpointer, clock.now)
        if clock.wait_until(max(due_at, self._retry_at)):
            return
        reached = inputs.reported_by_all(checkpointer)
        is_previous_barrier_passed = self.request is None or (
            reached is not None and reached.step >= (self.request.step or 0)
        )
        if self.wants_save or is_previous_barrier_passed:
            self._begin(clock.now, is_for_stop=False)
            self.wants_save = False

    def _next_save_at(self, checkpointer: CheckpointerInfo, now: float) -> float:
        self._seen_generations.add(checkpointer.generation)
        if checkpointer.save_interval_s is None or self._saves.request:
            return math.inf
        interval_s = checkpointer.save_interval_s or auto_save_interval_s(
            cost_s=self._saves.last_duration_s,
            observed_s=now - self._leading_since,
            faults=len(self._seen_generations) - 1,
        )
        last_barrier_at = self._requested_at if self.request else -math.inf
        return max(self._saves.requested_at, last_barrier_at) + interval_s

    def _begin(self, now: float, is_for_stop: bool) -> None:
        self.request = BarrierRequest(next(self._request_ids), is_for_stop)
        self._requested_at = now
