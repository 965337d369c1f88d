"""One agent's part in agreeing on the record: it seeks a leader, follows one, or is one.

seeker --hears a leader--> follower --leader silent, exited or left--> seeker
seeker --wins, or founds the run--> leader --a newer record, or no majority--> seeker
"""

from msgspec import Struct

from elasticd.agent.core import events
from elasticd.agent.core.actions import LogEvent, WatchBackend
from elasticd.agent.core.consensus.candidate import Candidate
from elasticd.agent.core.consensus.leader import Leader
from elasticd.agent.core.consensus.state import ConsensusState
from elasticd.agent.core.messages import (
    CommandRequest,
    Heartbeat,
    JoinRejected,
    LeaderUpdate,
    NodeReport,
    PeerMessage,
    StateAnnouncement,
    VoteRequest,
    VoteResponse,
)
from elasticd.agent.core.model.cluster_state import ClusterState, Peer

# A leader mends a damaged store value within a beat or two. One that lasts is a stranger's.
_BAD_VALUE_GRACE_S = 2.0


class Follower(Struct):
    leader: Peer
    leader_seen_at: float
    next_tick_at: float
    commit_problem: tuple[float, str] | None = None  # the leader's


class Consensus:
    def __init__(self, known: ConsensusState, now: float) -> None:
        self._consensus_state = known
        self._timeout_s = known.settings.node_timeout
        self.role: Candidate | Follower | Leader = Candidate(known, now)
        self.rejection_reason: str | None = None
        self._bad_value_since: dict[int, float] = {}
        self._last_event_at = now
        self._is_spare = False
        known.actions.append(WatchBackend(True))

    def commit_problem(self, now: float) -> tuple[float, str] | None:
        """Since when and why nothing can be committed, as far as this node can tell."""
        role = self.role
        if isinstance(role, Candidate):
            return role.since, role.waiting_reason
        return role.commit_problem(now) if isinstance(role, Leader) else role.commit_problem

    def may_have_rival_group(self, now: float) -> bool:
        """Has this node been cut off for so long that idle nodes could have formed a group?"""
        role, record = self.role, self._consensus_state.committed_state
        if isinstance(role, Follower) or record is None:
            return False
        since = role.leader_seen_at if isinstance(role, Candidate) else role.pending_since
        if (
            isinstance(role, Leader) and not role.pending_state
        ) or now < since + 2 * self._timeout_s:
            return False
        idle = [
            member.peer
            for member in record.members
            if not (member.active or member.lost_reason or member.quarantine)
        ]
        if isinstance(role, Leader):
            contacts = map(role.node_tracker.get, idle)
            return (
                sum(not c or role.node_tracker.has_timed_out(c, now) for c in contacts)
                >= record.settings.min_nodes
            )
        return (
            sum(peer.name not in role.other_candidates for peer in idle)
            >= record.settings.min_nodes
        )

    def update_report(self, report: NodeReport, now: float) -> None:
        if report != self._consensus_state.report:
            self._consensus_state.report = report
            if not isinstance(self.role, Candidate):
                self.role.next_tick_at = now

    def handle(self, event: events.Tick | events.ClusterEvent, now: float) -> None:
        self._detect_suspension(now)
        known, role = self._consensus_state, self.role
        before = known.committed_state
        match event:
            case events.Tick() if now >= role.next_tick_at:
                self._tick(now)
            case events.MessageReceived(message):
                self._on_message(message, now)
            case events.ConnectionRefused(address):
                self._on_connection_refused(address, now)
            case events.BackendRead() | events.CompareAndSetDone() | events.BackendFailed():
                self._on_backend_event(event, now)
            case events.CheckpointsScanned(survey) if isinstance(role, Leader):
                role.on_checkpoints_scanned(survey, now)
            case events.EndpointHosted():
                known.hosts_endpoint = True
                role.next_tick_at = now
            case events.QuorumForced() if (
                self.commit_problem(now) and not known.policy.commits_via_backend
            ):
                self._become_candidate(now).force_quorum((known.me.name,))
        self._update_role(now)
        if self.rejection_reason and not known.was_admitted:
            known.forget_unjoined_run()
        if known.cluster_state and known.cluster_state is not before:
            self._announce_if_spare(known.cluster_state, now)

    def _announce_if_spare(self, record: ClusterState, now: float) -> None:
        """Tells the operator why this node runs no workers, each time that it becomes a spare."""
        job, member = record.job, record.find_member(self._consensus_state.me)
        if member is None or member.active or member.quarantine:
            self._is_spare = False
            return
        if self._is_spare or not job.live:
            return
        available = sum(not (other.lost_reason or other.quarantine) for other in record.members)
        will_grow = record.settings.size_for(available) > job.node_count
        if not (will_grow and job.may_restart(record.settings)):
            self._is_spare = True
            text = "this node is a spare: it runs no workers until the job can use another node"
            note = LogEvent.create({"type": "notice", "text": text}, job.generation, now)
            self._consensus_state.actions.append(note)

    def _detect_suspension(self, now: float) -> None:
        """An agent that was suspended blames nobody for the silence."""
        if now - self._last_event_at > self._timeout_s / 2:
            if isinstance(self.role, Leader):
                self.role.node_tracker.reset_heartbeat_timers(now)
            elif isinstance(self.role, Follower):
                self.role.leader_seen_at = now
        self._last_event_at = now

    def _tick(self, now: float) -> None:
        role, known = self.role, self._consensus_state
        if not isinstance(role, Follower):
            role.tick(now)
        elif now >= role.leader_seen_at + self._timeout_s:
            self._become_candidate(now).leader_seen_at = role.leader_seen_at
        else:
            known.send(role.leader.address, known.make_heartbeat(now))
            role.next_tick_at = min(
                now + known.settings.heartbeat_s, role.leader_seen_at + self._timeout_s
            )
        for store, since in self._bad_value_since.items():
            seen = known.backend_reads.get(store)
            if (
                seen
                and seen.problem
                and now > since + _BAD_VALUE_GRACE_S
                and not known.was_admitted
            ):
                self.rejection_reason = seen.problem

    def _on_message(self, message: PeerMessage, now: float) -> None:
        role, known = self.role, self._consensus_state
        match message:
            case LeaderUpdate():
                self._on_leader_update(message, now)
            case Heartbeat() if isinstance(role, Leader):
                role.on_heartbeat(message, now)
            case Heartbeat():
                if isinstance(role, Candidate) and message.settings.matches(known.settings):
                    role.add_other_candidate(message, now)
                self._reply_with_state(message)
            case StateAnnouncement():
                learned = self._accept_announcement(message, message.has_leader, now)
                if isinstance(self.role, Candidate) and not message.has_leader and message.is_reply:
                    self.role.add_other_candidate(message, now)
                if not (learned or message.is_reply):
                    self._reply_with_state(message)
            case VoteRequest():
                if isinstance(role, Follower) and role.leader == message.sender:
                    role = self._become_candidate(now)  # it has stepped down
                if isinstance(role, Candidate):
                    role.on_vote_request(message, now)
                else:
                    self._reply_with_state(message)
            case VoteResponse() if isinstance(role, Candidate):
                role.on_vote_response(message)
            case CommandRequest() if isinstance(role, Leader):
                role.on_command(message, now)
            case CommandRequest() if isinstance(role, Follower) and message.sender == known.me:
                known.send(role.leader.address, message)
            case JoinRejected() if message.instance == known.me.instance:
                self.rejection_reason = f"the job refused this node: {message.reason}"

    def _reply_with_state(self, message: PeerMessage) -> None:
        notice = self._consensus_state.make_announcement(
            has_leader=not isinstance(self.role, Candidate), is_reply=True
        )
        self._consensus_state.send(message.sender.address, notice)

    def _accept_announcement(self, notice: StateAnnouncement, led: bool, now: float) -> bool:
        known, before = self._consensus_state, self._consensus_state.accepted_state
        have_leader = not isinstance(self.role, Candidate)
        if not (
            notice.cluster_state
            and known.accept_if_newer(notice.cluster_state, notice.committed, led, have_leader)
        ):
            return False
        if before is None or before.leader != notice.cluster_state.leader:
            self._become_candidate(now).on_new_leader(now)
        return True

    def _on_leader_update(self, lead: LeaderUpdate, now: float) -> None:
        known, before = (
            self._consensus_state,
            (self._consensus_state.accepted_state, self._consensus_state.committed_state),
        )
        if known.accepted_state and known.accepted_state.version == lead.committed_version:
            known.commit(known.accepted_state)
        if lead.cluster_state:
            have_leader = not isinstance(self.role, Candidate)
            known.accept_if_newer(
                lead.cluster_state, lead.committed_version == lead.latest_version, True, have_leader
            )
        record, role = known.accepted_state, self.role
        is_current = record is not None and record.leader == lead.sender
        if record is None or not is_current or record.version.term < known.current_term:
            if lead.cluster_state is None or is_current:
                known.send(lead.sender.address, known.make_heartbeat(now))
            if record and (lead.cluster_state or record.version > lead.latest_version):
                self._reply_with_state(lead)
            return
        if record.has_leader_left and known.is_accepted_committed:
            if known.committed_state is not before[1]:
                known.send(lead.sender.address, known.make_heartbeat(now))
            self._become_candidate(now)
            return
        if not (isinstance(role, Follower) and role.leader == lead.sender):
            if not isinstance(role, Follower):
                known.actions.append(WatchBackend(False))
                known.backend_reads.clear()
            role = self.role = Follower(lead.sender, now, now)
        role.leader_seen_at = now
        known.apply_snapshot_plan(lead.snapshot_plan)
        known.adopt_goodput(lead.goodput, now)
        since = role.commit_problem[0] if role.commit_problem else now
        role.commit_problem = (since, lead.commit_problem) if lead.commit_problem else None
        if (
            record is not before[0]
            or known.committed_state is not before[1]
            or record.version != lead.latest_version
        ):
            role.next_tick_at = now

    def _on_connection_refused(self, address: str, now: float) -> None:
        role, record = self.role, self._consensus_state.accepted_state
        if isinstance(role, Leader):
            role.node_tracker.on_connection_refused(address)
            role.next_tick_at = now
        elif record and record.leader.address == address:
            seeker = self._become_candidate(now)
            if not seeker.is_leader_down:
                seeker.is_leader_down, seeker.next_tick_at = True, now

    def _on_backend_event(
        self,
        event: events.BackendRead | events.CompareAndSetDone | events.BackendFailed,
        now: float,
    ) -> None:
        role, known = self.role, self._consensus_state
        if not known.backend_failures:
            known.backend_failed_at = now
        known.on_backend_event(event)
        if isinstance(role, Follower):
            known.backend_reads.clear()
        elif isinstance(event, events.CompareAndSetDone):
            if isinstance(role, Leader):
                role.on_compare_and_set_done(event, now)
        elif isinstance(event, events.BackendFailed):
            if event.is_permanent and not known.was_admitted:
                self.rejection_reason = event.reason
            if isinstance(role, Candidate) and event.backend_index == 0:
                role.set_backend_reachable(False, now)
        else:
            if event.problem:
                self._bad_value_since.setdefault(event.backend_index, now)
            else:
                self._bad_value_since.pop(event.backend_index, None)
            if isinstance(role, Leader):
                role.on_backend_read(event, now)
            if not isinstance(role, Leader) or role.must_step_down:
                self._on_backend_read(event, self._become_candidate(now), now)

    def _on_backend_read(self, seen: events.BackendRead, seeker: Candidate, now: float) -> None:
        known, record = (
            self._consensus_state,
            seen.announcement.cluster_state if seen.announcement else None,
        )
        if seen.backend_index == 0:
            seeker.set_backend_reachable(True, now)
        if seen.announcement is None or record is None:
            return
        mine = known.accepted_state
        foreign = mine is not None and mine.version.cluster_id != record.version.cluster_id
        is_truth = known.policy.commits_via_backend and (
            record.settings.matches(known.settings) or record.job.result
        )
        is_sequel = mine and record.job.result and record.job.generation > mine.job.generation
        if foreign and (is_truth or is_sequel):
            known.accept(record, committed=True)
            seeker.on_new_leader(now)
        else:
            self._accept_announcement(seen.announcement, False, now)

    def _become_candidate(self, now: float) -> Candidate:
        role, known = self.role, self._consensus_state
        if isinstance(role, Candidate):
            return role
        seeker = self.role = Candidate(known, now)
        if isinstance(role, Follower):
            known.actions.append(WatchBackend(True))
        elif 0 in known.backend_reads:
            seeker.set_backend_reachable(True, now)
        return seeker

    def _update_role(self, now: float) -> None:
        role, known = self.role, self._consensus_state
        if isinstance(role, Leader) and role.must_step_down:
            self._become_candidate(now)
        elif isinstance(role, Candidate) and role.first_proposal:
            old = known.accepted_state
            self.role = leader = Leader(known, role.first_proposal, now)
            # Everyone else gets the full time to find the new leader. These have had theirs.
            for name, contact in leader.node_tracker.nodes.items():
                was_leader = old is not None and contact.peer == old.leader
                if contact.peer != known.me and (
                    was_leader or (role.is_forced and name not in role.other_candidates)
                ):
                    contact.last_heartbeat_at = role.leader_seen_at
                    if was_leader and role.is_leader_down:
                        leader.node_tracker.on_connection_refused(contact.peer.address)
            for peer, _ in role.other_candidates.values():
                known.send(peer.address, known.make_announcement(has_leader=True, is_reply=True))
