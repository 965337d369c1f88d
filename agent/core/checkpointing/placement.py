"""Chooses the peer that holds the replicas of a node's snapshots."""

from collections import defaultdict
from collections.abc import Collection

from elasticd.agent.core.model.cluster_state import ClusterMember, ClusterState, Peer


def choose_replica_peer(
    cluster: ClusterState, name: str, leaving_nodes: Collection[str]
) -> Peer | None:
    """Returns a later node in the ring of active nodes, on another machine if possible.

    The nodes of one machine are next to each other in the ring, and every node skips as many as
    the largest machine has. Each node thus holds the replicas of exactly one other. If the node at
    that distance is not eligible, returns a later one or a spare.
    """
    present = [member for member in cluster.members if not member.lost_reason]
    by_machine: dict[str, list[ClusterMember]] = defaultdict(list)
    for member in sorted(present, key=lambda member: member.node_rank or 0):
        if member.active or member.peer.name == name:
            by_machine[_machine_of(member)].append(member)
    ring = [member for members in by_machine.values() for member in members]
    names = [member.peer.name for member in ring]
    if name not in names:
        return None
    position = names.index(name)
    stride = max(map(len, by_machine.values())) if len(by_machine) > 1 else 1
    first = (position + stride) % len(ring)
    eligible = [
        member
        for member in (*ring[first:], *ring[:first], *present)
        if not (member.peer.name == name or member.peer.name in leaving_nodes or member.quarantine)
    ]
    if ring[first] not in eligible:
        eligible.sort(key=lambda member: _machine_of(member) == _machine_of(ring[position]))
    return eligible[0].peer if eligible else None


def _machine_of(member: ClusterMember) -> str:
    """Pods on one machine have different addresses, so only a failure domain identifies it."""
    return member.peer.failure_domain or member.peer.host
