"""What a node says of its workers in every beat. Durations run up to the moment of that beat."""

from dataclasses import dataclass

from elasticd.agent.core.faults import Finding
from elasticd.agent.core.goodput import Laps


@dataclass(frozen=True)
class Group:
    """One rank's place in one process group, from its flight recorder."""

    name: str
    members: tuple[tuple[int, int, int], ...]  # as ranges: start, stop and step
    entered: int  # the number of its last collective
    pending: int | None  # that of the oldest that is not complete
    operation: str  # what that one is
    timeout_s: float


@dataclass(frozen=True)
class Quiet:
    """A rank that has made no progress for a while."""

    rank: int
    quiet_s: float
    stuck_s: float = 0.0  # without work of any kind, or with the GIL held
    moved_s: float | None = None  # since it was last seen to go from one line to another
    silent_s: float = 0.0  # its probe has not answered
    waiting: bool = False  # for other ranks
    groups: tuple[Group, ...] | None = None  # None until they have been read
    place: str = ""
    stopped: bool = False
    debugged: bool = False
    gpu_busy: bool | None = None
    starting: bool = False  # it has shown no progress yet
    exiting: bool = False  # its script has ended
    ended: bool = False  # its process has, or is about to
    phase: str | None = None
    overdue: bool = False  # that phase has missed its deadline


@dataclass(frozen=True)
class Pace:
    """The share of its time that a rank has lately spent outside collectives."""

    rank: int
    window: int  # how many readings this is the mean of
    outside: float
    error: float  # the standard error of that
    starved: float  # the share in which it waited for a CPU
    groups: tuple[str, ...]  # whose members do the same work
    saving: float = 0.0  # the share in which it took snapshots or saved checkpoints


@dataclass(frozen=True)
class Vitals:
    quiet_s: float | None = None  # since any worker last made progress
    step: int | None = None
    quiet: tuple[Quiet, ...] = ()
    paces: tuple[Pace, ...] = ()
    ailments: tuple[Finding, ...] = ()  # the findings that still hold
    laps: Laps | None = None
