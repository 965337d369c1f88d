"""Keeps watch over one generation's workers on this node, and sums them up for the leader."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field

from elasticd.agent.core import events
from elasticd.agent.core.actions import Action, Inspect
from elasticd.agent.core.faults import HealthPolicy
from elasticd.agent.core.vitals import Pace, Quiet

QUIET_S = 1.0
# A look is cheap and a deep one is not, and both get rarer as the quiet lasts.
_MIN_LOOK_S, _MAX_LOOK_S, _DEEP_S = 0.4, 10.0, 10.0
_SILENT_S = 1.0
_SUSPENDED_S = 3.0
# Less than this, over the last few seconds, is the noise of timers and log lines.
_BUSY_CORES, _BUSY_BYTES_A_S, _WORK_WINDOW_S = 0.05, 20_000, 10.0
_MAX_PHASES = 64
WINDOWS = (8, 64)
_STEPS_A_READING = 5


@dataclass(frozen=True)
class _Reading:
    """Shares of a rank's time, as in `Pace`."""

    outside: float
    starved: float
    saving: float


@dataclass
class _Rank:
    progress_at: float
    heard_at: float
    starting: bool = True
    exiting: bool = False
    ended: bool = False
    asked_at: float | None = None  # the first question that is still open
    look: events.WorkerLooked | None = None
    place: str = ""
    moved_at: float | None = None
    samples: deque[tuple[float, events.WorkerSampled]] = field(default_factory=deque)
    cpu_at: float = -math.inf  # when it was last seen at work
    io_at: float = -math.inf
    phases: dict[int, tuple[float, str]] = field(default_factory=dict)  # deadline and name
    steps: int | None = None  # since the last reading
    parts: list[events.WorkerPaced] = field(default_factory=list)  # of the next reading
    read_at: float | None = None  # when the next reading began
    stalled_s: float = 0.0  # in snapshots and saves, as the rank last reported in total
    saving_s: float = 0.0  # the part of that since the last reading
    readings: deque[_Reading] = field(default_factory=lambda: deque(maxlen=WINDOWS[-1]))
    paces: tuple[Pace, ...] = ()

    def begin_anew(self, now: float) -> None:
        self.progress_at = self.heard_at = now
        self.look, self.asked_at, self.place, self.moved_at = None, None, "", None
        self.samples.clear()

    def extend_phases(self, seconds: float) -> None:
        self.phases = {token: (end + seconds, name) for token, (end, name) in self.phases.items()}


class Vigil:
    def __init__(self, policy: HealthPolicy, ranks: range, now: float) -> None:
        self._policy = policy
        self._ranks = {rank: _Rank(now, now) for rank in ranks}
        self._look_at = self._awake_at = now

    @property
    def due(self) -> float:
        live = [rank.progress_at for rank in self._ranks.values() if not rank.ended]
        return max(self._look_at, min(live, default=math.inf) + QUIET_S)

    def wake(self, now: float) -> None:
        if now - self._awake_at > _SUSPENDED_S:  # this agent was, and blames nobody for that time
            for rank in self._ranks.values():
                rank.begin_anew(now)
                rank.extend_phases(now - self._awake_at)
        self._awake_at = now

    def step(self, event: events.Event, now: float) -> list[Action]:
        if isinstance(event, events.WorkerEvent) and event.rank in self._ranks:
            self._observe(self._ranks[event.rank], event, now)
        if not isinstance(event, events.Tick) or now < self.due:
            return []
        quiet = {
            number: now - rank.progress_at
            for number, rank in self._ranks.items()
            if not rank.ended and now >= rank.progress_at + QUIET_S
        }
        self._look_at = now + min(_MAX_LOOK_S, max(_MIN_LOOK_S, min(quiet.values(), default=0) / 8))
        for rank in map(self._ranks.__getitem__, quiet):
            if rank.asked_at is None:
                rank.asked_at = now
        deep_s = min(_DEEP_S, self._policy.hang_timeout_s / 3)
        return [Inspect(tuple(quiet), tuple(rank for rank in quiet if quiet[rank] >= deep_s))]

    def quiet(self, now: float) -> tuple[Quiet, ...]:
        return tuple(
            _sum_up(number, rank, now)
            for number, rank in self._ranks.items()
            if now >= min([rank.progress_at + QUIET_S, *(end for end, _ in rank.phases.values())])
        )

    def paces(self) -> tuple[Pace, ...]:
        return tuple(pace for rank in self._ranks.values() for pace in rank.paces)

    def _observe(self, rank: _Rank, event: events.WorkerEvent, now: float) -> None:
        match event:
            case events.WorkerResumed():
                rank.stalled_s = 0.0  # a new Checkpointer or Progress counts from zero
            case events.WorkerStepped(stalled_s=stalled_s):
                rank.starting, rank.steps = False, (rank.steps or 0) + 1
                rank.read_at = now if rank.read_at is None else rank.read_at
                rank.saving_s += max(0.0, stalled_s - rank.stalled_s)
                rank.stalled_s = max(rank.stalled_s, stalled_s)
                rank.begin_anew(now)
            case events.WorkerCommunicated():
                rank.starting = False
                rank.begin_anew(now)
            case events.WorkerFinished():
                rank.exiting = True
                rank.begin_anew(now)
            case events.PhaseBegan(_, token, name, timeout_s) if len(rank.phases) < _MAX_PHASES:
                rank.phases[token] = (now + timeout_s, name)
            case events.PhaseEnded(_, token):
                rank.phases.pop(token, None)
                rank.begin_anew(now)
            case events.WorkerExited() | events.WorkerRaised():
                rank.ended = True
                rank.phases.clear()
            case events.WorkerLooked() if not rank.ended:
                if rank.look and rank.look.debugged:
                    rank.extend_phases(now - rank.heard_at)
                    if not event.debugged:
                        rank.begin_anew(now)
                elif rank.look and rank.look.place != event.place:
                    rank.moved_at = now
                rank.look, rank.heard_at, rank.asked_at, rank.place = event, now, None, event.place
            case events.WorkerLocated(_, place):
                rank.place = place
            case events.WorkerSampled():
                _sample(rank, event, now)
            case events.WorkerPaced():
                _pace(rank, event, now)


def _sample(rank: _Rank, sample: events.WorkerSampled, now: float) -> None:
    if rank.samples and ((last := rank.samples[-1])[1].traced or last[1].stopped):
        rank.extend_phases(now - last[0])
        if not (sample.traced or sample.stopped):
            rank.begin_anew(now)
    while len(rank.samples) > 1 and rank.samples[0][0] < now - _WORK_WINDOW_S:
        rank.samples.popleft()
    if rank.samples:
        at, first = rank.samples[0]
        # The 0.02 is the kernel's unit of account, twice.
        if sample.gpu_busy or abs(sample.cpu_s - first.cpu_s) > _BUSY_CORES * (now - at) + 0.02:
            rank.cpu_at = now
        if sample.in_io or abs(sample.io_bytes - first.io_bytes) > _BUSY_BYTES_A_S * (now - at + 1):
            rank.io_at = now
    rank.samples.append((now, sample))


def _pace(rank: _Rank, part: events.WorkerPaced, now: float) -> None:
    """Where steps are known, a reading spans several, since batches differ."""
    rank.parts = [*rank.parts[-1000:], part]
    if rank.steps is not None and rank.steps < _STEPS_A_READING:
        return
    parts, rank.parts, rank.steps = rank.parts, [], rank.steps and 0
    length_s = 0.0 if rank.read_at is None else now - rank.read_at
    rank.readings.append(
        _Reading(
            outside=statistics.fmean(part.outside for part in parts),
            starved=statistics.fmean(part.starved for part in parts),
            saving=min(1.0, rank.saving_s / length_s) if length_s > 0 else 0.0,
        )
    )
    rank.read_at, rank.saving_s = now, 0.0
    paces = []
    for window in (window for window in WINDOWS if window <= len(rank.readings)):
        readings = list(rank.readings)[-window:]
        mean = statistics.fmean(reading.outside for reading in readings)
        squares = sum((reading.outside - mean) ** 2 for reading in readings)
        error = math.sqrt(squares / (window - 1) / window)
        starved = statistics.fmean(reading.starved for reading in readings)
        saving = statistics.fmean(reading.saving for reading in readings)
        paces.append(Pace(part.rank, window, mean, error, starved, part.groups, saving))
    rank.paces = tuple(paces)


def _sum_up(number: int, rank: _Rank, now: float) -> Quiet:
    sample = rank.samples[-1][1] if rank.samples else None
    silent_s = 0.0
    if sample and sample.has_probe and rank.asked_at is not None and not rank.ended:
        # One that has never answered has been silent since its last progress.
        since = rank.asked_at if rank.look else rank.heard_at
        silent_s = now - since if now >= rank.asked_at + _SILENT_S else 0.0
    look = None if silent_s else rank.look
    no_io_s = now - max(rank.progress_at, rank.io_at)
    idle_s = min(no_io_s, now - rank.cpu_at)
    gil_s = 0 if rank.exiting else min(silent_s, no_io_s)  # a probe ends before its interpreter
    deadline, phase = min(rank.phases.values(), default=(math.inf, None))
    return Quiet(
        rank=number,
        quiet_s=now - rank.progress_at,
        moved_s=None if rank.moved_at is None else now - rank.moved_at,
        stuck_s=max(idle_s, gil_s) if len(rank.samples) > 1 or rank.ended else 0,
        silent_s=silent_s,
        waiting=bool(look and look.waiting),
        groups=look.groups if look else None,
        place=rank.place,
        stopped=bool(sample and sample.stopped and not rank.ended),
        debugged=bool((sample and sample.traced) or (rank.look and rank.look.debugged)),
        gpu_busy=sample.gpu_busy if sample else None,
        starting=rank.starting and not rank.ended,
        exiting=rank.exiting and not rank.ended,
        ended=rank.ended,
        phase=phase,
        overdue=now >= deadline,
    )
