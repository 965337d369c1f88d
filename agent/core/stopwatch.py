"""Times one generation on this node, by its first rank: see `goodput.py`."""

from collections import defaultdict, deque

from elasticd.agent.core import events
from elasticd.agent.core.goodput import Category, Laps

_TIMED_STEPS = 16
# The library's own phases, other than those within `step_done`, which reports its time itself.
_RESTORING = "restoring a checkpoint"
_SAVING_FOR_A_STOP = "saving for a stop"
SAVING_LAST_STEP = "saving the last step"
_SAVING = (SAVING_LAST_STEP, "stopping", _SAVING_FOR_A_STOP)


class Stopwatch:
    def __init__(self, rank: int, launching: Category, now: float) -> None:
        self._rank = rank
        self._launching = launching
        self._doing = launching
        self._lap_at = now
        self._seconds: dict[Category, float] = defaultdict(float)
        self._steps: deque[tuple[int, float]] = deque(maxlen=_TIMED_STEPS + 1)
        self._step: int | None = None
        self._stalled_s = 0.0
        self._first: tuple[Category, float] = (launching, 0.0)  # the first step's time
        self._saving: int | None = None  # the token of that phase
        self.is_saving_for_a_stop = False

    def observe(self, event: events.Event, reached: int | None, now: float) -> None:
        """Steps up to `reached` have been done before."""
        if not isinstance(event, events.WorkerEvent) or event.rank != self._rank:
            return
        match event:
            case events.WorkerCommunicated(completed=True):
                if self._step is None and reached is None and self._doing != "restore":
                    self._lap("training", now)
            case events.PhaseBegan(name=name) if name == _RESTORING:
                self._take_back()
                self._lap("restore", now)
            case events.PhaseBegan(token=token, name=name) if name in _SAVING:
                self._saving, self.is_saving_for_a_stop = token, name == _SAVING_FOR_A_STOP
                self._lap("checkpoint_stall", now)
            case events.PhaseEnded(token=token) if token == self._saving:
                self.is_saving_for_a_stop = False
                self._lap("training", now)
            case events.WorkerResumed(step=step):
                self._take_back()
                self._steps.clear()
                self._reach(step, reached, now)
            case events.WorkerStepped(step=step, stalled_s=stalled_s):
                stall_s = min(max(0, stalled_s - self._stalled_s), now - self._lap_at)
                self._seconds["checkpoint_stall"] += stall_s
                self._stalled_s, self._lap_at = stalled_s, self._lap_at + stall_s
                self._steps.append((step, now))
                self._discount_warm_up(now - self._lap_at)
                self._reach(step, reached, now)

    def laps(self, now: float) -> Laps:
        step_s = None
        if self._steps and (count := self._steps[-1][0] - self._steps[0][0]) > 0:
            step_s = (self._steps[-1][1] - self._steps[0][1]) / count
        return Laps(self._doing, now - self._lap_at, dict(self._seconds), self._step, step_s)

    def _reach(self, step: int, reached: int | None, now: float) -> None:
        self._step = step
        self._lap("repeated_steps" if step < (reached or 0) else "training", now)

    def _discount_warm_up(self, lap_s: float) -> None:
        """What the first step took beyond the second, as for compiling, belongs to the start."""
        if len(self._steps) == 1:
            self._first = (self._doing, lap_s)
        elif len(self._steps) == 2:
            excess_s = max(0, self._first[1] - lap_s)
            self._seconds[self._first[0]] -= excess_s
            self._seconds[self._launching] += excess_s

    def _take_back(self) -> None:
        """The script has steps after all, so its collectives so far were only preparations."""
        if self._step is None and self._doing == "training":
            self._seconds[self._launching] += self._seconds.pop("training", 0)
            self._doing = self._launching

    def _lap(self, then: Category, now: float) -> None:
        self._seconds[self._doing] += now - self._lap_at
        self._doing, self._lap_at = then, now
