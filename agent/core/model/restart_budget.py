"""The restart budget: whether a failure ends the job, and how long to wait if it does not."""

from msgspec import Struct, field

from elasticd.agent.core.model import replace

MAX_FAILURES_WITHOUT_PROGRESS = 3
MAX_RESTARTS_PER_DAY = 3
DAY_S = 24 * 3600.0
FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 8.0
_MAX_STAGES = 16

CANNOT_RESUME_MESSAGE = (
    "the script has no known way to resume, and starting it again could overwrite its checkpoints. "
    "If it resumes by itself, pass --max-restarts N. Otherwise use a Checkpointer, --profile or "
    "--checkpoint-glob"
)


class RestartBudget(Struct, frozen=True):
    failures: int = 0
    # The highest step that a restart could ever have resumed from. None if the script reports none.
    safe_step: int | None = None
    progressed: bool = False  # `safe_step` has risen since the last failure
    failures_without_progress: int = field(name="strikes", default=0)  # in a row
    failed_at: tuple[float, ...] = ()  # the times of the last few failures
    # Each stage of training counts its own steps, in its own checkpoint directory.
    directory: str = ""  # of the current stage
    other_stages: tuple[tuple[str, int], ...] = ()  # each other directory, with its safe step


def enter_stage(budget: RestartBudget, directory: str, resumed_from: int) -> RestartBudget:
    """Makes `safe_step` count the steps of this checkpoint directory.

    A further directory is a stage only once the job has resumed from it. Otherwise a script that
    picks a new directory at each start would seem to make progress, and be restarted for ever.
    """
    if directory == budget.directory or not directory:
        return budget
    if not budget.directory or budget.safe_step is None:
        return replace(budget, directory=directory)
    stages = dict(budget.other_stages)
    if not resumed_from and directory not in stages:
        return budget
    safe_step = stages.pop(directory, 0)
    others = (*stages.items(), (budget.directory, budget.safe_step))[-_MAX_STAGES:]
    return replace(budget, directory=directory, safe_step=safe_step, other_stages=others)


def advance_safe_step(budget: RestartBudget, step: int, directory: str = "") -> RestartBudget:
    """Notes that the job has restored this step, or could restore it."""
    if directory and budget.directory and directory != budget.directory:
        return budget
    if budget.safe_step is None:
        return replace(budget, safe_step=step)
    if step > budget.safe_step:
        return replace(budget, safe_step=step, progressed=True, failures_without_progress=0)
    # Never lower it, or steps repeated after a corrupt checkpoint would count as progress again.
    return budget


def note_progress(budget: RestartBudget) -> RestartBudget:
    """Notes a new checkpoint whose step is unknown."""
    safe_step = budget.safe_step or 0
    return replace(budget, safe_step=safe_step, progressed=True, failures_without_progress=0)


def charge_failure(budget: RestartBudget, under_way: bool, now: float) -> RestartBudget:
    """Counts a failure. Without steps, getting past start-up (`under_way`) counts as progress."""
    progressed = under_way if budget.safe_step is None else budget.progressed
    return replace(
        budget,
        failures=budget.failures + 1,
        progressed=False,
        failures_without_progress=0 if progressed else budget.failures_without_progress + 1,
        failed_at=(*budget.failed_at[-MAX_RESTARTS_PER_DAY:], now),
    )


def exhaustion_reason(
    budget: RestartBudget, max_restarts: int | None, is_script_error: bool
) -> str | None:
    """Returns why the failure that was just charged ends the job, or None if it does not."""
    if max_restarts is not None:
        if budget.failures > max_restarts:
            return f"all restarts are used up (--max-restarts {max_restarts})"
        return None
    fix = "`elasticctl why` shows the error" if is_script_error else "--max-restarts allows more"
    if budget.safe_step is not None:
        if budget.failures_without_progress < MAX_FAILURES_WITHOUT_PROGRESS:
            return None
        return (
            f"{MAX_FAILURES_WITHOUT_PROGRESS} failures in a row without getting past step "
            f"{budget.safe_step} ({fix})"
        )
    times = budget.failed_at
    if len(times) > MAX_RESTARTS_PER_DAY and times[-1] - times[0] < DAY_S:
        return f"{len(times)} failures in 24 hours, and the script reports no progress ({fix})"
    return None


def backoff_s(budget: RestartBudget) -> float:
    """Returns the delay before the next restart."""
    if budget.failures_without_progress < 2:
        return 0.0
    doublings = min(budget.failures_without_progress - 2, 16)
    return min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2.0**doublings)
