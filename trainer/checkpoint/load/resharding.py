"""Adapts one object's saved state to another world size or sharding.

The result is exact only if the saved ranks agree wherever they hold the same entry. An entry is a
key of a module, a parameter of an optimizer, or the entire state of any other object. Pipeline
stages hold different entries, and each new rank collects the entries that it needs.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.load.saved_state import ChunkSlice, SavedState, slices_covering
from elasticd.trainer.checkpoint.snapshot_format import TensorChunk
from elasticd.trainer.checkpoint.state import leaf_codec, optimizers, tree
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects

Leaves = dict[tree.KeyPath, Any]

COMMON_ENTRY = ""  # holds everything that belongs to no module key or optimizer parameter
_PARAMETER_LISTS = ("params", "param_names")


class RankMismatchError(CheckpointError):
    """An entry differed between the saved ranks, so it cannot be restored on other ranks."""

    def __init__(self, path: tree.KeyPath, first: int, second: int, world_size: int) -> None:
        super().__init__(
            f"{tree.flat_key(path)} differed between ranks {first} and {second}, so it can be "
            f"restored only at a world size of {world_size} with the same sharding. Run at that "
            f"size, or wrap {path[0]!r} in elasticd.trainer.Interchangeable if any rank's copy is "
            "acceptable. For a position in the data, use ElasticSampler"
        )


class SavedObject:
    """One object of the state, as all the saved ranks had it."""

    def __init__(self, saved: SavedState, state: StatefulObjects, name: str) -> None:
        self._saved = saved
        self._name = name
        self._module = state.modules.get(name)
        self._is_optimizer = name in state.optimizers
        self.saved_entries = functools.cache(self._saved_entries)
        self.first_rank_with = functools.cache(self._first_rank_with)

    def check_ranks_match(
        self, ranks: Iterable[int], is_interchangeable: Callable[[tree.KeyPath], bool]
    ) -> None:
        """Raises `RankMismatchError` if an entry of `ranks` differs from its first saved copy."""
        for rank in ranks:
            for entry, leaves in self.saved_entries(rank).items():
                first = self.first_rank_with(entry)
                if first is None or first == rank:
                    continue
                expected = self.saved_entries(first)[entry]
                for path in {**expected, **leaves}:
                    matches = (
                        path in leaves
                        and path in expected
                        and self._leaves_match(path, first, expected[path], rank, leaves[path])
                    )
                    if not matches and not is_interchangeable(path):
                        raise RankMismatchError(path, first, rank, len(self._saved.ranks))

    def has_pipeline_stages(self) -> bool:
        keys = self.saved_entries(0).keys()
        return any(self.saved_entries(rank).keys() != keys for rank in self._saved.ranks)

    def merge_stages(self, live: Any, home_rank: int) -> tuple[Any, dict[str, int]]:
        """Returns a skeleton with the entries of `live`, and the rank that each one comes from."""
        if self._module:
            source_ranks = self._first_ranks_with([*live, *self._module.buffer_owners()])
            merged = {key: self._skeleton(rank)[key] for key, rank in source_ranks.items()}
            return merged, source_ranks
        source_ranks = self._first_ranks_with(
            name for group in live["param_groups"] for name in group["params"]
        )
        skeleton = self._skeleton(home_rank)
        if len(skeleton["param_groups"]) != len(live["param_groups"]):
            raise CheckpointError("the optimizer was saved with another number of parameter groups")
        groups = []
        for index, live_group in enumerate(live["param_groups"]):
            for name in live_group["params"]:
                if (
                    name not in source_ranks
                    or self._param_group_index(source_ranks[name], name) != index
                ):
                    raise CheckpointError(f"parameter group {index} was saved without {name}")
            lists = {key: live_group[key] for key in _PARAMETER_LISTS if key in live_group}
            groups.append(skeleton["param_groups"][index] | lists)
        states = {
            name: self._skeleton(rank)["state"].get(name) for name, rank in source_ranks.items()
        }
        states = {name: state for name, state in states.items() if state is not None}
        return skeleton | {"state": states, "param_groups": groups}, source_ranks

    def split_into_entries(self, state: Any) -> dict[str, Leaves]:
        """Groups the leaves of a state dict or a skeleton by entry."""
        name = self._name
        if self._module:
            return {key: tree.flatten(value, (name, key)) for key, value in state.items()}
        if not (self._is_optimizer and optimizers.is_standard_state(state)):
            return {COMMON_ENTRY: tree.flatten(state, (name,))}
        entries: dict[str, Leaves] = defaultdict(dict)
        for index, group in enumerate(state["param_groups"]):
            for parameter in group["params"]:
                # This extra leaf makes the ranks compare the parameter's group too.
                entries[parameter][name, "group", parameter] = index
        for path, leaf in tree.flatten(state, (name,)).items():
            if not (path[1] == "param_groups" and path[-1] in _PARAMETER_LISTS):
                is_of_parameter = path[1] == "state" and path[2] in entries
                entries[str(path[2]) if is_of_parameter else COMMON_ENTRY][path] = leaf
        return dict(entries)

    def _skeleton(self, rank: int) -> Any:
        return self._saved.skeleton(rank)[self._name]

    def _saved_entries(self, rank: int) -> dict[str, Leaves]:
        is_saved = self._name in self._saved.skeleton(rank)
        return self.split_into_entries(self._skeleton(rank)) if is_saved else {}

    def _first_rank_with(self, entry: str) -> int | None:
        return next((rank for rank in self._saved.ranks if entry in self.saved_entries(rank)), None)

    def _first_ranks_with(self, entries: Iterable[str]) -> dict[str, int]:
        return {
            entry: rank for entry in entries if (rank := self.first_rank_with(entry)) is not None
        }

    def _param_group_index(self, rank: int, parameter: str) -> int:
        return int(self.saved_entries(rank)[parameter][self._name, "group", parameter])

    def _leaves_match(
        self, path: tree.KeyPath, first: int, expected: Any, rank: int, leaf: Any
    ) -> bool:
        if not (tree.is_marker(expected) and tree.is_marker(leaf)):
            return leaf_codec.are_equal(
                leaf_codec.unpack(path, expected), leaf_codec.unpack(path, leaf)
            )
        marker = tree.TensorMarker.from_leaf(expected)
        for chunk in self._saved.chunks_by_path(rank).get(path, ()):
            is_per_rank = chunk.is_per_rank or marker.is_per_rank
            is_same_copy = chunk.group == marker.group and not is_per_rank
            if is_same_copy or chunk.interchangeable:
                continue
            if not self._chunk_matches(ChunkSlice.from_chunk(rank, chunk), first, marker):
                return False
        return True

    def _chunk_matches(self, own: ChunkSlice, first: int, marker: tree.TensorMarker) -> bool:
        """Returns whether a chunk equals the same box of the copy that rank `first` had."""
        saved = self._saved
        chunk = own.chunk

        def chunks() -> Iterable[tuple[int, TensorChunk]]:
            return saved.iter_chunks(chunk.path, marker, first, saved.ranks)

        _, other = next(iter(chunks()), (first, None))
        if other is None or (other.shape, other.dtype) != (chunk.shape, chunk.dtype):
            return False
        data = saved.read(own)
        return all(
            leaf_codec.are_equal(saved.read(chunk_slice), data[box])
            for chunk_slice, box in slices_covering(
                chunk.path, chunks(), chunk.offsets, chunk.sizes
            )
        )
