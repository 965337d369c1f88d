"""What holds for the job as a whole, and outlives the agent."""

from dataclasses import dataclass, field, replace
from enum import Enum

from elasticd.agent.core.budget import Budget

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_STOPPED = 75


class JobState(str, Enum):
    STARTING = "starting"
    RUNNING = "running"
    RECOVERING = "recovering"
    STOPPED = "stopped"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


@dataclass(frozen=True)
class Verdict:
    state: JobState
    exit_status: int
    reason: str


@dataclass(frozen=True)
class Job:
    run: str  # tells this run from earlier ones under the same name
    generation: int = 0  # the newest that was started; the first is 1
    restarts: int = -1  # generations of this run, less the first
    budget: Budget = field(default_factory=Budget)
    verdict: Verdict | None = None


def carry_on(stored: Job | None, new_run: str, resume: bool) -> Job:
    """An interrupted run goes on with what is left of its budget. A finished one starts anew."""
    if stored is None:
        return Job(new_run)
    if resume and (stored.verdict is None or stored.verdict.state is JobState.STOPPED):
        # The checkpoints may have been changed meanwhile. The workers will say where they stand.
        budget = replace(stored.budget, safe_step=None)
        return replace(stored, budget=budget, verdict=None)
    return Job(new_run, stored.generation)
