"""What the core asks the agent to do, in order."""

from typing import Any, cast

from msgspec import Struct

from elasticd.agent.core.journal_events import JournalEntry, entry_details
from elasticd.agent.core.messages import PeerMessage, StateAnnouncement
from elasticd.agent.core.model.cluster_state import PersistentState
from elasticd.agent.core.model.external_checkpoints import ScanPurpose
from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.core.model.snapshots import SnapshotPlan


class OpenStorePort(Struct, frozen=True):
    """Open a port for the store of the generation after this one. Answered by `Prepared`."""

    generation: int


class StartWorkers(Struct, frozen=True):
    run_id: str
    generation: int
    restarts: int
    node_rank: int
    node_count: int
    store_address: str
    cold_reason: str | None  # set if they must not be forked from the template
    external_checkpoint: ExternalCheckpoint | None = None
    kept_local_ranks: tuple[int, ...] = ()  # the local ranks whose processes go on
    detects_stragglers: bool = False


class SignalWorkers(Struct, frozen=True):
    signal: int
    kept_ranks: frozenset[int] = frozenset()  # these ranks are to unwind instead


class SampleWorkers(Struct, frozen=True):
    """Look at quiet workers. Answered by `WorkerSampled` and, if it can, `WorkerLooked`."""

    ranks: tuple[int, ...]
    flight_recorder_ranks: tuple[int, ...]  # read these ranks' flight recorders too


class DumpStacks(Struct, frozen=True):
    """Save every worker's stack and flight record. Answered by `Examined`."""

    number: int


class CheckHealth(Struct, frozen=True):
    """Have the detectors look now. Answered by `Checked`."""


class RunSelfTest(Struct, frozen=True):
    """Tell of all that is wrong with the node, known or not. Answered by `Tested`."""

    number: int


class ScanCheckpoints(Struct, frozen=True):
    """Look at another trainer's checkpoints. Answered by `Surveyed`."""

    purpose: ScanPurpose


class ApplySnapshotPlan(Struct, frozen=True):
    """Do with the snapshots as the leader says."""

    snapshot_plan: SnapshotPlan


class LogEvent(Struct, frozen=True):
    """An entry for the journal."""

    time: float
    type: str
    generation: int
    details: dict[str, Any]
    is_history: bool = False  # from before this agent knew the job

    @classmethod
    def create(cls, entry: JournalEntry, generation: int, now: float) -> "LogEvent":
        return cls(round(now, 6), entry["type"], generation, entry_details(entry))

    def to_entry(self) -> JournalEntry:
        header = {"time": self.time, "type": self.type, "generation": self.generation}
        # The header's keys come first, and a detail of the same name cannot replace them.
        return cast(JournalEntry, header | self.details | header)


class SendMessage(Struct, frozen=True):
    address: str
    message: PeerMessage


class PersistState(Struct, frozen=True):
    persistent_state: PersistentState
    must_sync: bool  # it has to be on disk before another message is sent


class WatchBackend(Struct, frozen=True):
    """Whether to report what the stores hold. A follower has no need to."""

    enabled: bool


class CompareAndSet(Struct, frozen=True):
    """Write to a store if it still holds that version. Answered by `Swapped`."""

    backend_index: int
    expected_version: str
    announcement: StateAnnouncement


class RenewLeaderLease(Struct, frozen=True):
    """Renew the leader's lease."""


ClusterAction = SendMessage | PersistState | WatchBackend | CompareAndSet | RenewLeaderLease
HealthAction = SampleWorkers | DumpStacks | CheckHealth | RunSelfTest
LocalAction = (
    OpenStorePort
    | StartWorkers
    | SignalWorkers
    | ScanCheckpoints
    | ApplySnapshotPlan
    | LogEvent
    | HealthAction
)
Action = ClusterAction | LocalAction
