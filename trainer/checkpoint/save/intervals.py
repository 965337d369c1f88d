"""Converts save periods from seconds to steps, so that ranks can agree on them ahead of time."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

AUTOMATIC_PERIOD = 0  # in place of a period between checkpoints, asks for the default
DEFAULT_PERIOD_S = 300.0  # between checkpoints, without an agent
MAX_OVERHEAD = 0.02  # the share of training time that snapshots may take
_MIN_PERIOD_S = 0.1  # between snapshots, because each costs the agents a round of messages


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


def snapshot_interval(costs_s: Sequence[float], step_s: float) -> int:
    """Returns the fewest steps between snapshots that keep their cost within `MAX_OVERHEAD`."""
    if len(costs_s) < 2:  # the cost of the first snapshot includes one-time setup
        return 1
    period_s = max(statistics.median_low(costs_s) / MAX_OVERHEAD, _MIN_PERIOD_S)
    steps = period_s / max(step_s, 1e-6)
    if steps > 4:
        # Round up to one of four values per doubling, so that noise rarely changes the result.
        steps = 2 ** (math.ceil(4 * math.log2(steps)) / 4)
    return math.ceil(steps)
