"""The leader: hears the nodes, proposes one record at a time, and gets it committed."""

import math

from elasticd.agent.core import events
from elasticd.agent.core.actions import RenewLeaderLease, ScanCheckpoints
from elasticd.agent.core.checkpointing.planner import PlannerInput, SnapshotPlanner
from elasticd.agent.core.consensus.admission import AdmissionCheck
from elasticd.agent.core.consensus.state import ConsensusState
from elasticd.agent.core.controller.controller import JobController
from elasticd.agent.core.controller.node_tracker import NodeTracker
from elasticd.agent.core.messages import (
    CommandRequest,
    Heartbeat,
    JoinRejected,
    LeaderUpdate,
    StateAnnouncement,
    WorkerGroupState,
)
from elasticd.agent.core.model import goodput, replace
from elasticd.agent.core.model.cluster_state import ClusterState
from elasticd.agent.core.model.external_checkpoints import ScanResult
from elasticd.agent.core.model.job import JobState


class Leader:
    def __init__(self, known: ConsensusState, first: ClusterState, now: float) -> None:
        self._consensus_state = known
        self._timeout_s = known.settings.node_timeout
        self.node_tracker = NodeTracker(known.settings, now)
        for member in first.members:
            if not member.lost_reason:
                self.node_tracker.add(member.peer, now)
        self.node_tracker.add(known.me, now)
        self._admission = AdmissionCheck(known)
        self._snapshot_planner = SnapshotPlanner(first.version, now)
        self._controller = JobController(known.policy, self.node_tracker, self._snapshot_planner)
        self.cluster_state: ClusterState | None = None  # the last that this leader got committed
        self.pending_state: ClusterState | None = None
        self.pending_since = now
        self.must_step_down = False
        self.next_tick_at = self._heartbeat_at = now
        self._ended_at: float | None = None
        self._initial_backend_version = (
            known.backend_reads[0].version if 0 in known.backend_reads else None
        )
        self._propose(first, now)

    @property
    def latest_state(self) -> ClusterState:
        newest = self.pending_state or self.cluster_state
        assert newest is not None
        return newest

    def commit_problem(self, now: float) -> tuple[float, str] | None:
        known = self._consensus_state
        failure = known.backend_failures.get(0) if known.policy.commits_via_backend else None
        if self.pending_state and now > self.pending_since + known.settings.heartbeat_s:
            who = (
                "the store does not answer"
                if known.policy.commits_via_backend
                else "no majority answers"
            )
            return self.pending_since, failure or who
        return (known.backend_failed_at, failure) if failure else None

    def is_needed(self, now: float) -> bool:
        """After its last record, a leader stays until the others have that."""
        if self._ended_at is None or self.cluster_state is None:
            return True
        if now > self._ended_at + self._timeout_s:
            return False
        stamp = self.cluster_state.version
        return bool(self._consensus_state.pending_writes) or any(
            not (
                contact.exit_reason or (contact.accepted_version == stamp and contact.is_committed)
            )
            for contact in self.node_tracker.nodes.values()
            if contact.peer != self._consensus_state.me
        )

    def on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        known, peer = self._consensus_state, beat.sender
        if self.cluster_state is None and known.policy.commits_via_backend:
            return  # it may yet turn out that another was quicker
        if self.node_tracker.get(peer) is None:
            if self._ended_at is not None and peer.name not in self.latest_state.members_by_name:
                return  # it wants the next run
            objection = self._admission.rejection_reason(beat, self.latest_state.job.run_id, now)
            if objection is None:
                objection = self.node_tracker.rejection_reason(peer, now)
            if objection:
                known.send(peer.address, JoinRejected(known.me, peer.instance, objection))
            if objection is not None:
                return
        stamp = self.latest_state.version
        if (
            beat.accepted_version
            and beat.accepted_version.cluster_id == stamp.cluster_id
            and beat.current_term > stamp.term
        ):
            known.advance_term(max(known.current_term, beat.current_term))
            self.must_step_down = True
            return
        if beat.goodput and not (known.goodput and known.goodput.sort_key >= beat.goodput.sort_key):
            known.adopt_goodput(beat.goodput, now)
        is_new = self.node_tracker.get(peer) is None
        if self.node_tracker.on_heartbeat(beat, now):
            self.next_tick_at = now
        lacks_record = beat.accepted_version != self._state_for_followers().version
        if is_new or lacks_record:
            known.send(peer.address, self._make_update(lacks_record, now))

    def on_command(self, order: CommandRequest, now: float) -> None:
        if order.command == "checkpoint":
            self._snapshot_planner.request_save()
        else:
            self._controller.pending_commands.append(order)
        self.next_tick_at = now

    def on_checkpoints_scanned(self, survey: ScanResult, now: float) -> None:
        self._controller.external_resume.on_scan_result(survey, now)
        self.next_tick_at = now

    def on_backend_read(self, seen: events.BackendRead, now: float) -> None:
        """Another leader's record either deposes this one, or gets written over."""
        known, self.next_tick_at = self._consensus_state, now
        record = seen.announcement.cluster_state if seen.announcement else None
        if seen.problem and self.cluster_state is None and known.policy.commits_via_backend:
            self.must_step_down = True  # a node with another secret was quicker to claim the store
        if seen.announcement is None or record is None:
            return
        if (
            record.leader == known.me
            and record.version.cluster_id == self.latest_state.version.cluster_id
        ):
            if (
                self.pending_state
                and record.version == self.pending_state.version
                and known.policy.commits_via_backend
            ):
                self._commit(now)  # the write got through, though its answer did not
        elif known.policy.commits_via_backend:
            outrun = self.cluster_state is None and seen.version != self._initial_backend_version
            self.must_step_down = outrun or record.version > self.latest_state.version
        elif known.accept_if_newer(
            record, seen.announcement.committed, sender_has_leader=False, have_leader=True
        ):
            self.must_step_down = True
        elif record.version.cluster_id != self.latest_state.version.cluster_id:
            known.send(seen.announcement.sender.address, known.make_announcement(has_leader=True))

    def on_compare_and_set_done(self, outcome: events.CompareAndSetDone, now: float) -> None:
        if (
            self.pending_state
            and outcome.version is not None
            and self._consensus_state.policy.commits_via_backend
        ):
            self._commit(now)
        self.next_tick_at = now

    def tick(self, now: float) -> None:
        known, before = self._consensus_state, self.cluster_state
        self.node_tracker.on_heartbeat(known.make_heartbeat(now), now)
        if self.pending_state and not known.policy.commits_via_backend:
            self._count_acks(now)
        self._plan_snapshots(now)
        if self.pending_state is None and self.cluster_state and self._ended_at is None:
            decided = self._controller.propose_next_state(self.cluster_state, now)
            if purpose := self._controller.external_resume.take_scan_request():
                known.actions.append(ScanCheckpoints(purpose))
            if (
                decided is None
                and known.policy.commits_via_backend
                and self._is_backend_outdated(0)
            ):
                stamp = replace(
                    self.cluster_state.version, index=self.cluster_state.version.index + 1
                )
                decided = replace(self.cluster_state, version=stamp)
            if decided:
                self._propose(decided, now)
        self._update_goodput(now)
        self._write_to_backends()
        if now >= self._heartbeat_at:
            self._heartbeat_at = now + known.settings.heartbeat_s
            self._broadcast(now, with_state=False)
            # A leader that has too few nodes lets its lease end: others may have enough.
            if self.cluster_state and self.cluster_state.job.state is not JobState.WAITING:
                known.actions.append(RenewLeaderLease())
        wake_at = (
            self._heartbeat_at
            if self.pending_state
            else min(self._heartbeat_at, self._controller.wake_at)
        )
        self.next_tick_at = (
            min(wake_at, self._snapshot_planner.wake_at) if self.cluster_state is before else now
        )

    def _plan_snapshots(self, now: float) -> None:
        record, ledger = self.cluster_state, self._snapshot_planner
        if record is None or record.job.result:
            return
        present = [(m, self.node_tracker.get(m.peer)) for m in record.members if not m.lost_reason]
        reports = {
            m.peer.name: contact.report for m, contact in present if contact and contact.report
        }
        ledger.wake_at = math.inf
        if len(reports) < len(present):
            return  # what the silent ones hold is not known, rather than gone
        job = record.job
        training = {
            name
            for name, report in reports.items()
            if job.live
            and (report.generation, report.worker_state)
            == (job.generation, WorkerGroupState.RUNNING)
        }
        stocks = {name: report.snapshot_report for name, report in reports.items()}
        leavers = tuple(
            n for n in reports if reports[n].leave_reason or record.members_by_name[n].drain_reason
        )
        before = ledger.snapshot_plan
        ledger.update_plan(PlannerInput(job, stocks, training, leavers), now)
        if ledger.snapshot_plan != before:
            self._consensus_state.apply_snapshot_plan(ledger.snapshot_plan)
            self._broadcast(now, with_state=False)

    def _update_goodput(self, now: float) -> None:
        job = self.latest_state.job
        timed = [
            (now - contact.last_heartbeat_at, laps)
            for contact in self.node_tracker.nodes.values()
            if (laps := contact.telemetry.time_breakdown)
            and contact.report
            and contact.report.generation == job.generation
        ]
        timed.sort(key=lambda one: one[0])
        fresh = [replace(laps, pending_s=laps.pending_s + age_s) for age_s, laps in timed[:1]]
        account, (generation, at) = (
            self._consensus_state.goodput,
            self._controller.recovery_timer.last_fault,
        )
        self._consensus_state.goodput = goodput.update_stats(
            account,
            job,
            [*fresh, *(laps for _, laps in timed[1:])],
            at if account and generation == account.generation else None,
            now,
        )

    def _propose(self, record: ClusterState, now: float) -> None:
        self.pending_state, self.pending_since = record, now
        if not self._consensus_state.policy.commits_via_backend:
            self._consensus_state.accept(record, committed=False)
            self._broadcast(now, with_state=True)
            self._count_acks(now)

    def _count_acks(self, now: float) -> None:
        assert self.pending_state is not None
        stamp = self.pending_state.version
        acked = {
            name
            for name, contact in self.node_tracker.nodes.items()
            if contact.accepted_version == stamp
        }
        acked.add(self._consensus_state.me.name)
        if all(
            voters.is_quorum(acked)
            for voters in self.pending_state.required_voter_sets(committed=False)
        ):
            self._commit(now)
        elif now > self.pending_since + 2 * self._timeout_s:
            self.must_step_down = True

    def _commit(self, now: float) -> None:
        record, known = self.latest_state, self._consensus_state
        was_member = bool(self.cluster_state and self.cluster_state.find_member(known.me))
        self.cluster_state, self.pending_state = record, None
        known.accept(record, committed=True)
        self._update_goodput(now)
        self._broadcast(now, with_state=known.policy.commits_via_backend)
        if record.job.result or (was_member and not record.find_member(known.me)):
            self._ended_at = now
        self._controller.wake_at = math.inf

    def _write_to_backends(self) -> None:
        known = self._consensus_state
        if known.policy.commits_via_backend:
            if self.pending_state:
                known.write_to_backend(
                    0,
                    StateAnnouncement(
                        known.me, self.pending_state, committed=True, has_leader=True
                    ),
                )
        elif self.cluster_state:
            for store in [
                store for store in known.backend_reads if self._is_backend_outdated(store)
            ]:
                known.write_to_backend(
                    store,
                    StateAnnouncement(
                        known.me, self.cluster_state, committed=True, has_leader=True
                    ),
                )

    def _is_backend_outdated(self, store: int) -> bool:
        seen = self._consensus_state.backend_reads.get(store)
        if seen is None or self.cluster_state is None:
            return False
        return not (
            seen.announcement
            and seen.announcement.cluster_state
            and seen.announcement.cluster_state.version == self.cluster_state.version
        )

    def _state_for_followers(self) -> ClusterState:
        """What followers get. A store's verdict on a proposal is awaited; a quorum's is theirs."""
        return (
            self.cluster_state if self._consensus_state.policy.commits_via_backend else None
        ) or self.latest_state

    def _make_update(self, with_state: bool, now: float) -> LeaderUpdate:
        shared, committed = (
            self._state_for_followers(),
            self.cluster_state.version if self.cluster_state else None,
        )
        trouble = self.commit_problem(now)
        record = shared if with_state else None
        why, directive = trouble[1] if trouble else "", self._snapshot_planner.snapshot_plan
        news = directive if directive.checkpointer else None
        account = self._consensus_state.goodput and self._consensus_state.goodput.advanced_to(now)
        return LeaderUpdate(
            self._consensus_state.me, committed, shared.version, record, why, news, account
        )

    def _broadcast(self, now: float, with_state: bool) -> None:
        if self.cluster_state is None and self._consensus_state.policy.commits_via_backend:
            return
        lead = self._make_update(with_state, now)
        for contact in self.node_tracker.nodes.values():
            if not contact.exit_reason:
                self._consensus_state.send(contact.peer.address, lead)
