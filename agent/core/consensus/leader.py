"""The leader role: tracks the nodes, and proposes and commits one cluster state at a time.

`JobController` decides what each new state contains, and a `Committer` commits it.
"""

import math
from collections.abc import Sequence

from elasticd.agent.core import events
from elasticd.agent.core.actions import RenewLeaderLease
from elasticd.agent.core.checkpointing.planner import SnapshotPlanner
from elasticd.agent.core.checkpointing.snapshot_control import SnapshotControl
from elasticd.agent.core.consensus.admission import AdmissionCheck
from elasticd.agent.core.consensus.commit.committer import Committer
from elasticd.agent.core.consensus.state import BackendEvent, CommitProblem, ConsensusState
from elasticd.agent.core.consensus.updates import UpdateSender
from elasticd.agent.core.consensus.voters import choose_voters, fitness_of
from elasticd.agent.core.controller.controller import JobController
from elasticd.agent.core.controller.goodput_update import update_goodput
from elasticd.agent.core.controller.node_tracker import NodeTracker
from elasticd.agent.core.messages import CommandRequest, Heartbeat, JoinRejected
from elasticd.agent.core.model import goodput, replace
from elasticd.agent.core.model.cluster_state import ClusterState, JobEvent, Peer, VoterSet
from elasticd.agent.core.model.external_checkpoints import ScanResult
from elasticd.agent.core.model.faults import HealthPolicy
from elasticd.agent.core.model.job import JobState


class Leader:
    def __init__(
        self,
        state: ConsensusState,
        committer_type: type[Committer],
        first_proposal: ClusterState,
        now: float,
    ) -> None:
        self._state = state
        self._timeout_s = state.settings.node_timeout
        self.node_tracker = NodeTracker(state.settings, now)
        for member in first_proposal.members:
            if not member.lost_reason:
                self.node_tracker.add(member.peer, now)
        self.node_tracker.add(state.me, now)
        self._admission = AdmissionCheck(state)
        self._snapshot_planner = SnapshotPlanner(first_proposal.version, now)
        self._controller = JobController(state.policy, self.node_tracker, self._snapshot_planner)
        self.committer = committer_type(state, self.node_tracker)
        self.snapshots = SnapshotControl(self._snapshot_planner, self.node_tracker)
        self._updates = UpdateSender(
            state, self.committer, self.node_tracker, self._snapshot_planner
        )
        self.next_tick_at = now
        self._heartbeat_at = now
        self._review_voters_at = now + self._timeout_s
        self._last_backend_events: dict[int, BackendEvent] = {}  # by backend index
        self._ended_at: float | None = None  # when it committed the job's end or its own departure
        self._propose(first_proposal, (), now)

    def commit_problem(self, now: float) -> CommitProblem | None:
        return self.committer.commit_problem(now)

    def is_in_contact(self, peer: Peer, now: float) -> bool:
        node = self.node_tracker.get(peer)
        return node is not None and not self.node_tracker.has_timed_out(node, now)

    def is_needed(self, now: float) -> bool:
        """Returns False once the other nodes have this leader's last state, or have timed out."""
        if self._ended_at is None or self.committer.committed is None:
            return True
        if now > self._ended_at + self._timeout_s:
            return False
        if self._state.pending_writes:
            return True
        return not self._updates.are_followers_current()

    def has_outlived_run(self, now: float) -> bool:
        """Returns True if this leader has finished a stop that its own node did not ask for.

        Its agent does not exit, so it has to become a candidate in order to start the next run.
        """
        return self._state.cluster_state is None and not self.is_needed(now)

    def set_health_policy(self, policy: HealthPolicy) -> None:
        self._controller.set_health_policy(policy)

    def on_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        state = self._state
        if not self.committer.is_confirmed:
            return
        is_new = self.node_tracker.get(heartbeat.sender) is None
        if is_new and not self._admit(heartbeat, now):
            return
        ours, theirs = self.committer.latest.version, heartbeat.accepted_version
        if theirs and theirs.cluster_id == ours.cluster_id and heartbeat.current_term > ours.term:
            state.advance_term(max(state.current_term, heartbeat.current_term))
            self.committer.must_step_down = True
            return
        if heartbeat.goodput:
            state.adopt_goodput(goodput.newer_copy(state.goodput, heartbeat.goodput), now)
        self._updates.has_heard_follower = True
        if self.node_tracker.on_heartbeat(heartbeat, now):
            self.next_tick_at = now
        self._updates.answer(heartbeat, is_new, now)

    def on_command(self, request: CommandRequest, now: float) -> None:
        if request.command == "checkpoint":
            self._snapshot_planner.request_save()
        else:
            self._controller.pending_commands.append(request)
        self.next_tick_at = now

    def on_checkpoints_scanned(self, result: ScanResult, now: float) -> None:
        self._controller.external_resume.on_scan_result(result, now)
        self.next_tick_at = now

    def on_backend_event(self, event: BackendEvent, now: float) -> None:
        if event != self._last_backend_events.get(event.backend_index):  # most polls find no change
            self.next_tick_at = now
        self._last_backend_events[event.backend_index] = event
        if isinstance(event, events.BackendRead):
            self.committer.on_backend_read(event)
        self._try_commit(now)

    def tick(self, now: float) -> None:
        state, committer = self._state, self.committer
        committed_before = committer.committed
        self.node_tracker.on_heartbeat(state.make_heartbeat(now, with_goodput=False), now)
        self._try_commit(now)
        settled = None if committer.pending or self._ended_at is not None else committer.committed
        rules_are_due = settled is not None and now >= self._controller.next_run_at(settled)
        can_commit = self.commit_problem(now) is None
        if self.snapshots.tick(committer.committed, can_commit, now, is_urgent=rules_are_due):
            state.apply_snapshot_plan(self._snapshot_planner.snapshot_plan)
            self._broadcast(now)
        if settled:
            self._propose_next_state(settled, rules_are_due, now)
        self._update_goodput(now)
        committer.write_to_backends()
        if now >= self._heartbeat_at:
            self._heartbeat_at = now + state.settings.heartbeat_s
            self._broadcast(now)
            # A leader with too few nodes lets its lease expire, so that a node that can reach
            # enough nodes can take over.
            if committer.committed and committer.committed.job.state is not JobState.WAITING:
                state.actions.append(RenewLeaderLease())
        if committer.committed is not committed_before:
            self.next_tick_at = now  # the new state may require another decision
        else:
            controller_at = math.inf if committer.pending else self._controller.wake_at
            planner_at = self._snapshot_planner.wake_at
            self.next_tick_at = min(self._heartbeat_at, controller_at, planner_at)

    def _admit(self, heartbeat: Heartbeat, now: float) -> bool:
        """Returns whether an unknown node may join now. Sends a rejected node the reason."""
        peer = heartbeat.sender
        if self.node_tracker.was_just_replaced(peer, now):
            return False
        if self._ended_at is not None and peer.name not in self.committer.latest.members_by_name:
            return False  # the node is looking for the next run
        reason = self._admission.rejection_reason(heartbeat, self.committer.latest.job.run_id, now)
        if reason is None:
            reason = self.node_tracker.rejection_reason(peer, now)
            if reason == "":
                # The node follows while it waits. Otherwise it would take this leader for dead.
                self._updates.answer(heartbeat, is_new=True, now=now)
        if reason:
            self._state.send(peer.address, JoinRejected(self._state.me, peer.instance, reason))
        return reason is None

    def _propose_next_state(self, committed: ClusterState, rules_are_due: bool, now: float) -> None:
        proposal = self._controller.propose_next_state(committed, now)
        if scan := self._controller.external_resume.take_scan_request():
            self._state.actions.append(scan)
        new_events = self._controller.new_events if proposal else ()
        voters = committed.voters
        if proposal or rules_are_due:  # paced like the rules, since it may visit all nodes
            voters = self._choose_voters(committed, proposal or committed, now)
        former_voters = None if voters == committed.voters else committed.voters
        if proposal is None and (former_voters or self.committer.must_commit_again):
            version = replace(committed.version, index=committed.version.index + 1)
            proposal = replace(committed, version=version)
        if proposal:
            proposal = replace(proposal, voters=voters, former_voters=former_voters)
            self._propose(proposal, new_events, now)

    def _choose_voters(self, before: ClusterState, after: ClusterState, now: float) -> VoterSet:
        """Reviews the spread periodically: voters chosen while few nodes answered may be adjacent.

        A change of the members defers the review, until any further losses would have shown.
        """
        is_review = now >= self._review_voters_at
        if is_review or after.members != before.members:
            self._review_voters_at = now + self._timeout_s
        return choose_voters(
            before,
            after,
            self._state.policy.max_voters,
            lambda peer: fitness_of(peer, self.node_tracker, self._timeout_s, now),
            is_review,
        )

    def _propose(self, proposal: ClusterState, new_events: Sequence[JobEvent], now: float) -> None:
        self._updates.prepare_proposal(proposal, new_events)
        self.committer.propose(proposal, now)
        if self.committer.is_confirmed and self.committer.state_for_followers() is proposal:
            self._updates.send_proposal(now)
        self._try_commit(now)

    def _try_commit(self, now: float) -> None:
        me, committer = self._state.me, self.committer
        before = committer.committed
        if committer.must_step_down or not committer.try_commit(now):
            return
        cluster = committer.latest
        self._update_goodput(now)
        self._broadcast(now)
        was_member = before and before.find_member(me)
        if cluster.job.result or (was_member and not cluster.find_member(me)):
            self._ended_at = now
        self._controller.wake_at = math.inf

    def _broadcast(self, now: float) -> None:
        if self.committer.is_confirmed:
            self._updates.broadcast(now)

    def _update_goodput(self, now: float) -> None:
        last_fault = self._controller.recovery_timer.last_fault
        self._state.goodput = update_goodput(
            self._state.goodput, self.committer.latest.job, self.node_tracker, last_fault, now
        )
