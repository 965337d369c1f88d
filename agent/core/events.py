"""What the agent observes. Times are seconds on one clock that never steps."""

from dataclasses import dataclass

from elasticd.agent.core.faults import Finding
from elasticd.agent.core.messages import Message, Notice
from elasticd.agent.core.scout import Survey
from elasticd.agent.core.stock import Stock
from elasticd.agent.core.vitals import Group


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class StopRequested:
    signal: int


@dataclass(frozen=True)
class Prepared:
    """This node could host the store of the generation after the given one."""

    generation: int
    port: int


@dataclass(frozen=True)
class ScriptRead:
    """The digest of this node's script, as it was when that generation started."""

    generation: int
    digest: str


@dataclass(frozen=True)
class Warming:
    """Is the template still importing?"""

    busy: bool


@dataclass(frozen=True)
class Launched:
    """Every worker of the generation has been asked for."""

    cold_reason: str | None  # None if they are forked from the template


@dataclass(frozen=True)
class LaunchFailed:
    reason: str


@dataclass(frozen=True)
class Stocked:
    """The snapshots in this node's memory have changed."""

    stock: Stock


@dataclass(frozen=True)
class WorkerEvent:
    rank: int


@dataclass(frozen=True)
class WorkerStarted(WorkerEvent):
    pid: int


@dataclass(frozen=True)
class WorkerCommunicated(WorkerEvent):
    """It has begun another collective or transfer."""

    completed: bool = True


@dataclass(frozen=True)
class WorkerFinished(WorkerEvent):
    """Its script has ended well. Its threads and exit handlers may still be running."""


@dataclass(frozen=True)
class PhaseBegan(WorkerEvent):
    token: int
    name: str
    timeout_s: float


@dataclass(frozen=True)
class PhaseEnded(WorkerEvent):
    token: int


@dataclass(frozen=True)
class WorkerLooked(WorkerEvent):
    """Its probe's answer."""

    waiting: bool
    place: str
    debugged: bool = False
    groups: tuple[Group, ...] | None = None


@dataclass(frozen=True)
class WorkerLocated(WorkerEvent):
    """Its stack was read from outside."""

    place: str


@dataclass(frozen=True)
class WorkerSampled(WorkerEvent):
    """Its process tree, as the kernel and NVML see it."""

    cpu_s: float
    io_bytes: int = 0
    in_io: bool = False
    stopped: bool = False
    traced: bool = False
    gpu_busy: bool | None = None
    has_probe: bool = True


@dataclass(frozen=True)
class WorkerPaced(WorkerEvent):
    """The shares of a second or more that it spent outside collectives, and waiting for a CPU."""

    outside: float
    starved: float
    groups: tuple[str, ...]


@dataclass(frozen=True)
class WorkerLogged(WorkerEvent):
    """NCCL has said that it is giving up. The process would take a minute to follow."""

    at: float
    line: str


@dataclass(frozen=True)
class WorkerResumed(WorkerEvent):
    step: int
    tier: str | None = None


@dataclass(frozen=True)
class WorkerStepped(WorkerEvent):
    step: int
    stalled_s: float = 0.0  # by snapshots and saves, in all


@dataclass(frozen=True)
class WorkerSaved(WorkerEvent):
    step: int


@dataclass(frozen=True)
class WorkerRaised(WorkerEvent):
    """Its script has ended badly. The process is still running its exit handlers."""

    at: float
    summary: str = ""  # empty for a plain `sys.exit`
    place: str = ""
    traceback: str = ""
    is_waiting: bool = False  # rather, it waits to be told whether to unwind


@dataclass(frozen=True)
class WorkerEntered(WorkerEvent):
    """It is in a `restartable` function."""

    unwind_s: float


@dataclass(frozen=True)
class WorkerUnwound(WorkerEvent):
    """It has no process group any more, and waits for its next place."""


@dataclass(frozen=True)
class WorkerUnfit(WorkerEvent):
    reason: str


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


@dataclass(frozen=True)
class Found:
    finding: Finding


@dataclass(frozen=True)
class Ailing:
    """All the findings that still hold."""

    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Checked:
    pass


@dataclass(frozen=True)
class Tested:
    number: int


@dataclass(frozen=True)
class Examined:
    number: int


@dataclass(frozen=True)
class Received:
    message: Message


@dataclass(frozen=True)
class Refused:
    """Nothing listens at a peer's address."""

    address: str


@dataclass(frozen=True)
class Seen:
    """What one of the stores holds."""

    store: int
    version: str  # empty if it holds nothing
    notice: Notice | None = None
    problem: str = ""  # why what it holds is no notice
    attendant: str = ""  # the instance that has lately said that it leads


@dataclass(frozen=True)
class Swapped:
    store: int
    version: str | None  # None if it failed, or may have


@dataclass(frozen=True)
class StoreFailed:
    store: int
    reason: str
    final: bool = False  # trying again cannot help


@dataclass(frozen=True)
class Surveyed:
    survey: Survey


@dataclass(frozen=True)
class Hosting:
    """This node serves the first c10d endpoint, and so may found a run."""


@dataclass(frozen=True)
class Forced:
    """An operator vouches that the missing nodes are not training."""


ClusterEvent = Received | Refused | Seen | Swapped | StoreFailed | Surveyed | Hosting | Forced
HealthEvent = Found | Ailing | Checked | Tested | Examined
LocalEvent = (
    StopRequested
    | Prepared
    | ScriptRead
    | Warming
    | Launched
    | LaunchFailed
    | Stocked
    | WorkerEvent
    | HealthEvent
)
Event = Tick | ClusterEvent | LocalEvent
