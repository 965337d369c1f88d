from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from elasticd.agent.core.model.snapshots import (
    SnapshotKey,
    SnapshotReport,
)


class SnapshotInventory:
    """Which nodes have which parts."""

    def __init__(self, stocks: Mapping[str, SnapshotReport]) -> None:
        self.holders: dict[SnapshotKey, dict[str, tuple[int, ...]]] = defaultdict(dict)
        self.owners: dict[SnapshotKey, dict[str, tuple[int, ...]]] = defaultdict(dict)
        self.due_for_save: set[SnapshotKey] = set()
        for name, stock in stocks.items():
            for held in stock.held:
                self.holders[held.key][name] = held.ranks
                if held.own_ranks:
                    self.owners[held.key][name] = held.own_ranks
                if held.is_due_for_save:
                    self.due_for_save.add(held.key)

    def choose_writers(
        self, key: SnapshotKey
    ) -> tuple[set[str], tuple[tuple[str, tuple[int, ...]], ...]]:
        """Returns the nodes that are to write a snapshot, and the replicas that each must write."""
        homes = self.owners.get(key, {})
        taken = {rank for ranks in homes.values() for rank in ranks}
        stand_ins = {}
        for name, ranks in self.holders[key].items():
            if replicas := tuple(rank for rank in ranks if rank not in taken):
                stand_ins[name] = replicas
                taken.update(replicas)
        return {*homes, *stand_ins}, tuple(stand_ins.items())

    def count_copies(self, key: SnapshotKey, excluding: Collection[str] = ()) -> int:
        """Of the part that has the fewest."""
        holders = self.holders.get(key, {})
        counts = Counter(
            rank for name in holders if name not in excluding for rank in holders[name]
        )
        return min(counts.values()) if len(counts) == key.world_size else 0
