"""The candidate role: a node without a leader either finds one or becomes one.

If the backend commits the state, as etcd does, a candidate takes over with a compare-and-set once
the old leader is known to be gone. Otherwise it runs a Raft election among the last voters, with a
pre-vote. A node votes only for a state that is at least as new as its own, and from then on follows
no leader of an earlier term.
"""

from typing import NamedTuple

from msgspec import Struct

from elasticd.agent.core.consensus.quorum import has_quorum
from elasticd.agent.core.consensus.state import (
    PRIMARY_BACKEND,
    CommitProblem,
    ConsensusState,
    stored_state,
)
from elasticd.agent.core.controller.node_tracker import MAX_NODES
from elasticd.agent.core.messages import VoteRequest, VoteResponse
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import (
    ClusterState,
    Peer,
    StateVersion,
    VoterSet,
    create_run,
    next_cluster_id,
)

# Candidates campaign this far apart, in the order of the voters, so the first usually wins alone.
STAGGER_S = 0.1
_MAX_STAGGER_STEPS = 30
# The host of a new c10d store waits this long before it creates a run. A job that is already
# running elsewhere publishes its state there meanwhile.
DISCOVERY_WAIT_S = 1.0
_HEARTBEAT_FANOUT = 8
_MAX_NAMES_SHOWN = 16


class _OtherCandidate(NamedTuple):
    peer: Peer
    seen_at: float


class _Election(Struct):
    accepted_version: StateVersion
    term: int
    is_binding: bool  # False for a pre-vote
    votes: dict[str, bool]  # whether each is provisional, by node name


class Candidate:
    def __init__(self, state: ConsensusState, now: float) -> None:
        self._state = state
        self._timeout_s = state.settings.node_timeout
        self._since = now
        self.next_tick_at = now
        # These two describe the leader that the accepted state names.
        self.leader_seen_at = now
        self.is_leader_down = False
        # Setting this makes the node the leader, with this state as its first proposal.
        self.first_proposal: ClusterState | None = None
        self.is_forced = False
        self.other_candidates: dict[str, _OtherCandidate] = {}  # by name
        self._election: _Election | None = None
        self._campaign_at: float | None = None
        self._heartbeat_at = now
        self._heartbeat_cursor = 0
        self._backend_reachable_since: float | None = None
        self._highest_term_seen = 0
        self._votes_cast = 0

    def commit_problem(self, now: float) -> CommitProblem:
        return CommitProblem(self._since, self._describe_wait())

    def is_in_contact(self, peer: Peer, now: float) -> bool:
        return peer.name in self.other_candidates

    def add_other_candidate(self, peer: Peer, now: float) -> None:
        if len(self.other_candidates) < MAX_NODES:
            self.other_candidates[peer.name] = _OtherCandidate(peer, now)

    def on_new_leader(self, now: float) -> None:
        """Restarts the timeouts, because a newly accepted state names another leader."""
        self.leader_seen_at = self._heartbeat_at = self.next_tick_at = now
        self.is_leader_down = False
        self._election = None
        self._campaign_at = None

    def on_leader_down(self, now: float) -> None:
        if not self.is_leader_down:
            self.is_leader_down = True
            self.next_tick_at = now

    def set_backend_reachable(self, reachable: bool, now: float) -> None:
        self.next_tick_at = now
        if not reachable:
            self._backend_reachable_since = None
        elif self._backend_reachable_since is None:
            self._backend_reachable_since = self._heartbeat_at = now

    def on_vote_request(self, request: VoteRequest, now: float) -> None:
        state = self._state
        ours = state.accepted_state.version if state.accepted_state else None
        theirs = request.accepted_version
        if ours != theirs:
            state.send(request.sender.address, state.make_announcement(has_leader=False))
        is_up_to_date = ours is not None and ours.cluster_id == theirs.cluster_id and ours <= theirs
        granted = is_up_to_date and request.term > state.current_term
        if granted:
            self._postpone_campaign(now)
            if request.is_binding:
                self._election = None
                self._votes_cast += 1
                state.advance_term(request.term)
        is_provisional = state.own_vote.is_provisional(now)
        response = VoteResponse(
            state.me, request.term, request.is_binding, granted, state.current_term, is_provisional
        )
        state.send(request.sender.address, response)

    def on_vote_response(self, vote: VoteResponse, now: float) -> None:
        election = self._election
        if election is None or vote.term != election.term or vote.is_binding != election.is_binding:
            return
        if vote.granted:
            election.votes[vote.sender.name] = vote.is_provisional
            self._count_votes(election, now)
        else:
            self._highest_term_seen = max(self._highest_term_seen, vote.current_term)

    def force_quorum(self, voters: tuple[str, ...]) -> None:
        """Leads without the old majority, under a new cluster id and with the given voters."""
        state = self._state
        if accepted := state.accepted_state:
            self.first_proposal = replace(
                accepted,
                version=StateVersion(next_cluster_id(accepted, state.me), term=1, index=1),
                leader=state.me,
                settings=state.settings,
                voters=VoterSet(voters, tie_breaker=state.me.name),
                former_voters=None,
            )
            self.is_forced = True

    def tick(self, now: float) -> None:
        state = self._state
        if now >= self._heartbeat_at:
            self._heartbeat_at = now + state.settings.heartbeat_s
            self.other_candidates = {
                name: other
                for name, other in self.other_candidates.items()
                if now - other.seen_at < self._timeout_s / 2
            }
            self._send_heartbeats(now)
        self.next_tick_at = self._heartbeat_at
        is_member = state.accepted_state and state.accepted_state.find_member(state.me)
        if state.report.leave_reason and not is_member:
            return
        cluster = self._unfinished_run()
        if cluster is None:
            # A node that shares the result only waits for its workers to exit.
            if state.cluster_state is None:
                self._try_create_run(now)
        elif state.policy.commits_via_backend:
            self._try_take_over(cluster, now)
        else:
            self._try_campaign(cluster, now)

    def _unfinished_run(self) -> ClusterState | None:
        """Returns the accepted state, unless the end of its run is committed."""
        accepted = self._state.accepted_state
        has_ended = accepted and accepted.job.result and self._state.is_accepted_committed
        return None if has_ended else accepted

    def _describe_wait(self) -> str:
        state = self._state
        accepted = state.accepted_state
        failures = "; ".join(state.backend_failures.values())
        if accepted is None or accepted.job.result:
            return failures or "looking for the job at the rendezvous endpoint"
        silence = f"no answer from the leader {accepted.leader.name} at {accepted.leader.address}"
        if not state.was_admitted:
            silence += " (if it is running, give it a --local-addr that this node can reach)"
        if state.policy.commits_via_backend:
            return failures or silence
        present = {state.me.name, *self.other_candidates}
        missing = [name for name in accepted.voters.names if name not in present]
        names = ", ".join(missing[:_MAX_NAMES_SHOWN]) or "the former members"
        return (
            f"{silence}, and no majority to elect another without {names}. If those nodes are "
            "permanently down, run `elasticctl force` on one node to continue without them"
        )

    def _send_heartbeats(self, now: float) -> None:
        """Sends a heartbeat to every node that may be the leader, or may know the leader."""
        state = self._state
        reads = state.backend_reads.values()
        addresses = [read.announcement.sender.address for read in reads if read.announcement]
        addresses += [stored.leader.address for stored in map(stored_state, reads) if stored]
        if cluster := self._unfinished_run():
            addresses.append(cluster.leader.address)
            if not state.policy.commits_via_backend:
                addresses += self._next_member_addresses(cluster)
                self._publish_state(cluster)
        heartbeat = state.make_heartbeat(now)
        for address in dict.fromkeys(addresses):
            state.send(address, heartbeat)

    def _next_member_addresses(self, cluster: ClusterState) -> list[str]:
        """Returns a few members in rotation, which bounds the traffic of a large job."""
        addresses = [member.peer.address for member in cluster.members]
        cursor = (self._heartbeat_cursor + _HEARTBEAT_FANOUT) % max(1, len(addresses))
        self._heartbeat_cursor = cursor
        return (addresses[cursor:] + addresses)[:_HEARTBEAT_FANOUT]

    def _publish_state(self, cluster: ClusterState) -> None:
        """Writes the state to empty backends, and this agent's address to a store that it hosts."""
        state = self._state
        for index, read in state.backend_reads.items():
            if read.announcement is None:
                should_write = not read.problem
            else:
                stored = read.announcement.cluster_state
                should_write = (
                    index == PRIMARY_BACKEND
                    and state.hosts_endpoint
                    and stored is not None
                    and stored.version == cluster.version
                    and read.announcement.sender != state.me
                )
            if should_write:
                state.write_to_backend(index, state.make_announcement(has_leader=False))

    def _try_create_run(self, now: float) -> None:
        state = self._state
        reads = state.backend_reads.values()
        if self._backend_reachable_since is None or PRIMARY_BACKEND not in state.backend_reads:
            return
        if any(read.problem for read in reads):
            return
        # This node would have accepted an unfinished run, unless that run has other settings.
        other_runs = [run for run in map(stored_state, reads) if run and not run.job.result]
        may_create = state.hosts_endpoint or (
            state.policy.commits_via_backend and not (other_runs and self._is_lease_held())
        )
        if other_runs:
            wait_s = 2 * self._timeout_s  # if that run is alive, its leader rejects this node
        elif state.policy.commits_via_backend:
            wait_s = 0
        else:
            wait_s = DISCOVERY_WAIT_S
        if may_create and self._is_due(self._backend_reachable_since + wait_s, now):
            known_runs = filter(None, [state.accepted_state, state.previous_run_state, *other_runs])
            last_run = max(known_runs, key=lambda run: run.version, default=None)
            self.first_proposal = create_run(state.me, state.settings, last_run)

    def _try_take_over(self, cluster: ClusterState, now: float) -> None:
        state = self._state
        read = state.backend_reads.get(PRIMARY_BACKEND)
        if read is None or read.problem or self._backend_reachable_since is None:
            return
        stored = stored_state(read)
        if stored and not stored.settings.matches(state.settings):
            return
        # A node that has only the name of a voter leaves the first turn to the real voters.
        is_voter = state.me.name in cluster.voters.names and not (
            state.me.failure_domain and cluster.find_namesake(state.me)
        )
        was_leader = cluster.leader.address == state.me.address  # before this agent restarted
        is_leader_gone = self.is_leader_down or cluster.has_leader_left
        if not (was_leader or (is_voter and is_leader_gone)):
            wait_s = self._timeout_s if is_voter else 2 * self._timeout_s
            if self._is_lease_held() or not self._is_due(self.leader_seen_at + wait_s, now):
                return
        if self._campaign_at is None:
            self._campaign_at = now if was_leader else now + self._stagger_s()
        if not self._is_due(self._campaign_at, now):
            return
        cannot_continue = cluster.job.has_started and not cluster.job.may_restart(cluster.settings)
        if cannot_continue and state.me.failure_domain and not state.has_been_in_run:
            # No member has taken over, so the platform has started all pods again. Continuing the
            # run would only report their predecessors as lost, and fail.
            self.first_proposal = create_run(state.me, state.settings, cluster)
        else:
            self._take_leadership(cluster, cluster.version.term + 1)

    def _try_campaign(self, cluster: ClusterState, now: float) -> None:
        state = self._state
        # Votes are counted by name. A node with another member's name does not campaign while the
        # leader may still be alive to reject it.
        is_leader_gone = self.is_leader_down or now > self.leader_seen_at + self._timeout_s
        if cluster.find_namesake(state.me) and not is_leader_gone:
            return
        if self._campaign_at is None:
            self._campaign_at = now + self._stagger_s()
        if not self._is_due(self._campaign_at, now):
            return
        self._postpone_campaign(now)
        voter_sets = cluster.required_voter_sets(state.is_accepted_committed)
        if any(state.me.name in voters.names for voters in voter_sets):
            term = max(state.current_term, self._highest_term_seen) + 1
            self._request_votes(cluster, term, now, is_binding=False)
        present = sorted({state.me.name, *self.other_candidates})
        # If an election can succeed, forcing a quorum would only create a second leader.
        can_elect = all(voters.is_quorum(present) for voters in voter_sets)
        if not (self.first_proposal or can_elect):
            self._try_force_fixed_size(cluster, present, now)

    def _try_force_fixed_size(self, cluster: ClusterState, present: list[str], now: float) -> None:
        """Forces a quorum if a job of fixed size without spares has a full set of nodes present.

        The absent members are then too few to train as a second group.
        """
        settings = self._state.settings
        is_fixed = settings.min_nodes == settings.max_nodes
        has_spares = len(cluster.voters.names) > settings.max_nodes
        if not is_fixed or has_spares or len(present) < settings.max_nodes:
            return
        wait_s = self._timeout_s + present.index(self._state.me.name) * settings.heartbeat_s
        if now > max(self._since, self.leader_seen_at) + wait_s:
            self.force_quorum(tuple(present))

    def _request_votes(
        self, cluster: ClusterState, term: int, now: float, is_binding: bool
    ) -> None:
        state = self._state
        votes = {state.me.name: state.own_vote.is_provisional(now)}
        self._election = election = _Election(cluster.version, term, is_binding, votes)
        if is_binding:
            self._votes_cast += 1
            state.advance_term(term)
        voter_sets = cluster.required_voter_sets(state.is_accepted_committed)
        voter_names = {name for voters in voter_sets for name in voters.names}
        peers = {member.peer.name: member.peer for member in cluster.members}
        # A restarted agent may have a new address.
        peers |= {name: other.peer for name, other in self.other_candidates.items()}
        request = VoteRequest(state.me, cluster.version, term, is_binding)
        for name, peer in peers.items():
            if name in voter_names:
                state.send(peer.address, request)
        self._count_votes(election, now)

    def _count_votes(self, election: _Election, now: float) -> None:
        state = self._state
        cluster = state.accepted_state
        if cluster is None or cluster.version != election.accepted_version:
            return
        if not has_quorum(cluster.required_voter_sets(state.is_accepted_committed), election.votes):
            return
        if election.is_binding:
            self._take_leadership(cluster, election.term)
        elif election.term > state.current_term:
            self._request_votes(cluster, election.term, now, is_binding=True)

    def _take_leadership(self, cluster: ClusterState, term: int) -> None:
        """Proposes the same state in a new term. Like Raft's no-op entry, this commits the rest."""
        state = self._state
        self.first_proposal = replace(
            cluster,
            version=StateVersion(cluster.version.cluster_id, term, cluster.version.index + 1),
            leader=state.me,
            settings=state.settings,
            former_voters=None if state.is_accepted_committed else cluster.former_voters,
        )

    def _is_lease_held(self) -> bool:
        read = self._state.backend_reads[PRIMARY_BACKEND]
        return bool(read.announcement and read.lease_holder == read.announcement.sender.instance)

    def _postpone_campaign(self, now: float) -> None:
        """Delays the next campaign. The delay doubles with each vote, to allow for slow disks."""
        backoff_s = self._state.settings.heartbeat_s * 2.0 ** min(self._votes_cast, 16)
        self._campaign_at = now + min(backoff_s, 2 * self._timeout_s) + self._stagger_s()

    def _stagger_s(self) -> float:
        cluster = self._state.accepted_state
        if cluster is None:
            return 0.0
        successors = [name for name in cluster.voters.names if name != cluster.leader.name]
        name = self._state.me.name
        position = successors.index(name) if name in successors else len(successors)
        return STAGGER_S * min(position, _MAX_STAGGER_STEPS)

    def _is_due(self, due_at: float, now: float) -> bool:
        """Returns whether the time has come. If not, schedules a tick for it."""
        if now < due_at:
            self.next_tick_at = min(self.next_tick_at, due_at)
        return now >= due_at
