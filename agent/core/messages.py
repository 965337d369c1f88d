"""What agents say to each other. Any of it may be lost, late or repeated."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from elasticd.agent.core.faults import Alarm, Quarantine
from elasticd.agent.core.goodput import Account
from elasticd.agent.core.launch_command import LaunchCommand
from elasticd.agent.core.record import Peer, Record, Stamp
from elasticd.agent.core.settings import Settings
from elasticd.agent.core.signs import Blame
from elasticd.agent.core.stock import Directive, RescueRequest, Stock
from elasticd.agent.core.vitals import Vitals

Verb = Literal[
    "quarantine", "release", "drain", "pause", "resume", "restart", "stop", "checkpoint", "rescue"
]


class Phase(str, Enum):
    """Of a node's part in a generation."""

    IDLE = "idle"  # it has none
    STARTING = "starting"
    RUNNING = "running"
    FAILING = "failing"  # a worker has failed by itself; the evidence is still coming
    FAILED = "failed"
    DONE = "done"
    STOPPED = "stopped"


@dataclass(frozen=True)
class Failure:
    rank: int
    at: float
    summary: str
    detail: str = ""
    # The same for two failures of one kind; empty for a signal from outside, which is of no kind.
    signature: str = ""
    lost_peer: bool = False
    exit_status: int | None = None  # set if a restart cannot help
    blame: Blame | None = None
    is_exception: bool = False


@dataclass(frozen=True)
class Paths:
    """How this node's workers came into a generation, by local rank."""

    kept: tuple[int, ...] = ()
    replaced: tuple[tuple[int, str], ...] = ()  # with why. Empty if none was restartable


@dataclass(frozen=True)
class Report:
    """A node's whole state, not its news, so that a new leader needs only the latest."""

    generation: int = 0
    phase: Phase = Phase.IDLE
    failure: Failure | None = None
    excused: bool = False  # the failure may be the warm start's doing
    cold_reason: str | None = None
    paths: Paths = Paths()
    under_way: bool = False
    can_resume: bool = False  # its script has opened a Checkpointer or Progress, or is restartable
    resumed_from: int | None = None
    restored_from: str | None = None
    script_digest: str | None = None  # at the start of this generation
    saved_step: int | None = None  # by a trainer that has its own checkpoints
    is_saving: bool = False  # for a planned stop
    busy: bool = False  # some process of a worker is left
    port: int | None = None  # for the next generation's store. Offering one says "I am ready"
    warming: bool = False
    leaving: str | None = None
    hurried: bool = False  # it will not wait for its snapshots to be saved
    broken: bool = False  # it is leaving because it cannot run workers
    quarantine: Quarantine | None = None  # as it remembers it, for a job that does not
    alarms: tuple[Alarm, ...] = ()  # the last few
    examined: int = 0
    stock: Stock = field(default_factory=Stock)

    def is_done(self, generation: int) -> bool:
        return (self.generation, self.phase) == (generation, Phase.DONE)


@dataclass(frozen=True)
class Message:
    sender: Peer


@dataclass(frozen=True)
class Beat(Message):
    """To the leader, or to whoever may be. It asks to join, acknowledges and reports."""

    settings: Settings
    accepted: Stamp | None
    committed: bool  # does it know that what it has accepted is committed?
    promised: int
    report: Report
    vitals: Vitals = field(default_factory=Vitals)
    detail: dict[str, Any] = field(default_factory=dict)  # for `status` alone
    account: Account | None = None  # for a leader that has an older one
    command: LaunchCommand | None = None  # only from a node that asks to join


@dataclass(frozen=True)
class Lead(Message):
    """From the leader."""

    committed: Stamp | None
    newest: Stamp
    record: Record | None  # the newest, for a node that lacks it
    trouble: str = ""  # why it can commit nothing
    directive: Directive | None = None
    account: Account | None = None


@dataclass(frozen=True)
class Notice(Message):
    """The newest record that the sender knows. This is also what a store holds."""

    record: Record | None
    committed: bool
    led: bool  # the sender is the leader, or hears from it
    is_answer: bool = False


@dataclass(frozen=True)
class Canvass(Message):
    """Asks for a vote. A trial round comes first, so that a lost cause disturbs nobody."""

    accepted: Stamp
    epoch: int
    binding: bool


@dataclass(frozen=True)
class Vote(Message):
    epoch: int
    binding: bool
    granted: bool
    promised: int


@dataclass(frozen=True)
class Order(Message):
    """An operator's, to the leader. Carrying it out twice changes nothing."""

    verb: Verb
    node: str
    reason: str = ""
    generation: int = 0  # the one to restart
    force: bool = False  # completed steps may be lost
    rescue: RescueRequest | None = None


@dataclass(frozen=True)
class Refusal(Message):
    instance: str  # of the node that is refused
    reason: str
