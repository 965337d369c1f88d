"""Chooses the few members that vote, so that one fault does not take their majority.

No rack or machine gets more than its share of the voters. Neighbours tend to fail together even if
no rack is given, so the voters are also spread evenly over the nodes' names and over their ranks.
The voters' majority then stands for the majority of the nodes in most partitions too.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

from elasticd.agent.core.checkpointing.placement import machine_of, natural_order
from elasticd.agent.core.controller.node_tracker import NodeTracker
from elasticd.agent.core.model.cluster_state import ClusterMember, ClusterState, Peer, VoterSet


class VoterFitness(IntEnum):
    FIT = 0
    UNKNOWN = 1  # a new leader has not heard from the node yet
    UNFIT = 2  # the node is silent, has exited or is leaving


def fitness_of(peer: Peer, tracker: NodeTracker, timeout_s: float, now: float) -> VoterFitness:
    node = tracker.get(peer)
    if node is None or node.exit_reason or now - node.last_heartbeat_at > timeout_s / 2:
        return VoterFitness.UNFIT
    if node.report is None:
        return VoterFitness.UNKNOWN
    return VoterFitness.UNFIT if node.report.leave_reason else VoterFitness.FIT


def choose_voters(
    before: ClusterState,
    after: ClusterState,
    limit: int,
    fitness: Callable[[Peer], VoterFitness],
    is_review: bool = False,
) -> VoterSet:
    """Returns the voters for `after`, which is the next state or `before` itself.

    The leader always votes while it is a member. A node becomes a voter only if it is fit, since
    the change cannot be committed without a majority of the new voters. Fit voters are moved only
    if the members change, or in a periodic review.
    """
    leader, old = after.leader.name, before.voters
    has_new_members = after.members is not before.members and after.members != before.members
    may_move_voters = has_new_members or is_review
    if not may_move_voters and old.tie_breaker == leader and len(old.names) == limit:
        members = [after.members_by_name.get(name) for name in old.names]
        if all(member and fitness(member.peer) is VoterFitness.FIT for member in members):
            return old
    present = [member for member in after.members if not member.lost_reason]
    if not present:
        return old
    fitnesses = {member.peer.name: fitness(member.peer) for member in present}
    voters = {name for name in (*old.names, leader) if name in fitnesses}
    fit_nodes = {name for name, value in fitnesses.items() if value is VoterFitness.FIT}
    if len(voters) > limit:  # as in a state of release 0.1.0, in which all members vote
        voters = {*sorted((voters & fit_nodes) - {leader})[: limit - 1], *voters & {leader}}
    if len(present) <= limit:
        voters |= fit_nodes
    elif fit_nodes - voters:
        # After a loss, more nodes may be dead than the leader knows, so fit voters are not moved.
        has_loss = len(present) < sum(not member.lost_reason for member in before.members)
        spread = _VoterSpread(present, fitnesses, limit, voters)
        spread.fill_vacancies()
        spread.replace_voters(leader, moves_fit_voters=may_move_voters and not has_loss)
        # A vacancy stays open until the best node for it has been heard from.
        voters = spread.voters & (voters | fit_nodes)
    names = tuple(name for name in fitnesses if name in voters)
    # An empty set could never commit, whereas nodes that are not fit may still answer.
    return VoterSet(names or tuple(sorted(fitnesses, key=fitnesses.__getitem__)[:limit]), leader)


class _VoterSpread:
    """Improves a set of voters one node at a time.

    Each node is in four groups. By falling importance, they are its rack, its machine, and one of
    `limit` equal ranges of names and of ranks. Each group has a quota of voters.
    """

    def __init__(
        self,
        members: Sequence[ClusterMember],
        fitnesses: dict[str, VoterFitness],
        limit: int,
        voters: Iterable[str],
    ) -> None:
        self.voters = set(voters)
        self._fitnesses = fitnesses
        self._limit = limit
        self._groups: dict[str, list[tuple[str, object]]] = {
            m.peer.name: [("rack", m.peer.rack), ("machine", machine_of(m.peer))] for m in members
        }
        sizes = Counter(group for groups in self._groups.values() for group in groups)
        self._quotas = {group: _quota(size, len(members), limit) for group, size in sizes.items()}
        # A voter near the middle of its ranges stays in them longest while nodes come and go.
        self._off_middle = dict.fromkeys(self._groups, 0.0)
        orders = {
            "names": sorted(members, key=lambda member: natural_order(member.peer)),
            "ranks": sorted(members, key=_expected_node_rank),
        }
        for kind, order in orders.items():
            for index, member in enumerate(order):
                number, offset = divmod((index + 0.5) * limit / len(order), 1)
                self._groups[member.peer.name].append((kind, number))
                self._off_middle[member.peer.name] += abs(offset - 0.5)
                self._quotas[kind, number] = 1

    def fill_vacancies(self) -> None:
        while len(self.voters) < self._limit:
            best = self._best_newcomer(self._full_groups(self.voters), VoterFitness.UNKNOWN)
            if best is None:
                return
            self.voters.add(best)

    def replace_voters(self, leader: str, moves_fit_voters: bool) -> None:
        """Replaces unfit voters, and voters that exceed a quota if another node would not."""
        while any(self._replace(name, moves_fit_voters) for name in sorted(self.voters - {leader})):
            pass  # each replacement is an improvement, so this ends

    def _replace(self, name: str, moves_fit_voters: bool) -> bool:
        full = self._full_groups(self.voters - {name})
        excess = self._excess(name, full)
        is_unfit = self._fitnesses[name] is VoterFitness.UNFIT
        if not (is_unfit or (moves_fit_voters and any(excess))):
            return False
        best = self._best_newcomer(full, VoterFitness.FIT)
        if best is None or not (is_unfit or self._excess(best, full) < excess):
            return False
        self.voters ^= {name, best}
        return True

    def _best_newcomer(self, full: set[tuple[str, object]], worst: VoterFitness) -> str | None:
        fitnesses = self._fitnesses
        return min(
            (name for name in fitnesses if fitnesses[name] <= worst and name not in self.voters),
            key=lambda name: (self._excess(name, full), fitnesses[name], self._off_middle[name]),
            default=None,
        )

    def _full_groups(self, voters: set[str]) -> set[tuple[str, object]]:
        counts = Counter(group for name in voters for group in self._groups[name])
        return {group for group, count in counts.items() if count >= self._quotas[group]}

    def _excess(self, name: str, full: set[tuple[str, object]]) -> list[bool]:
        return [group in full for group in self._groups[name]]


def _quota(group_size: int, node_count: int, limit: int) -> int:
    """Returns a group's share of the voters. A minority of the nodes gets a minority of them."""
    share = math.ceil(limit * group_size / node_count)
    return min(share, limit // 2) if 2 * group_size < node_count else share


def _expected_node_rank(member: ClusterMember) -> float:
    """Nodes that have no rank and request none get their ranks in the order of the members."""
    ranks = (member.node_rank, member.peer.requested_node_rank)
    return next((rank for rank in ranks if rank is not None), math.inf)
