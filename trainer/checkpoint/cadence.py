"""Turns a period in seconds into steps, so that ranks can agree on them ahead of time."""

from dataclasses import dataclass

DEFAULT_PERIOD_S = 300.0


@dataclass(frozen=True)
class Plan:
    save_now: bool
    next_look: int  # the step at which to plan again


def plan(step: int, steps_timed: int, step_s: float, unsaved_s: float, period_s: float) -> Plan:
    save_now = unsaved_s + step_s / 2 >= period_s
    left_s = period_s if save_now else period_s - unsaved_s
    # Go half way, and no further than the pace has been watched for: it may change.
    ahead = min(steps_timed * 2, int(left_s / max(step_s, 1e-6) / 2))
    return Plan(save_now, step + max(1, ahead))
