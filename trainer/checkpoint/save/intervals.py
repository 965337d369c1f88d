"""Converts save periods from seconds to steps, so that ranks can agree on them ahead of time."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

AUTOMATIC_PERIOD = 0  # in place of a period between checkpoints, asks for the default
DEFAULT_PERIOD_S = 300.0  # between checkpoints, without an agent
MAX_OVERHEAD = 0.02  # the share of training time that snapshots may take
# The same for a framework's trainer, which leaves room for the agent's work on a host with no
# spare core.
MAX_EXTERNAL_OVERHEAD = 0.01
_MIN_PERIOD_S = 0.1  # between snapshots, because each costs the agents a round of messages
_TIMING_SAMPLES = 9
# An interval that the user has set gives way only to a vote that is persistently this slow.
_TOLERATED_VOTE_WAIT_S = 0.25
_MAX_VOTE_OVERHEAD = 0.1  # of the time, at such an interval
_BACKGROUND_MARGIN = 1.25  # leaves room for a copy or a checksum that is slower than the last


@dataclass(frozen=True)
class SaveDecision:
    save_now: bool
    next_check_step: int  # the step at which to decide again


def decide_save(
    step: int, steps_timed: int, step_s: float, unsaved_s: float, period_s: float
) -> SaveDecision:
    """Decides whether to save now, from the mean step time and the time since the last save."""
    save_now = unsaved_s + step_s / 2 >= period_s
    remaining_s = period_s if save_now else period_s - unsaved_s
    # The step time may change. Decide again halfway to the save, or sooner if few steps were timed.
    steps_ahead = min(steps_timed * 2, int(remaining_s / max(step_s, 1e-6) / 2))
    return SaveDecision(save_now, step + max(1, steps_ahead))


def snapshot_interval(
    costs_s: Sequence[float], step_s: float, completion_s: float, max_overhead: float = MAX_OVERHEAD
) -> int:
    """Returns the fewest steps between snapshots that keep their cost within `max_overhead`.

    The interval also exceeds `completion_s`, the time to copy and checksum a snapshot. At a shorter
    one, snapshots would queue for their checksums, and the newest complete one would be older.
    """
    affordable_s = statistics.median_low(costs_s) / max_overhead
    period_s = max(affordable_s, _BACKGROUND_MARGIN * completion_s, _MIN_PERIOD_S)
    steps = period_s / max(step_s, 1e-6)
    if steps > 4:
        # Round up to one of four values per doubling, so that noise rarely changes the result.
        steps = 2 ** (math.ceil(4 * math.log2(steps)) / 4)
    return math.ceil(steps)


class SnapshotTimings:
    """The costs of the latest snapshots and votes, and the step time between them."""

    def __init__(self, max_overhead: float = MAX_OVERHEAD) -> None:
        self._max_overhead = max_overhead
        self._costs_s: deque[float] = deque(maxlen=_TIMING_SAMPLES)
        self._vote_waits_s = deque([0.0] * _TIMING_SAMPLES, maxlen=_TIMING_SAMPLES)
        # The step of each snapshot and vote, and the time at its end less all costs so far.
        self._training_times: deque[tuple[int, float]] = deque(maxlen=2 * _TIMING_SAMPLES)
        self._total_cost_s = 0.0

    def add(self, step: int, cost_s: float, now: float) -> None:
        """Records a snapshot that has just ended, and that stalled training for `cost_s`."""
        self._costs_s.append(cost_s)
        self._add_stall(step, cost_s, now)

    def add_vote(self, step: int, wait_s: float, now: float) -> None:
        """Records a wait for the result of a vote that has just ended, whatever the result."""
        self._vote_waits_s.append(wait_s)
        self._add_stall(step, wait_s, now)

    def forget_steps(self) -> None:
        self._training_times.clear()

    def interval(self, completion_s: float) -> int:
        """Returns `snapshot_interval` for these timings, or 1 until there are enough."""
        step_s = self._step_s()
        if step_s is None or len(self._costs_s) < 2:
            return 1
        return snapshot_interval(self._costs_s, step_s, completion_s, self._max_overhead)

    def steps_without_vote(self, is_automatic: bool) -> int:
        """Returns how many steps must pass without a vote, so that a slow leader costs little.

        A vote that is further ahead has more time to finish before the ranks reach its step.
        """
        wait_s = statistics.median(self._vote_waits_s)
        step_s = self._step_s()
        if step_s is None or not (is_automatic or wait_s > _TOLERATED_VOTE_WAIT_S):
            return 0
        return int(wait_s / (self._max_overhead if is_automatic else _MAX_VOTE_OVERHEAD) / step_s)

    def _add_stall(self, step: int, stall_s: float, now: float) -> None:
        self._total_cost_s += stall_s
        self._training_times.append((step, now - self._total_cost_s))

    def _step_s(self) -> float | None:
        if not self._training_times:
            return None
        first_step, first_at = self._training_times[0]
        last_step, last_at = self._training_times[-1]
        steps = last_step - first_step
        return max((last_at - first_at) / steps, 1e-6) if steps else None
