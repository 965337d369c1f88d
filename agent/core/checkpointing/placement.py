"""Chooses the peer that holds the replicas of a node's snapshots."""

from collections.abc import Collection

from elasticd.agent.core.model.cluster_state import ClusterState, Peer

_MAX_STRIDE = 16


def choose_replica_peer(
    cluster: ClusterState, name: str, leaving_nodes: Collection[str]
) -> Peer | None:
    """Returns a later node in the ring of active nodes, on another host if possible.

    If no active node is eligible, returns a spare.
    """
    present = [member for member in cluster.members if not member.lost_reason]
    ring = [member for member in present if member.active or member.peer.name == name]
    ring.sort(key=lambda member: member.node_rank or 0)
    names = [member.peer.name for member in ring]
    if name not in names:
        return None
    stride = _best_stride([member.peer.host for member in ring])
    first = (names.index(name) + stride) % len(ring)
    for member in (*ring[first:], *ring[:first], *present):
        if not (member.peer.name == name or member.peer.name in leaving_nodes or member.quarantine):
            return member.peer
    return None


def _best_stride(hosts: list[str]) -> int:
    """Returns the distance around the ring that puts the most replicas on another host.

    All nodes use the same distance, so each holds the replicas of exactly one other node.
    """

    def count_pairs_on_different_hosts(stride: int) -> int:
        return sum(map(str.__ne__, hosts, hosts[stride:] + hosts[:stride]))

    strides = range(1, min(len(hosts), _MAX_STRIDE))
    return max(strides, key=count_pairs_on_different_hosts, default=0)
