"""What one agent knows about the job in any role, and the rules for accepting a newer state."""

from collections.abc import Callable
from typing import NamedTuple

from elasticd.agent.core import events
from elasticd.agent.core.actions import (
    Action,
    ApplySnapshotPlan,
    CompareAndSet,
    PersistState,
    SendMessage,
)
from elasticd.agent.core.consensus.event_log import EventLog, Events
from elasticd.agent.core.consensus.quorum import OwnVote
from elasticd.agent.core.messages import (
    EventBatch,
    Heartbeat,
    NodeReport,
    PeerMessage,
    StateAnnouncement,
)
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import (
    ClusterState,
    PersistentState,
    StateVersion,
    supersedes,
)
from elasticd.agent.core.model.goodput import GoodputStats
from elasticd.agent.core.model.job import JobState
from elasticd.agent.core.model.policy import AgentPolicy
from elasticd.agent.core.model.snapshots import SnapshotPlan
from elasticd.agent.core.model.telemetry import Telemetry

# The index of the backend that commits the state, or else of the first c10d endpoint.
PRIMARY_BACKEND = 0

BackendEvent = events.BackendRead | events.CompareAndSetDone | events.BackendFailed


class CommitProblem(NamedTuple):
    """Why no new cluster state can be committed."""

    since: float
    reason: str


class ConsensusState:
    """The state that the candidate, follower and leader share. Only this package changes it.

    Actions are appended to `actions`, which the owner empties after each event.
    """

    def __init__(
        self,
        policy: AgentPolicy,
        persisted: PersistentState,
        actions: list[Action],
        get_telemetry: Callable[[float], Telemetry],
        goodput: GoodputStats | None,
    ) -> None:
        self.policy = policy
        self.me = policy.me
        self.settings = policy.settings
        self.actions = actions
        self._get_telemetry = get_telemetry
        self._initial_persistent_state = persisted

        # A run with other settings or another command cannot be resumed. A run that this node
        # creates still continues its generation numbers and its checkpoint history.
        self.previous_run_state: ClusterState | None = None
        if persisted.cluster_state and not persisted.cluster_state.settings.matches(self.settings):
            self.previous_run_state = persisted.cluster_state
            persisted = PersistentState(
                quarantine=persisted.quarantine, journal_positions=persisted.journal_positions
            )
        stored = persisted.cluster_state
        self.accepted_state = stored  # the newest state, which may not be committed yet
        self.committed_state = stored if persisted.committed else None
        self.current_term = persisted.current_term
        self.own_vote = OwnVote(self.settings.node_timeout, stored)
        self.quarantine = persisted.quarantine
        if self.quarantine and self.quarantine.is_for_other_machine(self.me.failure_domain):
            self.quarantine = None  # the state directory has moved here with its pod
        self.event_log = EventLog(persisted, actions)
        # A node that knew the run while it was unfinished shares its result, even after an absence.
        self._is_participant = stored is not None and (
            not (persisted.committed and stored.job.result) or self._has_ended_this_launch(stored)
        )
        self._former_run_id = stored.job.run_id if stored and self._is_participant else ""
        self.was_admitted = False  # this agent has been a member at some time since it started
        self._last_handled_finding = 0
        self.launch_command = policy.launch_command and replace(
            policy.launch_command, former_run_id=self._former_run_id
        )

        # Soft state, which travels with heartbeats and leader updates and is never committed.
        self.report = NodeReport()
        self.snapshot_plan = SnapshotPlan()
        self.goodput = goodput

        # What is known about the rendezvous backends, by index.
        self.hosts_endpoint = False
        self.backend_reads: dict[int, events.BackendRead] = {}
        self.backend_failures: dict[int, str] = {}
        self.backend_failed_at = 0.0
        # Why the last write failed. A backend that is full still answers reads.
        self.write_failure: str | None = None
        self.pending_writes: dict[int, StateAnnouncement] = {}

    @property
    def cluster_state(self) -> ClusterState | None:
        """The newest committed state of the run that this node belongs to."""
        return self.committed_state if self._is_participant else None

    @property
    def is_accepted_committed(self) -> bool:
        return self.accepted_state is self.committed_state

    @property
    def has_been_in_run(self) -> bool:
        """Whether this agent, or an earlier one with its state directory, has joined a run."""
        return bool(self.was_admitted or self._former_run_id)

    def accept_if_newer(
        self,
        new: ClusterState,
        committed: bool,
        sender_has_leader: bool,
        have_leader: bool,
        tail: Events = (),
    ) -> bool:
        """Accepts a state from any source if it is newer, and returns whether it was accepted.

        `tail` holds the events that came with the state.
        """
        old = self.accepted_state
        if not (new.settings.matches(self.settings) or (committed and new.job.result)):
            return False
        if old and old.version.cluster_id == new.version.cluster_id:
            self.extend_tail(new.version, tail)
            if committed and new.version == old.version:
                self.commit(old)
            is_from_old_term = new.version.term < self.current_term and not committed
            if new.version <= old.version or is_from_old_term:
                return False
        elif old and not supersedes(new, old, sender_has_leader, have_leader):
            return False
        self.accept(new, committed, tail)
        return True

    def accept(self, new: ClusterState, committed: bool, tail: Events = ()) -> None:
        old = self.accepted_state
        if old is None or old.version.cluster_id != new.version.cluster_id:
            self.current_term = 0
        self.event_log.on_accept(new, tail, is_own=new.leader == self.me)
        self.accepted_state = new
        self.own_vote.on_state(new, self.me, committed=False)
        self.current_term = max(self.current_term, new.version.term)
        if not new.job.result or self._has_ended_this_launch(new):
            self._is_participant = True
        elif not self._shares_result(new):
            self._is_participant = False
        if committed:
            self.commit(new)
        else:
            self._persist(must_sync=True)

    def commit(self, cluster: ClusterState) -> None:
        if self.committed_state is cluster:
            return
        previous, self.committed_state = self.committed_state, cluster
        self.own_vote.on_state(cluster, self.me, committed=True)
        if member := cluster.find_member(self.me):
            self.quarantine = member.quarantine
            self.was_admitted = True
            self._last_handled_finding = max(self._last_handled_finding, member.last_finding_number)
        is_member = member is not None or self._former_run_id == cluster.job.run_id
        self.event_log.on_commit(cluster, self._is_participant, is_member)
        # The journal itself records how far it is, so only a voter stores a state for its events.
        if self.me.name in cluster.voters.names or not cluster.only_adds_events_to(previous):
            self._persist(must_sync=False)

    def tail_for(self, version: StateVersion) -> Events:
        """Returns the events that go with the accepted state, if it has this version."""
        accepted = self.accepted_state
        return self.event_log.tail(accepted) if accepted and accepted.version == version else ()

    def extend_tail(self, version: StateVersion, tail: Events) -> None:
        """Takes the events that another node has for the accepted state, if it has this version."""
        if self.accepted_state and self.accepted_state.version == version:
            self.event_log.extend_tail(tail, self.is_accepted_committed)

    def on_event_batch(self, batch: EventBatch, now: float) -> None:
        """Writes the events to the journal, and tells the sender at once if it has more to do."""
        log, cluster = self.event_log, self.committed_state
        if not (cluster and self.accepted_state and log.lacks_events):
            return
        cluster_ids = {cluster.version.cluster_id, self.accepted_state.version.cluster_id}
        if (
            cluster_ids != {batch.cluster_id}
            or not batch.after <= (log.position or 0) < batch.up_to
        ):
            return
        log.add(batch.events)
        log.skip_missing(now, batch.up_to)
        if log.lacks_events or cluster.job.result:
            self.send(batch.sender.address, self.make_heartbeat(now, with_goodput=False))

    def leave_run(self) -> None:
        """Stops belonging to the run that has ended, so that this node can start the next one."""
        self._is_participant = False

    def forget_unjoined_run(self) -> None:
        """Erases the stored state of a run that rejected this node, so that it is not resumed."""
        initial = self._initial_persistent_state
        initial_run_id = initial.cluster_state.job.run_id if initial.cluster_state else None
        if self.accepted_state and self.accepted_state.job.run_id != initial_run_id:
            self.actions.append(PersistState(initial, must_sync=False))

    def set_address(self, address: str) -> None:
        """Changes this agent's address. No other node may have heard from the agent yet."""
        self.me = replace(self.me, address=address)
        self.policy = replace(self.policy, me=self.me)

    def set_script_digest(self, digest: str) -> None:
        if self.launch_command:
            self.launch_command = replace(self.launch_command, script_digest=digest)

    def apply_snapshot_plan(self, plan: SnapshotPlan | None) -> None:
        if plan and plan != self.snapshot_plan:
            self.snapshot_plan = plan
            self.actions.append(ApplySnapshotPlan(plan))

    def adopt_goodput(self, goodput: GoodputStats | None, now: float) -> None:
        """Takes over another node's statistics, and rebases them on this node's clock."""
        if goodput:
            self.goodput = replace(goodput, updated_at=now)

    def goodput_at(self, now: float) -> GoodputStats | None:
        return self.goodput and self.goodput.advanced_to(now)

    def advance_term(self, term: int) -> None:
        self.current_term = term
        self._persist(must_sync=True)

    def send(self, address: str, message: PeerMessage) -> None:
        if address != self.me.address:
            self.actions.append(SendMessage(address, message))

    def make_heartbeat(self, now: float, with_goodput: bool = True) -> Heartbeat:
        return Heartbeat(
            sender=self.me,
            settings=self.settings,
            accepted_version=self.accepted_state.version if self.accepted_state else None,
            committed=self.is_accepted_committed,
            current_term=self.current_term,
            report=self._report_with_new_findings(),
            telemetry=self._get_telemetry(now),
            goodput=self.goodput_at(now) if with_goodput else None,
            launch_command=None if self.was_admitted else self.launch_command,
            profile_flags=None if self.was_admitted else self.policy.profile_flags,
            is_provisional=self.own_vote.is_provisional(now),
            last_logged_event=self.event_log.position,
            lacks_events=self.event_log.lacks_events,
        )

    def make_announcement(self, has_leader: bool, is_reply: bool = False) -> StateAnnouncement:
        cluster, committed = self.accepted_state, self.is_accepted_committed
        tail = self.event_log.tail_with_history(cluster)
        return StateAnnouncement(self.me, cluster, committed, has_leader, is_reply, tail)

    def announce_committed(self, cluster: ClusterState) -> StateAnnouncement:
        """Returns the value that this leader writes to a backend, to commit or publish a state."""
        tail = self.event_log.tail_with_history(cluster)
        return StateAnnouncement(self.me, cluster, committed=True, has_leader=True, events=tail)

    def write_to_backend(self, index: int, announcement: StateAnnouncement) -> None:
        """Starts a compare-and-set, unless one is pending or the stored version is unknown."""
        if index in self.backend_reads and index not in self.pending_writes:
            self.pending_writes[index] = announcement
            version = self.backend_reads[index].version
            self.actions.append(CompareAndSet(index, version, announcement))

    def on_backend_event(self, event: BackendEvent, now: float) -> None:
        index = event.backend_index
        if isinstance(event, events.BackendRead):
            self.backend_reads[index] = event
            self.backend_failures.pop(index, None)
        elif isinstance(event, events.BackendFailed):
            if not self.backend_failures:
                self.backend_failed_at = now
            self.backend_reads.pop(index, None)
            self.backend_failures[index] = event.reason
            if index in self.pending_writes:
                self.write_failure = event.reason
        else:
            written = self.pending_writes.pop(index)
            self.backend_reads.pop(index, None)
            if event.version is not None:
                self.write_failure = None
                self.backend_reads[index] = events.BackendRead(index, event.version, written)

    def _report_with_new_findings(self) -> NodeReport:
        """Leaves out handled findings, which a job that has forgotten this node would repeat."""
        findings = self.report.reported_findings
        new = tuple(found for found in findings if found.number > self._last_handled_finding)
        return self.report if new == findings else replace(self.report, reported_findings=new)

    def _has_ended_this_launch(self, cluster: ClusterState) -> bool:
        """Returns True if a run with this node's `--launch-id` has succeeded or failed."""
        result, launch_id = cluster.job.result, self.settings.launch_id
        is_final = result is not None and result.state is not JobState.STOPPED
        return is_final and launch_id is not None and cluster.settings.launch_id == launch_id

    def _shares_result(self, ended: ClusterState) -> bool:
        """Returns False if the run that ended may have run a different script from this node's."""
        if not ended.settings.matches(self.settings):
            return False
        result = ended.job.result
        if self.launch_command is None or not (result and result.state is JobState.SUCCEEDED):
            return True
        return self.has_been_in_run or ended.find_member(self.me) is not None

    def _persist(self, must_sync: bool) -> None:
        persistent_state = PersistentState(
            cluster_state=self.accepted_state,
            committed=self.is_accepted_committed,
            current_term=self.current_term,
            last_logged_event=self.event_log.last_logged,
            quarantine=self.quarantine,
            events=self.event_log.tail_with_history(self.accepted_state),
        )
        self.actions.append(PersistState(persistent_state, must_sync))


def stored_state(read: events.BackendRead) -> ClusterState | None:
    """Returns the cluster state that a backend holds."""
    return read.announcement.cluster_state if read.announcement else None
