"""Fits one object's saved state to other ranks than those that saved it.

That is exact only if the saved ranks agree wherever they hold the same entry. An entry is a key of
a module, a parameter of an optimizer, or the whole state of any other object. Pipeline stages hold
different entries, and a new rank collects those that it needs.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from elasticd.trainer.checkpoint import optimizers, tree, values
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.saved import Excerpt, Saved, cover
from elasticd.trainer.checkpoint.snapshot import Chunk
from elasticd.trainer.checkpoint.stateful import State

Leaves = dict[tree.Path, Any]

COMMON = ""  # the entry for all that belongs to no key or parameter
_PARAMETER_LISTS = ("params", "param_names")


class RanksDiffer(CheckpointError):
    def __init__(self, path: tree.Path, first: int, second: int, world_size: int) -> None:
        super().__init__(
            f"{tree.key_of(path)} differed between ranks {first} and {second}, so it can fit only "
            f"a world size of {world_size} with the same sharding. Run at that size, or wrap "
            f"{path[0]!r} in elasticd.trainer.Interchangeable if any rank's copy will do. For a "
            "position in the data, use ElasticSampler"
        )


class SavedObject:
    def __init__(self, saved: Saved, state: State, name: str) -> None:
        self._saved = saved
        self._name = name
        self._module = state.modules.get(name)
        self._is_optimizer = name in state.optimizers
        self.entries = functools.cache(self._entries)
        self.first_holder = functools.cache(self._first_holder)

    def check_agreement(
        self, ranks: Iterable[int], is_interchangeable: Callable[[tree.Path], bool]
    ) -> None:
        """Compares the entries of `ranks` with those of the first rank that has each."""
        for rank in ranks:
            for entry, leaves in self.entries(rank).items():
                first = self.first_holder(entry)
                if first is None or first == rank:
                    continue
                expected = self.entries(first)[entry]
                for path in {**expected, **leaves}:
                    is_in_both = path in leaves and path in expected
                    if is_in_both and self._agree(path, first, expected[path], rank, leaves[path]):
                        continue
                    if not is_interchangeable(path):
                        raise RanksDiffer(path, first, rank, len(self._saved.ranks))

    def has_stages(self) -> bool:
        keys = self.entries(0).keys()
        return any(self.entries(rank).keys() != keys for rank in self._saved.ranks)

    def collect(self, live: Any, home: int) -> tuple[Any, dict[str, int]]:
        """Returns a skeleton with the entries of `live`, and the rank that each one comes from."""
        if self._module:
            holders = self._holders([*live, *self._module.buffer_owners()])
            return {key: self._skeleton(rank)[key] for key, rank in holders.items()}, holders
        holders = self._holders(name for group in live["param_groups"] for name in group["params"])
        skeleton = self._skeleton(home)
        if len(skeleton["param_groups"]) != len(live["param_groups"]):
            raise CheckpointError("it was saved with another number of parameter groups")
        groups = []
        for index, own in enumerate(live["param_groups"]):
            for name in own["params"]:
                if name not in holders or self._group_of(holders[name], name) != index:
                    raise CheckpointError(f"parameter group {index} was saved without {name}")
            lists = {key: own[key] for key in _PARAMETER_LISTS if key in own}
            groups.append(skeleton["param_groups"][index] | lists)
        states = {name: self._skeleton(rank)["state"].get(name) for name, rank in holders.items()}
        states = {name: state for name, state in states.items() if state is not None}
        return skeleton | {"state": states, "param_groups": groups}, holders

    def entries_of(self, state: Any) -> dict[str, Leaves]:
        name = self._name
        if self._module:
            return {key: tree.leaves(value, (name, key)) for key, value in state.items()}
        if not (self._is_optimizer and optimizers.is_standard(state)):
            return {COMMON: tree.leaves(state, (name,))}
        entries: dict[str, Leaves] = defaultdict(dict)
        for index, group in enumerate(state["param_groups"]):
            for parameter in group["params"]:
                entries[parameter][name, "group", parameter] = index
        for path, leaf in tree.leaves(state, (name,)).items():
            if not (path[1] == "param_groups" and path[-1] in _PARAMETER_LISTS):
                is_of_parameter = path[1] == "state" and path[2] in entries
                entries[str(path[2]) if is_of_parameter else COMMON][path] = leaf
        return dict(entries)

    def _skeleton(self, rank: int) -> Any:
        return self._saved.skeleton(rank)[self._name]

    def _entries(self, rank: int) -> dict[str, Leaves]:
        is_saved = self._name in self._saved.skeleton(rank)
        return self.entries_of(self._skeleton(rank)) if is_saved else {}

    def _first_holder(self, entry: str) -> int | None:
        return next((rank for rank in self._saved.ranks if entry in self.entries(rank)), None)

    def _holders(self, entries: Iterable[str]) -> dict[str, int]:
        return {entry: rank for entry in entries if (rank := self.first_holder(entry)) is not None}

    def _group_of(self, rank: int, parameter: str) -> int:
        return int(self.entries(rank)[parameter][self._name, "group", parameter])

    def _agree(self, path: tree.Path, first: int, expected: Any, rank: int, leaf: Any) -> bool:
        if not (tree.is_marker(expected) and tree.is_marker(leaf)):
            return values.are_equal(values.unpack(path, expected), values.unpack(path, leaf))
        marker = tree.Marker.from_leaf(expected)
        for chunk in self._saved.chunks_of(rank).get(path, ()):
            is_same_copy = chunk.group == marker.group and not (chunk.personal or marker.personal)
            if is_same_copy or chunk.interchangeable:
                continue
            if not self._matches(Excerpt.whole(rank, chunk), first, marker):
                return False
        return True

    def _matches(self, own: Excerpt, first: int, marker: tree.Marker) -> bool:
        """Returns whether a chunk equals the same box of the copy that rank `first` had."""
        saved, chunk = self._saved, own.chunk

        def chunks() -> Iterable[tuple[int, Chunk]]:
            return saved.chunks(chunk.path, marker, first, saved.ranks)

        _, other = next(iter(chunks()), (first, None))
        if other is None or (other.shape, other.dtype) != (chunk.shape, chunk.dtype):
            return False
        data = saved.read(own)
        return all(
            values.are_equal(saved.read(excerpt), data[box])
            for excerpt, box in cover(chunk.path, chunks(), chunk.offsets, chunk.sizes)
        )
