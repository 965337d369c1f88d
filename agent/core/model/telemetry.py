"""What a node says of its workers in every beat. Durations run up to the moment of that beat."""

from msgspec import Struct, field

from elasticd.agent.core.model.faults import Finding
from elasticd.agent.core.model.goodput import TimeBreakdown

PHASE_SAVING_LAST_STEP = "saving the last step"


class ProcessGroupState(Struct, frozen=True):
    """One rank's place in one process group, from its flight recorder."""

    name: str
    members: tuple[tuple[int, int, int], ...]  # as ranges: start, stop and step
    last_seq_id: int = field(name="entered")  # the number of its last collective
    pending_seq_id: int | None = field(name="pending")  # that of the oldest that is not complete
    operation: str  # what that one is
    timeout_s: float


class StalledRank(Struct, frozen=True):
    """A rank that has made no progress for a while."""

    rank: int
    since_progress_s: float
    stuck_s: float = 0.0  # without work of any kind, or with the GIL held
    since_moved_s: float | None = None  # since it was last seen to go from one line to another
    unresponsive_s: float = 0.0  # its probe has not answered
    is_waiting: bool = False  # for other ranks
    groups: tuple[ProcessGroupState, ...] | None = None  # None until they have been read
    location: str = ""
    is_stopped: bool = False
    is_debugged: bool = False
    gpu_busy: bool | None = None
    is_starting: bool = False  # it has shown no progress yet
    is_exiting: bool = False  # its script has ended
    has_ended: bool = False  # its process has, or is about to
    phase: str | None = None
    is_overdue: bool = False  # that phase has missed its deadline


class BusyShare(Struct, frozen=True):
    """The share of its time that a rank has lately spent outside collectives."""

    rank: int
    window: int  # how many readings this is the mean of
    share: float
    standard_error: float  # the standard error of that
    cpu_wait_share: float  # the share in which it waited for a CPU
    groups: tuple[str, ...]  # whose members do the same work
    saving_share: float = 0.0  # the share in which it took snapshots or saved checkpoints


class Telemetry(Struct, frozen=True):
    since_progress_s: float | None = None  # since any worker last made progress
    step: int | None = None
    stalled_ranks: tuple[StalledRank, ...] = ()
    busy_shares: tuple[BusyShare, ...] = ()
    active_findings: tuple[Finding, ...] = ()  # the findings that still hold
    time_breakdown: TimeBreakdown | None = None
