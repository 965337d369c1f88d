"""Keeps watch over one generation's workers on this node, and sums them up for the leader."""

import math
import statistics
from collections import deque

from msgspec import Struct, field

from elasticd.agent.core import events
from elasticd.agent.core.actions import Action, SampleWorkers
from elasticd.agent.core.model.faults import HealthPolicy
from elasticd.agent.core.model.telemetry import BusyShare, StalledRank

STALL_THRESHOLD_S = 1.0
# A look is cheap and a deep one is not, and both get rarer as the quiet lasts.
_MIN_PROBE_INTERVAL_S, _MAX_PROBE_INTERVAL_S, _DEEP_PROBE_AFTER_S = 0.4, 10.0, 10.0
_PROBE_TIMEOUT_S = 1.0
_SUSPENSION_GAP_S = 3.0
# Less than this, over the last few seconds, is the noise of timers and log lines.
_BUSY_CORES, _BUSY_BYTES_PER_S, _WORK_WINDOW_S = 0.05, 20_000, 10.0
_MAX_PHASES = 64
BUSY_SHARE_WINDOWS = (8, 64)
_STEPS_PER_READING = 5


class _BusyShareReading(Struct, frozen=True):
    """Shares of a rank's time, as in `Pace`."""

    share: float
    cpu_wait_share: float
    saving_share: float


class _RankProgress(Struct):
    progress_at: float
    responded_at: float
    is_starting: bool = True
    is_exiting: bool = False
    has_ended: bool = False
    probe_sent_at: float | None = None  # the first question that is still open
    last_probe: events.WorkerProbed | None = None
    location: str = ""
    moved_at: float | None = None
    samples: deque[tuple[float, events.WorkerSampled]] = field(default_factory=deque)
    cpu_at: float = -math.inf  # when it was last seen at work
    io_at: float = -math.inf
    phases: dict[int, tuple[float, str]] = field(default_factory=dict)  # deadline and name
    steps: int | None = None  # since the last reading
    busy_samples: list[events.WorkerBusyShare] = field(default_factory=list)  # of the next reading
    reading_began_at: float | None = None  # when the next reading began
    total_saving_s: float = 0.0  # in snapshots and saves, as the rank last reported in total
    saving_s: float = 0.0  # the part of that since the last reading
    readings: deque[_BusyShareReading] = field(
        default_factory=lambda: deque(maxlen=BUSY_SHARE_WINDOWS[-1])
    )
    busy_shares: tuple[BusyShare, ...] = ()

    def reset_stall_timers(self, now: float) -> None:
        self.progress_at = self.responded_at = now
        self.last_probe, self.probe_sent_at, self.location, self.moved_at = None, None, "", None
        self.samples.clear()

    def extend_phases(self, seconds: float) -> None:
        self.phases = {token: (end + seconds, name) for token, (end, name) in self.phases.items()}


class ProgressMonitor:
    def __init__(self, policy: HealthPolicy, ranks: range, now: float) -> None:
        self._policy = policy
        self._ranks = {rank: _RankProgress(now, now) for rank in ranks}
        self._next_probe_at = self._awake_at = now

    @property
    def deadline(self) -> float:
        live = [rank.progress_at for rank in self._ranks.values() if not rank.has_ended]
        return max(self._next_probe_at, min(live, default=math.inf) + STALL_THRESHOLD_S)

    def reset_if_suspended(self, now: float) -> None:
        if (
            now - self._awake_at > _SUSPENSION_GAP_S
        ):  # this agent was, and blames nobody for that time
            for rank in self._ranks.values():
                rank.reset_stall_timers(now)
                rank.extend_phases(now - self._awake_at)
        self._awake_at = now

    def handle_event(self, event: events.Event, now: float) -> list[Action]:
        if isinstance(event, events.HealthPolicyChanged):
            self._policy = event.policy
        if isinstance(event, events.WorkerEvent) and event.rank in self._ranks:
            self._apply_event(self._ranks[event.rank], event, now)
        if not isinstance(event, events.Tick) or now < self.deadline:
            return []
        quiet = {
            number: now - rank.progress_at
            for number, rank in self._ranks.items()
            if not rank.has_ended and now >= rank.progress_at + STALL_THRESHOLD_S
        }
        self._next_probe_at = now + min(
            _MAX_PROBE_INTERVAL_S, max(_MIN_PROBE_INTERVAL_S, min(quiet.values(), default=0) / 8)
        )
        for rank in map(self._ranks.__getitem__, quiet):
            if rank.probe_sent_at is None:
                rank.probe_sent_at = now
        deep_s = min(_DEEP_PROBE_AFTER_S, self._policy.hang_timeout_s / 3)
        return [SampleWorkers(tuple(quiet), tuple(rank for rank in quiet if quiet[rank] >= deep_s))]

    def stalled_ranks(self, now: float) -> tuple[StalledRank, ...]:
        return tuple(
            _summarize_stall(number, rank, now)
            for number, rank in self._ranks.items()
            if now
            >= min(
                [rank.progress_at + STALL_THRESHOLD_S, *(end for end, _ in rank.phases.values())]
            )
        )

    def busy_shares(self) -> tuple[BusyShare, ...]:
        return tuple(pace for rank in self._ranks.values() for pace in rank.busy_shares)

    def _apply_event(self, rank: _RankProgress, event: events.WorkerEvent, now: float) -> None:
        match event:
            case events.WorkerResumed():
                rank.total_saving_s = 0.0  # a new Checkpointer or Progress counts from zero
            case events.WorkerStepped(stalled_s=stalled_s):
                rank.is_starting, rank.steps = False, (rank.steps or 0) + 1
                rank.reading_began_at = (
                    now if rank.reading_began_at is None else rank.reading_began_at
                )
                rank.saving_s += max(0.0, stalled_s - rank.total_saving_s)
                rank.total_saving_s = max(rank.total_saving_s, stalled_s)
                rank.reset_stall_timers(now)
            case events.WorkerCommunicated():
                rank.is_starting = False
                rank.reset_stall_timers(now)
            case events.WorkerFinished():
                rank.is_exiting = True
                rank.reset_stall_timers(now)
            case events.WorkerPhaseBegan(_, token, name, timeout_s) if (
                len(rank.phases) < _MAX_PHASES
            ):
                rank.phases[token] = (now + timeout_s, name)
            case events.WorkerPhaseEnded(_, token):
                rank.phases.pop(token, None)
                rank.reset_stall_timers(now)
            case events.WorkerExited() | events.WorkerRaised():
                rank.has_ended = True
                rank.phases.clear()
            case events.WorkerProbed() if not rank.has_ended:
                if rank.last_probe and rank.last_probe.is_debugged:
                    rank.extend_phases(now - rank.responded_at)
                    if not event.is_debugged:
                        rank.reset_stall_timers(now)
                elif rank.last_probe and rank.last_probe.location != event.location:
                    rank.moved_at = now
                rank.last_probe, rank.responded_at, rank.probe_sent_at, rank.location = (
                    event,
                    now,
                    None,
                    event.location,
                )
            case events.WorkerStackRead(_, place):
                rank.location = place
            case events.WorkerSampled():
                _add_process_sample(rank, event, now)
            case events.WorkerBusyShare():
                _add_busy_share(rank, event, now)


def _add_process_sample(rank: _RankProgress, sample: events.WorkerSampled, now: float) -> None:
    if rank.samples and ((last := rank.samples[-1])[1].is_traced or last[1].is_stopped):
        rank.extend_phases(now - last[0])
        if not (sample.is_traced or sample.is_stopped):
            rank.reset_stall_timers(now)
    while len(rank.samples) > 1 and rank.samples[0][0] < now - _WORK_WINDOW_S:
        rank.samples.popleft()
    if rank.samples:
        at, first = rank.samples[0]
        # The 0.02 is the kernel's unit of account, twice.
        if sample.gpu_busy or abs(sample.cpu_s - first.cpu_s) > _BUSY_CORES * (now - at) + 0.02:
            rank.cpu_at = now
        if sample.in_io or abs(sample.io_bytes - first.io_bytes) > _BUSY_BYTES_PER_S * (
            now - at + 1
        ):
            rank.io_at = now
    rank.samples.append((now, sample))


def _add_busy_share(rank: _RankProgress, part: events.WorkerBusyShare, now: float) -> None:
    """Where steps are known, a reading spans several, since batches differ."""
    rank.busy_samples = [*rank.busy_samples[-1000:], part]
    if rank.steps is not None and rank.steps < _STEPS_PER_READING:
        return
    parts, rank.busy_samples, rank.steps = rank.busy_samples, [], rank.steps and 0
    length_s = 0.0 if rank.reading_began_at is None else now - rank.reading_began_at
    rank.readings.append(
        _BusyShareReading(
            share=statistics.fmean(part.busy_share for part in parts),
            cpu_wait_share=statistics.fmean(part.cpu_wait_share for part in parts),
            saving_share=min(1.0, rank.saving_s / length_s) if length_s > 0 else 0.0,
        )
    )
    rank.reading_began_at, rank.saving_s = now, 0.0
    paces = []
    for window in (window for window in BUSY_SHARE_WINDOWS if window <= len(rank.readings)):
        readings = list(rank.readings)[-window:]
        mean = statistics.fmean(reading.share for reading in readings)
        squares = sum((reading.share - mean) ** 2 for reading in readings)
        error = math.sqrt(squares / (window - 1) / window)
        starved = statistics.fmean(reading.cpu_wait_share for reading in readings)
        saving = statistics.fmean(reading.saving_share for reading in readings)
        paces.append(BusyShare(part.rank, window, mean, error, starved, part.groups, saving))
    rank.busy_shares = tuple(paces)


def _summarize_stall(number: int, rank: _RankProgress, now: float) -> StalledRank:
    sample = rank.samples[-1][1] if rank.samples else None
    silent_s = 0.0
    if sample and sample.has_probe and rank.probe_sent_at is not None and not rank.has_ended:
        # One that has never answered has been silent since its last progress.
        since = rank.probe_sent_at if rank.last_probe else rank.responded_at
        silent_s = now - since if now >= rank.probe_sent_at + _PROBE_TIMEOUT_S else 0.0
    look = None if silent_s else rank.last_probe
    no_io_s = now - max(rank.progress_at, rank.io_at)
    idle_s = min(no_io_s, now - rank.cpu_at)
    gil_s = 0 if rank.is_exiting else min(silent_s, no_io_s)  # a probe ends before its interpreter
    deadline, phase = min(rank.phases.values(), default=(math.inf, None))
    return StalledRank(
        rank=number,
        since_progress_s=now - rank.progress_at,
        since_moved_s=None if rank.moved_at is None else now - rank.moved_at,
        stuck_s=max(idle_s, gil_s) if len(rank.samples) > 1 or rank.has_ended else 0,
        unresponsive_s=silent_s,
        is_waiting=bool(look and look.is_waiting),
        groups=look.groups if look else None,
        location=rank.location,
        is_stopped=bool(sample and sample.is_stopped and not rank.has_ended),
        is_debugged=bool(
            (sample and sample.is_traced) or (rank.last_probe and rank.last_probe.is_debugged)
        ),
        gpu_busy=sample.gpu_busy if sample else None,
        is_starting=rank.is_starting and not rank.has_ended,
        is_exiting=rank.is_exiting and not rank.has_ended,
        has_ended=rank.has_ended,
        phase=phase,
        is_overdue=now >= deadline,
    )
