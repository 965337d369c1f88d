"""Divides one generation's time on this node into the categories of `model/goodput.py`."""

from collections import defaultdict, deque

from elasticd.agent.core import events
from elasticd.agent.core.model.goodput import TimeBreakdown, TimeCategory
from elasticd.agent.runtime.ipc import worker_messages
from elasticd.agent.runtime.ipc.worker_messages import PhaseKind

_TIMED_STEPS = 16
# The saves within `step_done` are not listed, since `StepCompleted` reports their time.
_SAVING_PHASES = (PhaseKind.FINAL_SAVE, PhaseKind.STOPPING, PhaseKind.SAVE_FOR_STOP)


class StepTimer:
    """Follows the node's first rank only, since all ranks advance together."""

    def __init__(self, rank: int, launch_category: TimeCategory, now: float) -> None:
        self.is_saving_for_stop = False
        self.external_save_s: float | None = None  # of the last save; None during a save
        self._storage_phase_began_at = now
        self._rank = rank
        self._launch_category = launch_category
        self._category = launch_category
        self._category_since = now
        self._seconds: dict[TimeCategory, float] = defaultdict(float)
        self._step: int | None = None
        self._recent_steps: deque[tuple[int, float]] = deque(maxlen=_TIMED_STEPS + 1)  # with times
        self._total_stalled_s = 0.0
        self._first_step_category = launch_category
        self._first_step_s = 0.0
        self._saving_phase_token: int | None = None

    def handle_event(self, event: events.Event, highest_past_step: int | None, now: float) -> None:
        """`highest_past_step` is the last step that an earlier generation has completed."""
        if not isinstance(event, events.WorkerMessage) or event.rank != self._rank:
            return
        self._time_external_save(event.message, now)
        match event.message:
            case worker_messages.StepCompleted(step, stalled_s):
                self._count_checkpoint_stall(stalled_s or 0.0, now)
                self._recent_steps.append((step, now))
                self._discount_warm_up(now - self._category_since)
                self._set_step(step, highest_past_step, now)
            case worker_messages.CollectiveProgress(has_completed_any=True):
                reports_steps = self._step is not None or highest_past_step is not None
                if not reports_steps and self._category != "restore":
                    self._switch_category("training", now)
            case worker_messages.BeginPhase(kind=PhaseKind.RESTORE):
                self._reclassify_as_launch()
                self._switch_category("restore", now)
            case worker_messages.BeginPhase(token=token, kind=kind) if kind in _SAVING_PHASES:
                self._saving_phase_token = token
                self.is_saving_for_stop = kind == PhaseKind.SAVE_FOR_STOP
                self._switch_category("checkpoint_stall", now)
            case worker_messages.EndPhase(token) if token == self._saving_phase_token:
                self.is_saving_for_stop = False
                self._switch_category("training", now)
            case worker_messages.TrainingResumed(step):
                self._reclassify_as_launch()
                self._recent_steps.clear()
                self._set_step(step, highest_past_step, now)

    def time_breakdown(self, now: float) -> TimeBreakdown:
        return TimeBreakdown(
            category=self._category,
            pending_s=now - self._category_since,
            seconds=dict(self._seconds),
            step=self._step,
            step_s=self.mean_step_s,
        )

    @property
    def mean_step_s(self) -> float | None:
        if not self._recent_steps:
            return None
        first_step, first_at = self._recent_steps[0]
        last_step, last_at = self._recent_steps[-1]
        return (last_at - first_at) / (last_step - first_step) if last_step > first_step else None

    def _time_external_save(self, message: worker_messages.StatusMessage, now: float) -> None:
        match message:
            case worker_messages.BeginPhase(kind=PhaseKind.STORAGE | PhaseKind.SAVE_FOR_STOP):
                self._storage_phase_began_at = now
                self.external_save_s = None
            case worker_messages.CheckpointSaved():
                self.external_save_s = now - self._storage_phase_began_at

    def _count_checkpoint_stall(self, total_stalled_s: float, now: float) -> None:
        stalled_s = max(0, total_stalled_s - self._total_stalled_s)
        stalled_s = min(stalled_s, now - self._category_since)
        self._seconds["checkpoint_stall"] += stalled_s
        self._category_since += stalled_s
        self._total_stalled_s = total_stalled_s

    def _set_step(self, step: int, highest_past_step: int | None, now: float) -> None:
        self._step = step
        is_repeating = step < (highest_past_step or 0)
        self._switch_category("repeated_steps" if is_repeating else "training", now)

    def _discount_warm_up(self, step_s: float) -> None:
        """Counts the first step's excess over the second, such as compilation, as launch time."""
        if len(self._recent_steps) == 1:
            self._first_step_category = self._category
            self._first_step_s = step_s
        elif len(self._recent_steps) == 2:
            excess_s = max(0, self._first_step_s - step_s)
            self._seconds[self._first_step_category] -= excess_s
            self._seconds[self._launch_category] += excess_s

    def _reclassify_as_launch(self) -> None:
        """Counts the collectives so far as launch time, now that the script shows it has steps."""
        if self._step is None and self._category == "training":
            self._seconds[self._launch_category] += self._seconds.pop("training", 0)
            self._category = self._launch_category

    def _switch_category(self, category: TimeCategory, now: float) -> None:
        self._seconds[self._category] += now - self._category_since
        self._category = category
        self._category_since = now
