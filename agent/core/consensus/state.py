"""What one agent knows of the job, whichever role it has, and the rule for learning more."""

from collections.abc import Callable

from elasticd.agent.core import events
from elasticd.agent.core.actions import (
    Action,
    ApplySnapshotPlan,
    CompareAndSet,
    LogEvent,
    PersistState,
    SendMessage,
)
from elasticd.agent.core.messages import Heartbeat, NodeReport, PeerMessage, StateAnnouncement
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import ClusterState, PersistentState, supersedes
from elasticd.agent.core.model.goodput import GoodputStats
from elasticd.agent.core.model.job import JobState
from elasticd.agent.core.model.policy import AgentPolicy
from elasticd.agent.core.model.snapshots import SnapshotPlan
from elasticd.agent.core.model.telemetry import Telemetry


class ConsensusState:
    def __init__(
        self,
        policy: AgentPolicy,
        memory: PersistentState,
        get_telemetry: Callable[[float], Telemetry],
        goodput: GoodputStats | None,
    ) -> None:
        self.policy = policy
        self.me = policy.me
        self.settings = policy.settings
        self._initial_persistent_state = memory
        # A run with other settings or another command cannot be resumed. A run that this node
        # founds still carries on its generation numbers and what it knew of its checkpoints.
        self.previous_run_state: ClusterState | None = None
        if memory.cluster_state and not memory.cluster_state.settings.matches(self.settings):
            self.previous_run_state, memory = (
                memory.cluster_state,
                PersistentState(quarantine=memory.quarantine),
            )
        self.accepted_state = memory.cluster_state
        self.committed_state = memory.cluster_state if memory.committed else None
        self.current_term = memory.current_term
        self.last_logged_event = memory.last_logged_event
        self.quarantine = memory.quarantine
        # Has it known this run unfinished? Then the verdict is its own, even if it was away.
        self.is_participant = bool(
            memory.cluster_state and not (memory.committed and memory.cluster_state.job.result)
        )
        self.was_admitted = False  # has this agent been a member since it started?
        self._former_run_id = (
            memory.cluster_state.job.run_id if memory.cluster_state and self.is_participant else ""
        )
        self.launch_command = policy.launch_command and replace(
            policy.launch_command, former_run_id=self._former_run_id
        )
        self.hosts_endpoint = False
        self.report = NodeReport()
        self.snapshot_plan = SnapshotPlan()
        self.goodput = goodput
        self.get_telemetry = get_telemetry
        self.backend_reads: dict[int, events.BackendRead] = {}
        self.backend_failures: dict[int, str] = {}
        self.backend_failed_at = 0.0
        self.pending_writes: dict[int, StateAnnouncement] = {}
        self.actions: list[Action] = []

    @property
    def cluster_state(self) -> ClusterState | None:
        """The newest committed record of the run that this node belongs to."""
        return self.committed_state if self.is_participant else None

    @property
    def is_accepted_committed(self) -> bool:
        return self.accepted_state is self.committed_state

    def accept_if_newer(
        self, record: ClusterState, committed: bool, sender_has_leader: bool, have_leader: bool
    ) -> bool:
        """Takes a record from anywhere if it is the better one. Returns whether it was new."""
        old = self.accepted_state
        if not (record.settings.matches(self.settings) or (committed and record.job.result)):
            return False
        if old and old.version.cluster_id == record.version.cluster_id:
            if committed and record.version == old.version:
                self.commit(old)
            if record.version <= old.version or (
                record.version.term < self.current_term and not committed
            ):
                return False
        elif old and not supersedes(record, old, sender_has_leader, have_leader):
            return False
        self.accept(record, committed)
        return True

    def accept(self, record: ClusterState, committed: bool) -> None:
        old = self.accepted_state
        if old is None or old.version.cluster_id != record.version.cluster_id:
            self.current_term = 0
        if old is None or old.job.run_id != record.job.run_id:
            self.last_logged_event = 0
        self.accepted_state = record
        self.current_term = max(self.current_term, record.version.term)
        self.is_participant = not record.job.result or (
            self.is_participant and self._is_own_result(record)
        )
        if committed:
            self.commit(record)
        else:
            self._persist(must_sync=True)

    def commit(self, record: ClusterState) -> None:
        if self.committed_state is record:
            return
        self.committed_state = record
        if member := record.find_member(self.me):
            self.quarantine = member.quarantine
            self.was_admitted = True
        if self.is_participant:
            is_history = not (self.last_logged_event or member)
            for entry in record.events:
                if entry.number > self.last_logged_event:
                    self.last_logged_event = entry.number
                    self.actions.append(
                        LogEvent(
                            entry.time, entry.type, entry.generation, entry.details, is_history
                        )
                    )
        self._persist(must_sync=False)

    def forget_unjoined_run(self) -> None:
        """Takes a run that has refused this node off its disk, so that it never resumes that."""
        first = self._initial_persistent_state
        if self.accepted_state and not (
            first.cluster_state and first.cluster_state.job.run_id == self.accepted_state.job.run_id
        ):
            self.actions.append(PersistState(first, must_sync=False))

    def set_script_digest(self, digest: str) -> None:
        self.launch_command = self.launch_command and replace(
            self.launch_command, script_digest=digest
        )

    def apply_snapshot_plan(self, directive: SnapshotPlan | None) -> None:
        if directive and directive != self.snapshot_plan:
            self.snapshot_plan = directive
            self.actions.append(ApplySnapshotPlan(directive))

    def adopt_goodput(self, account: GoodputStats | None, now: float) -> None:
        if account:
            self.goodput = replace(account, updated_at=now)

    def advance_term(self, epoch: int) -> None:
        self.current_term = epoch
        self._persist(must_sync=True)

    def send(self, address: str, message: PeerMessage) -> None:
        if address != self.me.address:
            self.actions.append(SendMessage(address, message))

    def make_heartbeat(self, now: float) -> Heartbeat:
        stamp = self.accepted_state.version if self.accepted_state else None
        state = (
            self.is_accepted_committed,
            self.current_term,
            self.report,
            self.get_telemetry(now),
        )
        account = self.goodput and self.goodput.advanced_to(now)
        command = None if self.was_admitted else self.launch_command
        return Heartbeat(self.me, self.settings, stamp, *state, {}, account, command)

    def make_announcement(self, has_leader: bool, is_reply: bool = False) -> StateAnnouncement:
        return StateAnnouncement(
            self.me, self.accepted_state, self.is_accepted_committed, has_leader, is_reply
        )

    def write_to_backend(self, store: int, notice: StateAnnouncement) -> None:
        """Does nothing unless it is known what the store holds now."""
        if store in self.backend_reads and store not in self.pending_writes:
            self.pending_writes[store] = notice
            self.actions.append(CompareAndSet(store, self.backend_reads[store].version, notice))

    def on_backend_event(
        self, event: events.BackendRead | events.CompareAndSetDone | events.BackendFailed
    ) -> None:
        store = event.backend_index
        if isinstance(event, events.BackendRead):
            self.backend_reads[store] = event
            self.backend_failures.pop(store, None)
        elif isinstance(event, events.BackendFailed):
            self.backend_reads.pop(store, None)
            self.backend_failures[store] = event.reason
        else:
            written = self.pending_writes.pop(store)
            self.backend_reads.pop(store, None)
            if event.version is not None:
                self.backend_reads[store] = events.BackendRead(store, event.version, written)

    def _is_own_result(self, ended: ClusterState) -> bool:
        """Returns False if the run that has ended may have run another script than this node's."""
        if not ended.settings.matches(self.settings):
            return False
        verdict = ended.job.result
        if self.launch_command is None or not (verdict and verdict.state is JobState.SUCCEEDED):
            return True
        return bool(self.was_admitted or ended.find_member(self.me) or self._former_run_id)

    def _persist(self, must_sync: bool) -> None:
        memory = PersistentState(
            self.accepted_state,
            self.is_accepted_committed,
            self.current_term,
            self.last_logged_event,
            self.quarantine,
        )
        self.actions.append(PersistState(memory, must_sync))
