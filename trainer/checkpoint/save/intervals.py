"""Turns periods in seconds into steps, so that ranks can agree on them ahead of time."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

DEFAULT_PERIOD_S = 300.0  # between checkpoints, without an agent
MAX_OVERHEAD = 0.02
_MIN_PERIOD_S = 0.1  # between snapshots: each costs the agents a round of messages


@dataclass(frozen=True)
class SaveDecision:
    save_now: bool
    next_check_step: int  # the step at which to plan again


def decide_save(
    step: int, steps_timed: int, step_s: float, unsaved_s: float, period_s: float
) -> SaveDecision:
    save_now = unsaved_s + step_s / 2 >= period_s
    left_s = period_s if save_now else period_s - unsaved_s
    # Go half way, and no further than the pace has been watched for: it may change.
    ahead = min(steps_timed * 2, int(left_s / max(step_s, 1e-6) / 2))
    return SaveDecision(save_now, step + max(1, ahead))


def snapshot_interval(costs_s: Sequence[float], step_s: float) -> int:
    """The fewest steps between snapshots that the budget allows, rounded so that it stays put."""
    if len(costs_s) < 2:  # the first also sets things up
        return 1
    steps = max(statistics.median_low(costs_s) / MAX_OVERHEAD, _MIN_PERIOD_S) / max(step_s, 1e-6)
    return math.ceil(steps if steps <= 4 else 2 ** (math.ceil(4 * math.log2(steps)) / 4))
