"""Where the job's time has gone. Every second is in exactly one category.

The leader keeps the account, and every node has a copy. It is not in the record, since it changes
with each beat. Hosts' clocks differ, so it holds durations, and `at` is on its holder's clock.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from elasticd.agent.core.record import Job, JobState

Category = Literal[
    "training",
    "start_up",
    "detection",
    "restart",
    "restore",
    "repeated_steps",
    "checkpoint_stall",
    "waiting_for_nodes",
    "paused",
]
CATEGORIES: tuple[Category, ...] = get_args(Category)

# A script that shows no sign of progress is taken to be past its start-up after this.
START_UP_S = 30.0


@dataclass(frozen=True)
class Laps:
    """A stretch of time, up to now."""

    doing: Category
    tail_s: float = 0.0  # since the last step: a fault may yet turn it into a loss
    seconds: Mapping[Category, float] = field(default_factory=dict)  # before that
    step: int | None = None
    step_s: float | None = None

    @property
    def total_s(self) -> float:
        return self.tail_s + sum(self.seconds.values())


@dataclass(frozen=True)
class Account:
    began_at: float
    at: float
    first: int  # the generation before its first. A job that is run anew gets a new account
    open: Laps
    closed: Mapping[Category, float] = field(default_factory=dict)
    generation: int = 0
    is_live: bool = False  # `open` is that generation's
    reached: int | None = None  # by earlier generations; None if the script has never said
    is_over: bool = False

    @property
    def age(self) -> tuple[int, int, bool]:
        return self.first, self.generation, self.is_over

    @property
    def seconds(self) -> dict[Category, float]:
        total = _add(self.closed, self.open.seconds, {self.open.doing: self.open.tail_s})
        return {category: total.get(category, 0.0) for category in CATEGORIES}

    @property
    def knows_steps(self) -> bool:
        return self.reached is not None or self.open.step is not None

    @property
    def goodput(self) -> float | None:
        """Without steps, there is no telling new work from work that is done again."""
        seconds = self.seconds
        wanted_s = sum(seconds.values()) - seconds["paused"]
        return seconds["training"] / wanted_s if self.knows_steps and wanted_s > 0 else None

    def until(self, now: float) -> "Account":
        gap_s = 0 if self.is_over else max(0, now - self.at)
        return replace(self, at=now, open=replace(self.open, tail_s=self.open.tail_s + gap_s))


def interrupted(account: Account) -> Account:
    """As an agent finds it on disk. The job has been without this node since."""
    is_paused = account.open.doing == "paused"
    return _close(account, "paused" if is_paused else "waiting_for_nodes", None)


def follow(
    account: Account | None, job: Job, laps: Sequence[Laps], failed_at: float | None, now: float
) -> Account:
    """`laps` are those of the generation's nodes, the freshest first."""
    if account is None or (account.is_over and not job.verdict):
        # One that begins in mid-run gives way to any that a node remembers.
        account = Account(now, now, -1 if job.started else job.generation, Laps("start_up"))
    account = account.until(now)
    if account.is_live and account.generation == job.generation and laps:
        account = replace(account, open=_merge(account.open.total_s, laps, job))
    doing = _doing(job)
    if account.is_live and not (job.live and account.generation == job.generation):
        account = _close(account, doing, None if failed_at is None else now - failed_at)
    elif not account.is_live and (job.live or doing != account.open.doing):
        account = _close(account, doing, None)
    is_over = bool(job.verdict and job.verdict.state is not JobState.STOPPED)
    return replace(account, generation=job.generation, is_live=job.live, is_over=is_over)


def launching(job: Job) -> Category:
    return "restart" if job.restarts > 0 else "start_up"


def _doing(job: Job) -> Category:
    if job.live:
        return launching(job)
    if job.verdict or job.state is JobState.PAUSED:
        return "paused"
    if job.ending:
        return "checkpoint_stall"
    if job.state is JobState.WAITING:
        return "waiting_for_nodes"
    return "restart" if job.started else "start_up"


def _merge(total_s: float, laps: Sequence[Laps], job: Job) -> Laps:
    """One node speaks for all, since they move in step. But all wait for the slowest snapshot."""
    one, seconds = laps[0], _add(laps[0].seconds)
    stall_s = max(other.seconds.get("checkpoint_stall", 0) for other in laps)
    more_s = min(stall_s - seconds.get("checkpoint_stall", 0), seconds.get("training", 0))
    # The generation was formed a moment before that node heard of it.
    lead_s = max(0, total_s - one.total_s)
    seconds = _add(seconds, {"checkpoint_stall": more_s, "training": -more_s})
    seconds = _add(seconds, {launching(job): lead_s})
    scale = total_s / one.total_s if one.total_s > total_s else 1
    is_mute = not job.lessons.has_progressed and one.doing == launching(job)
    return Laps(
        doing="training" if is_mute and one.tail_s > START_UP_S else one.doing,
        tail_s=one.tail_s * scale,
        seconds={category: spent_s * scale for category, spent_s in seconds.items()},
        step=max((other.step for other in laps if other.step is not None), default=None),
        step_s=one.step_s,
    )


def _close(account: Account, doing: Category, since_fault_s: float | None) -> Account:
    laps, tail = account.open, {account.open.doing: account.open.tail_s}
    if since_fault_s is not None:
        detection_s = min(laps.tail_s, max(0, since_fault_s))
        is_lost = laps.doing == "training" and account.knows_steps  # a step was cut short
        tail = {"repeated_steps" if is_lost else laps.doing: laps.tail_s - detection_s}
        tail["detection"] = detection_s
    steps = [step for step in (account.reached, laps.step) if step is not None]
    return replace(
        account,
        closed=_add(account.closed, laps.seconds, tail),
        open=Laps(doing, step_s=laps.step_s),
        is_live=False,
        reached=max(steps, default=None),
    )


def _add(*parts: Mapping[Category, float]) -> dict[Category, float]:
    total: Counter[Category] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)
