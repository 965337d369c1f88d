"""What the agent observes. Times are seconds on one clock that never steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class StopRequested:
    signal: int


@dataclass(frozen=True)
class Launched:
    """Every worker of the generation has been asked for."""

    cold_reason: str | None  # None if they are forked from the template


@dataclass(frozen=True)
class LaunchFailed:
    reason: str


@dataclass(frozen=True)
class Committed:
    step: int


@dataclass(frozen=True)
class WorkerEvent:
    rank: int


@dataclass(frozen=True)
class WorkerStarted(WorkerEvent):
    pid: int


@dataclass(frozen=True)
class WorkerCommunicated(WorkerEvent):
    """It has completed a collective."""


@dataclass(frozen=True)
class WorkerResumed(WorkerEvent):
    step: int


@dataclass(frozen=True)
class WorkerStepped(WorkerEvent):
    step: int


@dataclass(frozen=True)
class WorkerRaised(WorkerEvent):
    """Its script has ended badly. The process is still running its exit handlers."""

    at: float
    summary: str = ""  # empty for a plain `sys.exit`
    place: str = ""
    traceback: str = ""


@dataclass(frozen=True)
class WorkerGaveUp(WorkerEvent):
    reason: str
    status: int


@dataclass(frozen=True)
class WorkerExited(WorkerEvent):
    at: float
    code: int  # negative for a signal
    last_words: str = ""


@dataclass(frozen=True)
class WorkerGone(WorkerEvent):
    """Nothing is left of its process tree."""


Event = Tick | StopRequested | Launched | LaunchFailed | Committed | WorkerEvent
