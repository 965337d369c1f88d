"""What agents say to each other. Any of it may be lost, late or repeated."""

from enum import Enum
from typing import Any, Literal

from msgspec import Struct, field

from elasticd.agent.core.model.cluster_state import ClusterState, Peer, StateVersion
from elasticd.agent.core.model.faults import FaultDomain, Quarantine, ReportedFinding
from elasticd.agent.core.model.goodput import GoodputStats
from elasticd.agent.core.model.launch_command import LaunchCommand
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.model.snapshots import RescueRequest, SnapshotPlan, SnapshotReport
from elasticd.agent.core.model.telemetry import Telemetry

CommandName = Literal[
    "quarantine", "release", "drain", "pause", "resume", "restart", "stop", "checkpoint", "rescue"
]


class WorkerGroupState(str, Enum):
    """Of a node's part in a generation."""

    IDLE = "idle"  # it has none
    STARTING = "starting"
    RUNNING = "running"
    FAILING = "failing"  # a worker has failed by itself; the evidence is still coming
    FAILED = "failed"
    DONE = "done"
    STOPPED = "stopped"


class WorkerFailure(Struct, frozen=True):
    rank: int
    at: float
    summary: str
    detail: str = ""
    # The same for two failures of one kind; empty for a signal from outside, which is of no kind.
    signature: str = ""
    lost_peer: bool = False
    exit_status: int | None = None  # set if a restart cannot help
    fault_domain: FaultDomain | None = None
    is_exception: bool = False
    signal: int | None = None  # the signal that killed the process
    is_preload_mismatch: bool = False  # a preloaded import is unsafe, so workers must start cold


class RestartModes(Struct, frozen=True):
    """How this node's workers came into a generation, by local rank."""

    kept: tuple[int, ...] = ()
    replaced: tuple[tuple[int, str], ...] = ()  # with why. Empty if none was restartable


class NodeReport(Struct, frozen=True):
    """A node's whole state, not its news, so that a new leader needs only the latest."""

    generation: int = 0
    worker_state: WorkerGroupState = WorkerGroupState.IDLE
    failure: WorkerFailure | None = None
    suspects_warm_start: bool = False  # the failure may be the warm start's doing
    cold_reason: str | None = None
    restart_modes: RestartModes = RestartModes()
    has_progressed: bool = False
    can_resume: bool = False  # its script has opened a Checkpointer or Progress, or is restartable
    resumed_from: int | None = None
    restored_from: str | None = None
    script_digest: str | None = None  # at the start of this generation
    saved_step: int | None = None  # by a trainer that has its own checkpoints
    is_saving: bool = False  # for a planned stop
    has_processes: bool = False  # some process of a worker is left
    store_port: int | None = None  # for the next generation's store. Offering one says "I am ready"
    is_preloading: bool = False
    leave_reason: str | None = None
    skip_final_save: bool = False  # it will not wait for its snapshots to be saved
    cannot_run_workers: bool = False  # it is leaving because it cannot run workers
    quarantine: Quarantine | None = None  # as it remembers it, for a job that does not
    reported_findings: tuple[ReportedFinding, ...] = ()  # the last few
    stack_dump_number: int = 0
    snapshot_report: SnapshotReport = field(default_factory=SnapshotReport)

    def is_done(self, generation: int) -> bool:
        return (self.generation, self.worker_state) == (generation, WorkerGroupState.DONE)


class PeerMessage(Struct, frozen=True):
    sender: Peer


class Heartbeat(PeerMessage, frozen=True):
    """To the leader, or to whoever may be. It asks to join, acknowledges and reports."""

    settings: JobSettings
    accepted_version: StateVersion | None
    committed: bool  # does it know that what it has accepted is committed?
    current_term: int
    report: NodeReport
    telemetry: Telemetry = field(default_factory=Telemetry)
    node_status: dict[str, Any] = field(default_factory=dict)  # for `status` alone
    goodput: GoodputStats | None = None  # for a leader that has an older one
    launch_command: LaunchCommand | None = None  # only from a node that asks to join


class LeaderUpdate(PeerMessage, frozen=True):
    """From the leader."""

    committed_version: StateVersion | None
    latest_version: StateVersion
    cluster_state: ClusterState | None  # the newest, for a node that lacks it
    commit_problem: str = ""  # why it can commit nothing
    snapshot_plan: SnapshotPlan | None = None
    goodput: GoodputStats | None = None


class StateAnnouncement(PeerMessage, frozen=True):
    """The newest record that the sender knows. This is also what a store holds."""

    cluster_state: ClusterState | None = field(name="record")
    committed: bool
    has_leader: bool = field(name="led")  # the sender is the leader, or hears from it
    is_reply: bool = field(name="is_answer", default=False)


class VoteRequest(PeerMessage, frozen=True):
    """Asks for a vote. A trial round comes first, so that a lost cause disturbs nobody."""

    accepted_version: StateVersion
    term: int
    is_binding: bool


class VoteResponse(PeerMessage, frozen=True):
    term: int
    is_binding: bool
    granted: bool
    current_term: int


class CommandRequest(PeerMessage, frozen=True):
    """An operator's, to the leader. Carrying it out twice changes nothing."""

    command: CommandName
    node: str
    reason: str = ""
    generation: int = 0  # the one to restart
    force: bool = False  # completed steps may be lost
    rescue: RescueRequest | None = None
    id: str = ""  # the leader acknowledges a command that has one, in `Job.applied_command_ids`


class JoinRejected(PeerMessage, frozen=True):
    instance: str  # of the node that is refused
    reason: str
