"""Loads a snapshot or a checkpoint into the live objects, at any world size."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from elasticd.trainer.checkpoint import errors, snapshot_format
from elasticd.trainer.checkpoint.errors import CheckpointError, CorruptCheckpoint
from elasticd.trainer.checkpoint.load import allocation
from elasticd.trainer.checkpoint.load.resharding import RankMismatchError, SavedObject
from elasticd.trainer.checkpoint.load.saved_state import ChunkSlice, SavedState, slices_covering
from elasticd.trainer.checkpoint.load.sources import LoadSource
from elasticd.trainer.checkpoint.sharding import dtensor_layout
from elasticd.trainer.checkpoint.sharding.tensor_roles import TensorClassifier
from elasticd.trainer.checkpoint.snapshot_format import TensorChunk
from elasticd.trainer.checkpoint.state import leaf_codec, optimizers, tree
from elasticd.trainer.checkpoint.state.reachable import reachable_objects
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects, set_rng_states
from elasticd.trainer.checkpoint.state.wrappers import Interchangeable, PerRank
from elasticd.trainer.torch_private import local_shard

log = logging.getLogger("elasticd")

AllGather = Callable[[Any], list[Any]]


@dataclass
class _ObjectLoadPlan:
    """How to restore one object."""

    name: str
    state: Any = None  # its tensors are still to be filled
    error: str = ""  # why it cannot be restored, and the fix
    copies: list[tuple[ChunkSlice, torch.Tensor]] = field(default_factory=list)
    tied_weights: list[tuple[ChunkSlice, torch.Tensor]] = field(
        default_factory=list
    )  # only compared
    target_ids: set[int] = field(default_factory=set)  # the ids of the live tensors in `copies`
    is_resharded: bool = False
    restored_entries: set[str] = field(default_factory=set)  # the entries that this rank restores
    compared_entries: set[str] = field(
        default_factory=set
    )  # those of the saved ranks that it compared


class LoadPlanner:
    """Making one checks all that this rank will read, and raises `Damaged`. It changes nothing, so
    that the ranks can still agree on another source.

    At another world size each rank checks a share of the saved ranks, so the restore has failed if
    `load` raises on any rank.
    """

    def __init__(
        self, source: LoadSource, state: StatefulObjects, rank: int, world_size: int
    ) -> None:
        self._source, self._saved, self._state = source, SavedState(source), state
        self._rank, self._world_size = rank, world_size
        self._is_resized = world_size != source.world_size
        self._home_rank = (
            rank % source.world_size
        )  # the saved rank whose personal state this one takes
        middle = (rank + 0.5) * source.world_size / world_size - 0.5
        self._nearest_first = sorted(
            range(source.world_size),
            key=lambda saved: (not source.is_local(saved), abs(saved - middle)),
        )
        self._small_state = self._saved.small_state(self._home_rank)
        self._make_marker = functools.cache(dtensor_layout.make_marker)
        self._keep_dtypes = True  # unless the script has converted a model to another dtype
        self._plans = [_ObjectLoadPlan(name) for name in state.objects]
        for plan in self._plans:
            try:
                with torch.no_grad():
                    self._plan_object(plan)
                self._check_samples(plan)
            except CheckpointError as misfit:
                # It is raised in its turn, since an earlier object may have a better explanation.
                plan.error = _message_with_fix(misfit)
        ranges = defaultdict(list)
        for plan in self._plans:
            for excerpt, _ in plan.copies + plan.tied_weights:
                ranges[excerpt.rank].append(excerpt.byte_range)
        for saved, wanted in ranges.items():
            source.verify(saved, wanted)

    def load(self, restore_rng: bool = True, all_gather: AllGather | None = None) -> None:
        """Sets the objects, and with `generators` the global random number generators.

        `gather` is a collective that returns every rank's argument. Pipeline stages need it to
        resume on several ranks of another world size, and it makes all ranks refuse alike.
        """
        if self._is_resized:
            self._sync_errors(all_gather or (lambda value: [value]))
        while self._plans:
            plan = self._plans.pop(0)
            refusal = f"cannot restore {plan.name!r} from {self._source.name}"
            if plan.error:
                raise CheckpointError(f"{refusal}: {plan.error}")
            try:
                self._apply(plan)
            except (CheckpointError, KeyError, ValueError) as error:
                raise CheckpointError(f"{refusal}: {_message_with_fix(error)}") from error
        if restore_rng and self._rank == self._home_rank:  # a new rank must not mirror another's
            set_rng_states(self._small_state["generators"])

    @torch.no_grad()
    def _apply(self, plan: _ObjectLoadPlan) -> None:
        for excerpt, target in plan.copies:
            target.copy_(self._source.tensor(excerpt.rank, excerpt.chunk)[excerpt.box])
        for excerpt, target in plan.tied_weights:
            saved = self._source.tensor(excerpt.rank, excerpt.chunk)[excerpt.box]
            if not leaf_codec.are_equal(saved, target.detach()):
                key = tree.flat_key(excerpt.chunk.path)
                raise CheckpointError(f"{key} is tied to a weight that was saved with other values")
        self._state.set_state(plan.name, plan.state, self._keep_dtypes)
        if optimizer := self._state.optimizers.get(plan.name):
            settings = self._small_state.get("settings", {}).get(plan.name)
            if (
                changes := optimizers.restore_hyperparameters(optimizer, settings)
            ) and self._rank == 0:
                log.warning(
                    "%r continues with its saved hyperparameters: %s. To change them, set them in "
                    "its param_groups after restore()",
                    plan.name,
                    "; ".join(changes[:8]),
                )

    def _plan_object(self, plan: _ObjectLoadPlan) -> None:
        name, state, skeletons = plan.name, self._state, self._small_state["skeleton"]
        if name not in skeletons:
            raise CheckpointError(f"it holds only {', '.join(skeletons)}")
        live = state.get_state(name)
        live_leaves = tree.flatten(live, (name,))
        saved = SavedObject(self._saved, state, name)
        skeleton, holders = self._choose_skeleton(plan, saved, live)
        parameters = state.optimizer_parameters(name) if name in state.optimizers else {}
        registered = self._registered_tensors(name)

        def plan_leaf(path: tree.KeyPath, leaf: Any) -> Any:
            if not tree.is_marker(leaf):
                return leaf_codec.unpack(path, leaf)
            marker, own = tree.TensorMarker.from_leaf(leaf), _as_dense_tensor(live_leaves.get(path))
            is_of_parameter = bool(parameters) and len(path) > 3 and path[1] == "state"
            entry = str(path[2 if is_of_parameter else 1]) if holders or parameters else ""
            rank = holders.get(entry, self._home_rank)
            _, first = next(
                self._saved.iter_chunks(path, marker, rank, self._nearest_first), (0, None)
            )
            if first is None:
                raise CheckpointError(f"it has no data for {tree.flat_key(path)}")
            if isinstance(own, nn.Parameter) and own.dtype != first.torch_dtype:
                self._keep_dtypes = False
            # An optimizer makes its state at its first step, in the image of the parameter.
            parameter = parameters.get(entry) if is_of_parameter else None
            may_overwrite = id(own) in registered or parameter is not None
            if own is not None and may_overwrite and _matches_chunk(own, first):
                target = own
            else:
                target = self._allocate(first, marker, own if parameter is None else parameter)
            self._plan_copies(plan, path, marker, rank, target)
            return target

        plan.state = leaf_codec.with_default_factories(
            tree.map_leaves(skeleton, plan_leaf, (name,)), live
        )
        if (self._is_resized or plan.is_resharded) and Interchangeable not in state.wrappers[name]:
            ranks = self._saved.ranks
            if self._is_resized:
                ranks = ranks[self._rank :: self._world_size]
            saved.check_ranks_match(
                ranks, lambda path: self._is_interchangeable(path, live_leaves.get(path))
            )
            plan.compared_entries = {entry for rank in ranks for entry in saved.saved_entries(rank)}

    def _choose_skeleton(
        self, plan: _ObjectLoadPlan, saved: SavedObject, live: Any
    ) -> tuple[Any, dict[str, int]]:
        """Returns a skeleton, and the saved rank for each entry that is not the home rank's."""
        skeleton: Any = self._small_state["skeleton"][plan.name]
        holders: dict[str, int] = {}
        if self._is_resized:
            is_like_home = (
                saved.split_into_entries(live).keys() == saved.saved_entries(self._home_rank).keys()
            )
            if not is_like_home and saved.has_pipeline_stages():
                skeleton, holders = saved.merge_stages(live, self._home_rank)
            plan.restored_entries = set(saved.split_into_entries(skeleton))
        return skeleton, holders

    def _registered_tensors(self, name: str) -> set[int]:
        """Returns the ids of a module's parameters and buffers, which can be read into in place.

        Any other tensor in its state, such as extra state, may be a copy or belong to others.
        """
        if name not in self._state.modules:
            return set()
        module = self._state.objects[name]
        return {*map(id, module.parameters()), *map(id, module.buffers())}

    def _allocate(
        self, chunk: TensorChunk, marker: tree.TensorMarker, like: torch.Tensor | None
    ) -> torch.Tensor:
        if (
            like is None
            and marker.splits is not None
            and (self._dtensor_allocator or not self._is_resized)
        ):
            return self._dtensor_allocator.allocate(chunk, marker)
        return allocation.allocate(chunk, marker, like)

    def _plan_copies(
        self,
        plan: _ObjectLoadPlan,
        path: tree.KeyPath,
        marker: tree.TensorMarker,
        rank: int,
        target: torch.Tensor,
    ) -> None:
        plan.is_resharded = plan.is_resharded or not self._is_placed_as_saved(path, target, marker)
        local, regions = local_shard(target), dtensor_layout.local_regions(path, target)
        copies = plan.tied_weights if id(target) in plan.target_ids else plan.copies
        plan.target_ids.add(id(target))

        def chunks() -> Iterator[tuple[int, TensorChunk]]:
            return self._saved.iter_chunks(path, marker, rank, self._nearest_first)

        if len(regions) > 1 and marker.group is None and not self._is_resized and marker.splits:
            # Format 1 recorded a strided shard as one box, at the offsets of its first band.
            recorded = (regions[0].offsets, list(local.shape))
            found = (one for one in chunks() if (one[1].offsets, one[1].sizes) == recorded)
            if (match := next(found, None)) is None:
                raise CheckpointError(f"{tree.flat_key(path)} was saved with other placements")
            copies.append((ChunkSlice.from_chunk(*match), local))
            return
        for region in regions:
            part = local if len(regions) == 1 else local[region.local_box]
            for excerpt, box in slices_covering(path, chunks(), region.offsets, region.sizes):
                copies.append((excerpt, part[box]))

    def _is_placed_as_saved(
        self, path: tree.KeyPath, tensor: torch.Tensor, marker: tree.TensorMarker
    ) -> bool:
        if not isinstance(tensor, DTensor) or marker.splits is None:
            return not isinstance(tensor, DTensor) and marker.splits is None
        if marker.group is None:  # format 1 does not say
            return True
        live = self._make_marker(
            tensor.device_mesh, dtensor_layout.shard_specs(path, tensor), marker.is_per_rank
        )
        return all(
            getattr(live, name) == getattr(marker, name)
            for name in ("group", "splits", "mesh_shape")
        )

    def _check_samples(self, plan: _ObjectLoadPlan) -> None:
        """Checks that the ranks whose shared tensors this one combines had equal replicas."""
        ranks = {self._home_rank, *(excerpt.rank for excerpt, _ in plan.copies)}
        samples: dict[tree.KeyPath, list[ChunkSlice]] = defaultdict(list)
        for rank in ranks:
            for path, chunks in self._saved.chunks_by_path(rank).items():
                if path[:2] == (snapshot_format.SAMPLE_PREFIX, plan.name):
                    samples[path].append(ChunkSlice.from_chunk(rank, chunks[0]))
        for excerpts in samples.values():
            if (
                len(excerpts) > 1
                and len({leaf_codec.tensor_digest(self._saved.read(e)) for e in excerpts}) > 1
            ):
                error = errors.ReplicaMismatchError(plan.name)
                if PerRank in self._state.wrappers[plan.name]:  # fixed since: try an older step
                    raise CorruptCheckpoint(f"the replicas of {plan.name!r} differed between ranks")
                raise error

    def _sync_errors(self, gather: AllGather) -> None:
        """Takes on what other ranks found, and fails objects with entries that no rank takes."""
        own = {
            plan.name: (plan.error, sorted(plan.compared_entries - plan.restored_entries))
            for plan in self._plans
        }
        reports = gather(own)
        untaken = sorted({(n, e) for report in reports for n in report for e in report[n][1]})
        taken = {(plan.name, entry) for plan in self._plans for entry in plan.restored_entries}
        is_taken_by_rank = gather([entry in taken for entry in untaken]) if untaken else []
        problems: dict[str, str] = {}
        for report in reports:
            problems = {
                name: problem for name, (problem, _) in report.items() if problem
            } | problems
        for (name, entry), *is_taken in zip(untaken, *is_taken_by_rank, strict=True):
            if not any(is_taken):
                problems.setdefault(
                    name, _message_with_fix(CheckpointError(f"the model lacks {entry}"))
                )
        for plan in self._plans:
            plan.error = problems.get(plan.name, "")

    def _is_interchangeable(self, path: tree.KeyPath, live: Any) -> bool:
        return (
            _as_dense_tensor(live) is not None
            and self._classifier.classify(path, live).is_interchangeable
        )

    @functools.cached_property
    def _classifier(self) -> TensorClassifier:
        return TensorClassifier(self._state)

    @functools.cached_property
    def _dtensor_allocator(self) -> allocation.DTensorAllocator:
        found = reachable_objects(self._state.objects.values())
        found += [p for one in found if isinstance(one, nn.Module) for p in one.parameters()]
        for name in self._state.objects:
            found += tree.flatten(self._state.get_state(name)).values()
        return allocation.DTensorAllocator(one for one in found if isinstance(one, DTensor))


def _message_with_fix(error: Exception) -> str:
    if isinstance(error, RankMismatchError | errors.ReplicaMismatchError):
        return str(error)
    cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
    return f"{cause}. Undo the change, or use another directory"


def _as_dense_tensor(value: Any) -> torch.Tensor | None:
    """Returns a live value if it is a tensor whose placement a restored one can copy."""
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return None
    return value if value.layout == torch.strided and not value.is_quantized else None


def _matches_chunk(tensor: torch.Tensor, chunk: TensorChunk) -> bool:
    return (list(tensor.shape), tensor.dtype) == (chunk.shape, chunk.torch_dtype)
