"""Where the job's time has gone. Every second is in exactly one category.

The leader keeps the account, and every node has a copy. It is not in the record, since it changes
with each beat. Hosts' clocks differ, so it holds durations, and `at` is on its holder's clock.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from msgspec import Struct, field

from elasticd.agent.core.model import replace
from elasticd.agent.core.model.job import Job, JobState

TimeCategory = Literal[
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
TIME_CATEGORIES: tuple[TimeCategory, ...] = get_args(TimeCategory)

# A script that shows no sign of progress is taken to be past its start-up after this.
START_UP_S = 30.0


class TimeBreakdown(Struct, frozen=True):
    """A stretch of time, up to now."""

    category: TimeCategory = field(name="doing")
    pending_s: float = field(
        name="tail_s", default=0.0
    )  # since the last step: a fault may yet turn it into a loss
    seconds: Mapping[TimeCategory, float] = field(default_factory=dict)  # before that
    step: int | None = None
    step_s: float | None = None

    @property
    def total_s(self) -> float:
        return self.pending_s + sum(self.seconds.values())


class GoodputStats(Struct, frozen=True):
    began_at: float
    updated_at: float = field(name="at")
    base_generation: int = field(
        name="first"
    )  # the generation before its first. A job that is run anew gets a new account
    current: TimeBreakdown = field(name="open")
    past_seconds: Mapping[TimeCategory, float] = field(name="closed", default_factory=dict)
    generation: int = 0
    is_live: bool = False  # `open` is that generation's
    highest_past_step: int | None = field(
        name="reached", default=None
    )  # by earlier generations; None if the script has never said
    is_over: bool = False

    @property
    def sort_key(self) -> tuple[int, int, bool]:
        return self.base_generation, self.generation, self.is_over

    @property
    def seconds(self) -> dict[TimeCategory, float]:
        total = _sum_seconds(
            self.past_seconds, self.current.seconds, {self.current.category: self.current.pending_s}
        )
        return {category: total.get(category, 0.0) for category in TIME_CATEGORIES}

    @property
    def has_steps(self) -> bool:
        return self.highest_past_step is not None or self.current.step is not None

    @property
    def ratio(self) -> float | None:
        """Without steps, there is no telling new work from work that is done again."""
        seconds = self.seconds
        wanted_s = sum(seconds.values()) - seconds["paused"]
        return seconds["training"] / wanted_s if self.has_steps and wanted_s > 0 else None

    def advanced_to(self, now: float) -> "GoodputStats":
        gap_s = 0 if self.is_over else max(0, now - self.updated_at)
        return replace(
            self,
            updated_at=now,
            current=replace(self.current, pending_s=self.current.pending_s + gap_s),
        )


def after_agent_restart(account: GoodputStats) -> GoodputStats:
    """As an agent finds it on disk. The job has been without this node since."""
    is_paused = account.current.category == "paused"
    return _close_interval(account, "paused" if is_paused else "waiting_for_nodes", None)


def update_stats(
    account: GoodputStats | None,
    job: Job,
    laps: Sequence[TimeBreakdown],
    failed_at: float | None,
    now: float,
) -> GoodputStats:
    """`laps` are those of the generation's nodes, the freshest first."""
    if account is None or (account.is_over and not job.result):
        # One that begins in mid-run gives way to any that a node remembers.
        account = GoodputStats(
            now, now, -1 if job.has_started else job.generation, TimeBreakdown("start_up")
        )
    account = account.advanced_to(now)
    if account.is_live and account.generation == job.generation and laps:
        account = replace(account, current=_merge_breakdowns(account.current.total_s, laps, job))
    doing = _current_category(job)
    if account.is_live and not (job.live and account.generation == job.generation):
        account = _close_interval(account, doing, None if failed_at is None else now - failed_at)
    elif not account.is_live and (job.live or doing != account.current.category):
        account = _close_interval(account, doing, None)
    is_over = bool(job.result and job.result.state is not JobState.STOPPED)
    return replace(account, generation=job.generation, is_live=job.live, is_over=is_over)


def launch_category(job: Job) -> TimeCategory:
    return "restart" if job.restarts > 0 else "start_up"


def _current_category(job: Job) -> TimeCategory:
    if job.live:
        return launch_category(job)
    if job.result or job.state is JobState.PAUSED:
        return "paused"
    if job.pending_result:
        return "checkpoint_stall"
    if job.state is JobState.WAITING:
        return "waiting_for_nodes"
    return "restart" if job.has_started else "start_up"


def _merge_breakdowns(total_s: float, laps: Sequence[TimeBreakdown], job: Job) -> TimeBreakdown:
    """One node speaks for all, since they move in step. But all wait for the slowest snapshot."""
    one, seconds = laps[0], _sum_seconds(laps[0].seconds)
    stall_s = max(other.seconds.get("checkpoint_stall", 0) for other in laps)
    more_s = min(stall_s - seconds.get("checkpoint_stall", 0), seconds.get("training", 0))
    # The generation was formed a moment before that node heard of it.
    lead_s = max(0, total_s - one.total_s)
    seconds = _sum_seconds(seconds, {"checkpoint_stall": more_s, "training": -more_s})
    seconds = _sum_seconds(seconds, {launch_category(job): lead_s})
    scale = total_s / one.total_s if one.total_s > total_s else 1
    is_mute = not job.history.has_progressed and one.category == launch_category(job)
    return TimeBreakdown(
        category="training" if is_mute and one.pending_s > START_UP_S else one.category,
        pending_s=one.pending_s * scale,
        seconds={category: spent_s * scale for category, spent_s in seconds.items()},
        step=max((other.step for other in laps if other.step is not None), default=None),
        step_s=one.step_s,
    )


def _close_interval(
    account: GoodputStats, doing: TimeCategory, since_fault_s: float | None
) -> GoodputStats:
    laps, tail = account.current, {account.current.category: account.current.pending_s}
    if since_fault_s is not None:
        detection_s = min(laps.pending_s, max(0, since_fault_s))
        is_lost = laps.category == "training" and account.has_steps  # a step was cut short
        tail = {"repeated_steps" if is_lost else laps.category: laps.pending_s - detection_s}
        tail["detection"] = detection_s
    steps = [step for step in (account.highest_past_step, laps.step) if step is not None]
    return replace(
        account,
        past_seconds=_sum_seconds(account.past_seconds, laps.seconds, tail),
        current=TimeBreakdown(doing, step_s=laps.step_s),
        is_live=False,
        highest_past_step=max(steps, default=None),
    )


def _sum_seconds(*parts: Mapping[TimeCategory, float]) -> dict[TimeCategory, float]:
    total: Counter[TimeCategory] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)
