"""A node without a leader: finds one, or becomes one.

With a deciding store, it takes over by a compare-and-swap once the old leader is known to be gone.
Otherwise it needs the votes of a majority of the last membership, each of whom promises to follow
no earlier leader, and votes only for a record at least as new as its own.
"""

from msgspec import Struct, field

from elasticd.agent.core.consensus.state import ConsensusState
from elasticd.agent.core.controller.node_tracker import MAX_NODES
from elasticd.agent.core.messages import PeerMessage, VoteRequest, VoteResponse
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import (
    ClusterState,
    Peer,
    StateVersion,
    VoterSet,
    create_run,
    next_cluster_id,
)

# Nodes stand for election in the order of the membership, so that the first usually wins alone.
STAGGER_S = 0.1
# A host listens at its new store, where a job that lives elsewhere will soon leave its address.
DISCOVERY_WAIT_S = 1.0
_HEARTBEAT_FANOUT = 8


class _Election(Struct):
    accepted_version: StateVersion
    term: int
    is_binding: bool
    votes: set[str] = field(default_factory=set)


class Candidate:
    def __init__(self, known: ConsensusState, now: float) -> None:
        self._consensus_state = known
        self._timeout_s = known.settings.node_timeout
        self.since = self.next_tick_at = now
        # What is known of the leader that the record names.
        self.leader_seen_at = now
        self.is_leader_down = False
        self.first_proposal: ClusterState | None = (
            None  # set when this node is to lead, with that record
        )
        self.is_forced = False
        self.other_candidates: dict[str, tuple[Peer, float]] = {}  # others who are seeking too
        self._election: _Election | None = None
        self._campaign_at: float | None = None
        self._heartbeat_at = now
        self._heartbeat_cursor = 0
        self._backend_seen_at: float | None = None
        self._highest_term_seen = 0
        self._votes_cast = 0  # that this node has made since it lost its leader

    @property
    def waiting_reason(self) -> str:
        known, record = self._consensus_state, self._consensus_state.accepted_state
        failures = "; ".join(known.backend_failures.values())
        if record is None or record.job.result or (failures and known.policy.commits_via_backend):
            return failures or "looking for the job at the rendezvous endpoint"
        leader = f"the leader {record.leader.name} at {record.leader.address}"
        if known.policy.commits_via_backend:
            return f"no word from {leader}"
        here = {known.me.name, *self.other_candidates}
        missing = [name for name in record.voters.names if name not in here]
        return (
            f"no word from {leader}, and no majority to elect another without "
            f"{', '.join(missing[:16]) or 'the former members'}. If they are down for good, "
            "`elasticctl force` on one node goes on without them"
        )

    def add_other_candidate(self, message: PeerMessage, now: float) -> None:
        if len(self.other_candidates) < MAX_NODES:
            self.other_candidates[message.sender.name] = (message.sender, now)

    def on_new_leader(self, now: float) -> None:
        """The record names another leader now, who gets the full time to answer."""
        self.leader_seen_at = self._heartbeat_at = self.next_tick_at = now
        self.is_leader_down = False
        self._election = self._campaign_at = None

    def set_backend_reachable(self, reachable: bool, now: float) -> None:
        self.next_tick_at = now
        if reachable and self._backend_seen_at is None:
            self._backend_seen_at = self._heartbeat_at = now
        elif not reachable:
            self._backend_seen_at = None

    def on_vote_request(self, canvass: VoteRequest, now: float) -> None:
        known = self._consensus_state
        mine = known.accepted_state.version if known.accepted_state else None
        granted = mine is not None and mine.cluster_id == canvass.accepted_version.cluster_id
        granted = granted and mine is not None and mine <= canvass.accepted_version
        if not granted or mine != canvass.accepted_version:
            known.send(canvass.sender.address, known.make_announcement(has_leader=False))
        granted = granted and canvass.term > known.current_term
        if granted:
            self._campaign_at = now + self._election_timeout_s() + self._stagger_s()
            if canvass.is_binding:
                self._election = None
                self._votes_cast += 1
                known.advance_term(canvass.term)
        vote = VoteResponse(known.me, canvass.term, canvass.is_binding, granted, known.current_term)
        known.send(canvass.sender.address, vote)

    def on_vote_response(self, vote: VoteResponse) -> None:
        ballot = self._election
        if ballot is None or (vote.term, vote.is_binding) != (ballot.term, ballot.is_binding):
            return
        if vote.granted:
            ballot.votes.add(vote.sender.name)
            self._count_votes(ballot)
        else:
            self._highest_term_seen = max(self._highest_term_seen, vote.current_term)

    def force_quorum(self, voters: tuple[str, ...]) -> None:
        """Begins a new lineage, which owes nothing to the old majority."""
        known, record = self._consensus_state, self._consensus_state.accepted_state
        if record and not known.policy.commits_via_backend:
            stamp = StateVersion(next_cluster_id(record, known.me), 1, 1)
            electorate = VoterSet(voters, known.me.name)
            self.first_proposal = replace(
                record,
                version=stamp,
                leader=known.me,
                settings=known.settings,
                voters=electorate,
                former_voters=None,
            )
            self.is_forced = True

    def tick(self, now: float) -> None:
        known = self._consensus_state
        if now >= self._heartbeat_at:
            self._heartbeat_at = now + known.settings.heartbeat_s
            self.other_candidates = {
                n: c for n, c in self.other_candidates.items() if now - c[1] < self._timeout_s / 2
            }
            self._send_heartbeats(now)
        self.next_tick_at = self._heartbeat_at
        record = known.accepted_state
        if known.report.leave_reason and not (record and record.find_member(known.me)):
            return
        if record is None or (record.job.result and known.is_accepted_committed):
            self._try_create_run(now)
        elif known.policy.commits_via_backend:
            self._try_take_over(record, now)
        else:
            self._try_campaign(record, now)

    def _send_heartbeats(self, now: float) -> None:
        known, record = self._consensus_state, self._consensus_state.accepted_state
        notices = [seen.announcement for seen in known.backend_reads.values() if seen.announcement]
        addresses = [notice.sender.address for notice in notices]
        addresses += [
            notice.cluster_state.leader.address for notice in notices if notice.cluster_state
        ]
        if record and not (record.job.result and known.is_accepted_committed):
            addresses.append(record.leader.address)
            if not known.policy.commits_via_backend:
                others = [member.peer.address for member in record.members]
                self._heartbeat_cursor = (self._heartbeat_cursor + _HEARTBEAT_FANOUT) % max(
                    1, len(others)
                )
                addresses += (others[self._heartbeat_cursor :] + others)[:_HEARTBEAT_FANOUT]
                self._publish_state(record)
        beat = known.make_heartbeat(now)
        for address in dict.fromkeys(addresses):
            known.send(address, beat)

    def _publish_state(self, record: ClusterState) -> None:
        """So that a new host learns of the job, and the others learn where the host now is."""
        known = self._consensus_state
        for store, seen in list(known.backend_reads.items()):
            notice = seen.announcement
            empty = notice is None and not seen.problem
            stale = (
                notice and notice.cluster_state and notice.cluster_state.version == record.version
            )
            if empty or (
                store == 0
                and known.hosts_endpoint
                and stale
                and notice
                and notice.sender != known.me
            ):
                known.write_to_backend(store, known.make_announcement(has_leader=False))

    def _try_create_run(self, now: float) -> None:
        known = self._consensus_state
        if self._backend_seen_at is None or 0 not in known.backend_reads:
            return
        if any(seen.problem for seen in known.backend_reads.values()):
            return
        # A live record here is one that this node could not take: its settings are others.
        notices = [seen.announcement for seen in known.backend_reads.values() if seen.announcement]
        others = [
            n.cluster_state for n in notices if n.cluster_state and not n.cluster_state.job.result
        ]
        wait_s = (
            2 * self._timeout_s
            if others
            else 0
            if known.policy.commits_via_backend
            else DISCOVERY_WAIT_S
        )
        entitled = known.hosts_endpoint or (
            known.policy.commits_via_backend and not (others and self._is_lease_held())
        )
        if entitled and self._is_due(self._backend_seen_at + wait_s, now):
            before = max(
                filter(None, [known.accepted_state, known.previous_run_state, *others]),
                key=lambda r: r.version,
                default=None,
            )
            self.first_proposal = create_run(known.me, known.settings, before)

    def _try_take_over(self, record: ClusterState, now: float) -> None:
        known = self._consensus_state
        seen = known.backend_reads.get(0)
        if seen is None or seen.problem or self._backend_seen_at is None:
            return
        stored = seen.announcement and seen.announcement.cluster_state
        if stored and not stored.settings.matches(known.settings):
            return
        is_member = known.me.name in record.voters.names
        succeeds_itself = record.leader.address == known.me.address
        has_gone = self.is_leader_down or succeeds_itself or record.has_leader_left
        if not (has_gone and (is_member or succeeds_itself)):
            patience_s = self._timeout_s if is_member else 2 * self._timeout_s
            if self._is_lease_held() or not self._is_due(self.leader_seen_at + patience_s, now):
                return
        if self._campaign_at is None:
            self._campaign_at = now + (0 if succeeds_itself else self._stagger_s())
        if self._is_due(self._campaign_at, now):
            self._claim_leadership(record, record.version.term + 1)

    def _try_campaign(self, record: ClusterState, now: float) -> None:
        known, size = self._consensus_state, self._consensus_state.settings.max_nodes
        # Votes go by name. One who has another's waits for the leader to refuse it.
        namesake = record.members_by_name.get(known.me.name)
        is_stranger = (
            namesake and not namesake.lost_reason and namesake.peer.address != known.me.address
        )
        if is_stranger and not (self.is_leader_down or now > self.leader_seen_at + self._timeout_s):
            return
        if self._campaign_at is None:
            self._campaign_at = now + self._stagger_s()
        if not self._is_due(self._campaign_at, now):
            return
        self._campaign_at = now + self._election_timeout_s() + self._stagger_s()
        electorates = record.required_voter_sets(known.is_accepted_committed)
        if any(known.me.name in voters.names for voters in electorates):
            self._request_votes(
                record, max(known.current_term, self._highest_term_seen) + 1, is_binding=False
            )
        here = sorted({known.me.name, *self.other_candidates})
        if self.first_proposal or all(voters.is_quorum(here) for voters in electorates):
            return  # an override would only give the winner of the election a rival
        # With a full set of nodes here and no spares known, too few are left to train elsewhere.
        fixed = known.settings.min_nodes == size >= len(record.voters.names)
        in_turn_s = self._timeout_s + here.index(known.me.name) * known.settings.heartbeat_s
        if fixed and len(here) >= size and now > max(self.since, self.leader_seen_at) + in_turn_s:
            self.force_quorum(tuple(here))

    def _request_votes(self, record: ClusterState, epoch: int, is_binding: bool) -> None:
        known = self._consensus_state
        self._election = ballot = _Election(record.version, epoch, is_binding, {known.me.name})
        if is_binding:
            self._votes_cast += 1
            known.advance_term(epoch)
        canvass = VoteRequest(known.me, record.version, epoch, is_binding)
        names = {
            name
            for voters in record.required_voter_sets(known.is_accepted_committed)
            for name in voters.names
        }
        peers = {m.peer.name: m.peer for m in record.members} | {
            n: c[0] for n, c in self.other_candidates.items()
        }
        for name, peer in peers.items():
            if name in names:
                known.send(peer.address, canvass)
        self._count_votes(ballot)

    def _count_votes(self, ballot: _Election) -> None:
        known, record = self._consensus_state, self._consensus_state.accepted_state
        if record is None or record.version != ballot.accepted_version:
            return
        if all(
            voters.is_quorum(ballot.votes)
            for voters in record.required_voter_sets(known.is_accepted_committed)
        ):
            if ballot.is_binding:
                self._claim_leadership(record, ballot.term)
            elif ballot.term > known.current_term:
                self._request_votes(record, ballot.term, is_binding=True)

    def _claim_leadership(self, record: ClusterState, epoch: int) -> None:
        """A leader's first record decides nothing. Committing it settles all earlier ones."""
        known = self._consensus_state
        stamp = StateVersion(record.version.cluster_id, epoch, record.version.index + 1)
        former = None if known.is_accepted_committed else record.former_voters
        self.first_proposal = replace(
            record, version=stamp, leader=known.me, settings=known.settings, former_voters=former
        )

    def _is_lease_held(self) -> bool:
        seen = self._consensus_state.backend_reads[0]
        return bool(seen.announcement and seen.lease_holder == seen.announcement.sender.instance)

    def _election_timeout_s(self) -> float:
        """Returns the time for one election. It doubles after each, since votes wait for disks."""
        return min(
            self._consensus_state.settings.heartbeat_s * 2.0 ** min(self._votes_cast, 16),
            2 * self._timeout_s,
        )

    def _stagger_s(self) -> float:
        record, name = self._consensus_state.accepted_state, self._consensus_state.me.name
        line = (
            [other for other in record.voters.names if other != record.leader.name]
            if record
            else []
        )
        return STAGGER_S * min(line.index(name) if name in line else len(line), 30)

    def _is_due(self, time: float, now: float) -> bool:
        if now < time:
            self.next_tick_at = min(self.next_tick_at, time)
        return now >= time
