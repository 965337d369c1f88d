"""Tracks which nodes hold which shards of which snapshots."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from elasticd.agent.core.model.snapshots import HeldSnapshot, SnapshotKey, SubstituteWriters

_RanksByNode = dict[str, tuple[int, ...]]


class SnapshotInventory:
    """The snapshots of the job. The leader plans with one, and a restore chooses from one."""

    def __init__(self, held_by_node: Mapping[str, Iterable[HeldSnapshot]]) -> None:
        # `holders` lists every copy of a shard. `owners` leaves out the replicas.
        self.holders: dict[SnapshotKey, _RanksByNode] = defaultdict(dict)
        self.owners: dict[SnapshotKey, _RanksByNode] = defaultdict(dict)
        self.due_for_save: set[SnapshotKey] = set()
        for node, snapshots in held_by_node.items():
            for held in snapshots:
                self.holders[held.key][node] = held.ranks
                if held.own_ranks:
                    self.owners[held.key][node] = held.own_ranks
                if held.is_due_for_save:
                    self.due_for_save.add(held.key)

    def complete_snapshots(self) -> dict[SnapshotKey, int]:
        """Returns the number of copies of each complete snapshot, oldest snapshot first."""
        counts = {key: self.count_copies(key) for key in sorted(self.holders)}
        return {key: count for key, count in counts.items() if count}

    def count_copies(self, key: SnapshotKey, excluding: Collection[str] = ()) -> int:
        """Counts the copies of the shard that has the fewest, ignoring the nodes in `excluding`."""
        copies_by_rank: Counter[int] = Counter()
        for node, ranks in self.holders.get(key, {}).items():
            if node not in excluding:
                copies_by_rank.update(ranks)
        return min(copies_by_rank.values()) if len(copies_by_rank) == key.world_size else 0

    def choose_writers(self, key: SnapshotKey) -> tuple[set[str], SubstituteWriters]:
        """Returns all nodes that are to write a snapshot, and those that must write replicas."""
        owners = self.owners.get(key, {})
        assigned = {rank for ranks in owners.values() for rank in ranks}
        substitutes = {}
        for node, ranks in self.holders[key].items():
            if replicas := tuple(rank for rank in ranks if rank not in assigned):
                substitutes[node] = replicas
                assigned.update(replicas)
        return {*owners, *substitutes}, tuple(substitutes.items())
