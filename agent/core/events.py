"""What the agent observes. Times are seconds on one clock that never steps."""

from msgspec import Struct

from elasticd.agent.core.messages import PeerMessage, StateAnnouncement
from elasticd.agent.core.model.external_checkpoints import ScanResult
from elasticd.agent.core.model.faults import Finding, HealthPolicy
from elasticd.agent.core.model.snapshots import SnapshotReport
from elasticd.agent.core.model.telemetry import ProcessGroupState


class Tick(Struct, frozen=True):
    """Time has passed."""


class StopRequested(Struct, frozen=True):
    signal: int


class StorePortOpened(Struct, frozen=True):
    """This node could host the store of the generation after the given one."""

    generation: int
    port: int


class ScriptRead(Struct, frozen=True):
    """The digest of this node's script, as it was when that generation started."""

    generation: int
    digest: str


class PreloadChanged(Struct, frozen=True):
    """Is the template still importing?"""

    is_preloading: bool


class WorkersLaunched(Struct, frozen=True):
    """Every worker of the generation has been asked for."""

    cold_reason: str | None  # None if they are forked from the template


class LaunchFailed(Struct, frozen=True):
    reason: str


class SnapshotsChanged(Struct, frozen=True):
    """The snapshots in this node's memory have changed."""

    snapshot_report: SnapshotReport


class WorkerEvent(Struct, frozen=True):
    rank: int


class WorkerStarted(WorkerEvent, frozen=True):
    pid: int


class WorkerCommunicated(WorkerEvent, frozen=True):
    """It has begun another collective or transfer."""

    completed: bool = True


class WorkerFinished(WorkerEvent, frozen=True):
    """Its script has ended well. Its threads and exit handlers may still be running."""


class WorkerPhaseBegan(WorkerEvent, frozen=True):
    token: int
    name: str
    timeout_s: float


class WorkerPhaseEnded(WorkerEvent, frozen=True):
    token: int


class WorkerProbed(WorkerEvent, frozen=True):
    """Its probe's answer."""

    is_waiting: bool
    location: str
    is_debugged: bool = False
    groups: tuple[ProcessGroupState, ...] | None = None


class WorkerStackRead(WorkerEvent, frozen=True):
    """Its stack was read from outside."""

    location: str


class WorkerSampled(WorkerEvent, frozen=True):
    """Its process tree, as the kernel and NVML see it."""

    cpu_s: float
    io_bytes: int = 0
    in_io: bool = False
    is_stopped: bool = False
    is_traced: bool = False
    gpu_busy: bool | None = None
    has_probe: bool = True


class WorkerBusyShare(WorkerEvent, frozen=True):
    """The shares of a second or more that it spent outside collectives, and waiting for a CPU."""

    busy_share: float
    cpu_wait_share: float
    groups: tuple[str, ...]


class WorkerLoggedNcclError(WorkerEvent, frozen=True):
    """NCCL has said that it is giving up. The process would take a minute to follow."""

    at: float
    line: str


class WorkerResumed(WorkerEvent, frozen=True):
    step: int
    tier: str | None = None


class WorkerStepped(WorkerEvent, frozen=True):
    step: int
    stalled_s: float = 0.0  # by snapshots and saves, in all


class WorkerSaved(WorkerEvent, frozen=True):
    step: int


class WorkerRaised(WorkerEvent, frozen=True):
    """Its script has ended badly. The process is still running its exit handlers."""

    at: float
    summary: str = ""  # empty for a plain `sys.exit`
    location: str = ""
    traceback: str = ""
    is_waiting: bool = False  # rather, it waits to be told whether to unwind


class WorkerEnteredRestartable(WorkerEvent, frozen=True):
    """It is in a `restartable` function."""

    interrupt_timeout_s: float


class WorkerInterrupted(WorkerEvent, frozen=True):
    """It has no process group any more, and waits for its next place."""


class WorkerNotReusable(WorkerEvent, frozen=True):
    reason: str


class WorkerGaveUp(WorkerEvent, frozen=True):
    reason: str
    status: int


class WorkerExited(WorkerEvent, frozen=True):
    at: float
    code: int  # negative for a signal
    error_output: str = ""


class WorkerReaped(WorkerEvent, frozen=True):
    """Nothing is left of its process tree."""


class FaultDetected(Struct, frozen=True):
    finding: Finding


class ActiveFindings(Struct, frozen=True):
    """All the findings that still hold."""

    findings: tuple[Finding, ...]


class HealthChecked(Struct, frozen=True):
    pass


class SelfTestFinished(Struct, frozen=True):
    number: int


class StacksDumped(Struct, frozen=True):
    number: int


class HealthPolicyChanged(Struct, frozen=True):
    """The configuration was reloaded."""

    policy: HealthPolicy


class ScriptDigestRefreshed(Struct, frozen=True):
    """The script was read again because a node asks to join."""

    digest: str


class MessageReceived(Struct, frozen=True):
    message: PeerMessage


class ConnectionRefused(Struct, frozen=True):
    """Nothing listens at a peer's address."""

    address: str


class BackendRead(Struct, frozen=True):
    """What one of the stores holds."""

    backend_index: int
    version: str  # empty if it holds nothing
    announcement: StateAnnouncement | None = None
    problem: str = ""  # why what it holds is no notice
    lease_holder: str = ""  # the instance that has lately said that it leads


class CompareAndSetDone(Struct, frozen=True):
    backend_index: int
    version: str | None  # None if it failed, or may have


class BackendFailed(Struct, frozen=True):
    backend_index: int
    reason: str
    is_permanent: bool = False  # trying again cannot help


class CheckpointsScanned(Struct, frozen=True):
    scan_result: ScanResult


class EndpointHosted(Struct, frozen=True):
    """This node serves the first c10d endpoint, and so may found a run."""


class QuorumForced(Struct, frozen=True):
    """An operator vouches that the missing nodes are not training."""


ClusterEvent = (
    MessageReceived
    | ConnectionRefused
    | BackendRead
    | CompareAndSetDone
    | BackendFailed
    | CheckpointsScanned
    | EndpointHosted
    | QuorumForced
    | ScriptDigestRefreshed
)
HealthEvent = FaultDetected | ActiveFindings | HealthChecked | SelfTestFinished | StacksDumped
LocalEvent = (
    StopRequested
    | StorePortOpened
    | ScriptRead
    | PreloadChanged
    | WorkersLaunched
    | LaunchFailed
    | SnapshotsChanged
    | WorkerEvent
    | HealthEvent
    | HealthPolicyChanged
)
Event = Tick | ClusterEvent | LocalEvent


def is_progress(event: Event) -> bool:
    """Returns True if a worker has completed a step, or has begun or completed a collective."""
    return isinstance(event, WorkerStepped | WorkerCommunicated)


def shows_script_can_resume(event: Event) -> bool:
    return isinstance(event, WorkerEnteredRestartable | WorkerResumed)
