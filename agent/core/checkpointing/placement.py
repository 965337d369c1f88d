"""Which node keeps a copy of which node's snapshots."""

from collections.abc import Collection

from elasticd.agent.core.model.cluster_state import ClusterState, Peer

_MAX_STRIDE = 16


def choose_replica_peer(record: ClusterState, name: str, leavers: Collection[str]) -> Peer | None:
    """The next in a ring of the active nodes, on another host if it can be. Else a spare."""
    present = [member for member in record.members if not member.lost_reason]
    ring = sorted(
        (m for m in present if m.active or m.peer.name == name), key=lambda m: m.node_rank or 0
    )
    names = [member.peer.name for member in ring]
    if name not in names:
        return None
    hosts = [member.peer.host for member in ring]
    # One stride for all gives each node one other's snapshots to keep.
    stride = max(
        range(1, min(len(ring), _MAX_STRIDE)),
        key=lambda stride: sum(map(str.__ne__, hosts, hosts[stride:] + hosts[:stride])),
        default=0,
    )
    first = (names.index(name) + stride) % len(ring)
    for member in (*ring[first:], *ring[:first], *present):
        if not (member.peer.name == name or member.peer.name in leavers or member.quarantine):
            return member.peer
    return None
