"""Times one generation on this node, by its first rank: see `goodput.py`."""

from collections import defaultdict, deque

from elasticd.agent.core import events
from elasticd.agent.core.model.goodput import TimeBreakdown, TimeCategory
from elasticd.agent.core.model.telemetry import PHASE_SAVING_LAST_STEP

_TIMED_STEPS = 16
# The library's own phases, other than those within `step_done`, which reports its time itself.
_PHASE_RESTORING = "restoring a checkpoint"
_PHASE_SAVING_FOR_STOP = "saving for a stop"
_SAVING_PHASES = (PHASE_SAVING_LAST_STEP, "stopping", _PHASE_SAVING_FOR_STOP)


class StepTimer:
    def __init__(self, rank: int, launching: TimeCategory, now: float) -> None:
        self._rank = rank
        self._launch_category = launching
        self._category = launching
        self._category_since = now
        self._seconds: dict[TimeCategory, float] = defaultdict(float)
        self._steps: deque[tuple[int, float]] = deque(maxlen=_TIMED_STEPS + 1)
        self._step: int | None = None
        self._stalled_s = 0.0
        self._first_step_time: tuple[TimeCategory, float] = (
            launching,
            0.0,
        )  # the first step's time
        self._saving_phase_token: int | None = None  # the token of that phase
        self.is_saving_for_stop = False

    def handle_event(self, event: events.Event, reached: int | None, now: float) -> None:
        """Steps up to `reached` have been done before."""
        if not isinstance(event, events.WorkerEvent) or event.rank != self._rank:
            return
        match event:
            case events.WorkerCommunicated(completed=True):
                if self._step is None and reached is None and self._category != "restore":
                    self._switch_category("training", now)
            case events.WorkerPhaseBegan(name=name) if name == _PHASE_RESTORING:
                self._reclassify_as_launch()
                self._switch_category("restore", now)
            case events.WorkerPhaseBegan(token=token, name=name) if name in _SAVING_PHASES:
                self._saving_phase_token, self.is_saving_for_stop = (
                    token,
                    name == _PHASE_SAVING_FOR_STOP,
                )
                self._switch_category("checkpoint_stall", now)
            case events.WorkerPhaseEnded(token=token) if token == self._saving_phase_token:
                self.is_saving_for_stop = False
                self._switch_category("training", now)
            case events.WorkerResumed(step=step):
                self._reclassify_as_launch()
                self._steps.clear()
                self._set_step(step, reached, now)
            case events.WorkerStepped(step=step, stalled_s=stalled_s):
                stall_s = min(max(0, stalled_s - self._stalled_s), now - self._category_since)
                self._seconds["checkpoint_stall"] += stall_s
                self._stalled_s, self._category_since = stalled_s, self._category_since + stall_s
                self._steps.append((step, now))
                self._discount_warm_up(now - self._category_since)
                self._set_step(step, reached, now)

    def time_breakdown(self, now: float) -> TimeBreakdown:
        step_s = None
        if self._steps and (count := self._steps[-1][0] - self._steps[0][0]) > 0:
            step_s = (self._steps[-1][1] - self._steps[0][1]) / count
        return TimeBreakdown(
            self._category, now - self._category_since, dict(self._seconds), self._step, step_s
        )

    def _set_step(self, step: int, reached: int | None, now: float) -> None:
        self._step = step
        self._switch_category("repeated_steps" if step < (reached or 0) else "training", now)

    def _discount_warm_up(self, lap_s: float) -> None:
        """What the first step took beyond the second, as for compiling, belongs to the start."""
        if len(self._steps) == 1:
            self._first_step_time = (self._category, lap_s)
        elif len(self._steps) == 2:
            excess_s = max(0, self._first_step_time[1] - lap_s)
            self._seconds[self._first_step_time[0]] -= excess_s
            self._seconds[self._launch_category] += excess_s

    def _reclassify_as_launch(self) -> None:
        """The script has steps after all, so its collectives so far were only preparations."""
        if self._step is None and self._category == "training":
            self._seconds[self._launch_category] += self._seconds.pop("training", 0)
            self._category = self._launch_category

    def _switch_category(self, then: TimeCategory, now: float) -> None:
        self._seconds[self._category] += now - self._category_since
        self._category, self._category_since = then, now
