"""The restart budget: whether a failure ends the job, and how long to wait if it does not."""

from dataclasses import dataclass, replace

STRIKES = 3
RESTARTS_A_DAY = 3
DAY_S = 24 * 3600.0
FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 8.0


@dataclass(frozen=True)
class Budget:
    failures: int = 0
    # The newest step that a restart would resume from; None if the script never says.
    safe_step: int | None = None
    progressed: bool = False  # has `safe_step` risen since the last failure?
    strikes: int = 0  # failures in a row without progress
    failed_at: tuple[float, ...] = ()  # the last few


def reach(budget: Budget, step: int) -> Budget:
    """This step was restored, or could be."""
    if budget.safe_step is None:
        return replace(budget, safe_step=step)
    if step > budget.safe_step:
        return replace(budget, safe_step=step, progressed=True, strikes=0)
    # A fall-back past a damaged checkpoint must not make the same steps count as progress again.
    return budget


def charge(budget: Budget, under_way: bool, now: float) -> Budget:
    progressed = under_way if budget.safe_step is None else budget.progressed
    return replace(
        budget,
        failures=budget.failures + 1,
        progressed=False,
        strikes=0 if progressed else budget.strikes + 1,
        failed_at=(*budget.failed_at[-RESTARTS_A_DAY:], now),
    )


def exhausted(budget: Budget, max_restarts: int | None) -> str | None:
    """Says why the failure that was just charged ends the job, if it does."""
    if max_restarts is not None:
        spent = budget.failures > max_restarts
        return f"all restarts are used up (--max-restarts {max_restarts})" if spent else None
    mend = "--max-restarts allows more"
    if budget.safe_step is not None:
        stalled = f"{STRIKES} failures in a row without getting past step {budget.safe_step}"
        return f"{stalled} ({mend})" if budget.strikes >= STRIKES else None
    times = budget.failed_at
    if len(times) > RESTARTS_A_DAY and times[-1] - times[0] < DAY_S:
        return f"{len(times)} failures in 24 hours, and the script reports no progress ({mend})"
    return None


def backoff_s(budget: Budget) -> float:
    if budget.strikes < 2:
        return 0.0
    return min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2.0 ** min(budget.strikes - 2, 16))
