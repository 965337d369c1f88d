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

from elasticd.trainer.checkpoint import allocation, optimizers, shards, snapshot, tree, values
from elasticd.trainer.checkpoint.errors import CheckpointError, Damaged
from elasticd.trainer.checkpoint.members import members
from elasticd.trainer.checkpoint.options import Interchangeable, PerRank
from elasticd.trainer.checkpoint.resizing import RanksDiffer, SavedObject
from elasticd.trainer.checkpoint.roles import Roles
from elasticd.trainer.checkpoint.saved import Excerpt, Saved, cover
from elasticd.trainer.checkpoint.snapshot import Chunk
from elasticd.trainer.checkpoint.sources import Source
from elasticd.trainer.checkpoint.stateful import State, set_generators
from elasticd.trainer.torch_private import local_shard

log = logging.getLogger("elasticd")

Gather = Callable[[Any], list[Any]]


@dataclass
class _Plan:
    """How to restore one object."""

    name: str
    state: Any = None  # its tensors are still to be filled
    problem: str = ""  # why it cannot be restored, and the fix
    copies: list[tuple[Excerpt, torch.Tensor]] = field(default_factory=list)
    tied: list[tuple[Excerpt, torch.Tensor]] = field(default_factory=list)  # only compared
    filled: set[int] = field(default_factory=set)  # the ids of the live tensors in `copies`
    is_resharded: bool = False
    taken: set[str] = field(default_factory=set)  # the entries that this rank restores
    seen: set[str] = field(default_factory=set)  # those of the saved ranks that it compared


class Reader:
    """Making one checks all that this rank will read, and raises `Damaged`. It changes nothing, so
    that the ranks can still agree on another source.

    At another world size each rank checks a share of the saved ranks, so the restore has failed if
    `load` raises on any rank.
    """

    def __init__(self, source: Source, state: State, rank: int, world_size: int) -> None:
        self._source, self._saved, self._state = source, Saved(source), state
        self._rank, self._world_size = rank, world_size
        self._is_resized = world_size != source.world_size
        self._home = rank % source.world_size  # the saved rank whose personal state this one takes
        middle = (rank + 0.5) * source.world_size / world_size - 0.5
        self._nearest_first = sorted(
            range(source.world_size),
            key=lambda saved: (not source.is_near(saved), abs(saved - middle)),
        )
        self._small = self._saved.small_state(self._home)
        self._marker_of = functools.cache(shards.marker_of)
        self._keep_dtypes = True  # unless the script has converted a model to another dtype
        self._plans = [_Plan(name) for name in state.objects]
        for plan in self._plans:
            try:
                with torch.no_grad():
                    self._fill_in(plan)
                self._check_samples(plan)
            except CheckpointError as misfit:
                # It is raised in its turn, since an earlier object may have a better explanation.
                plan.problem = _with_fix(misfit)
        ranges = defaultdict(list)
        for plan in self._plans:
            for excerpt, _ in plan.copies + plan.tied:
                ranges[excerpt.rank].append(excerpt.byte_range)
        for saved, wanted in ranges.items():
            source.check(saved, wanted)

    def load(self, generators: bool = True, gather: Gather | None = None) -> None:
        """Sets the objects, and with `generators` the global random number generators.

        `gather` is a collective that returns every rank's argument. Pipeline stages need it to
        resume on several ranks of another world size, and it makes all ranks refuse alike.
        """
        if self._is_resized:
            self._agree_on_problems(gather or (lambda value: [value]))
        while self._plans:
            plan = self._plans.pop(0)
            refusal = f"cannot restore {plan.name!r} from {self._source.name}"
            if plan.problem:
                raise CheckpointError(f"{refusal}: {plan.problem}")
            try:
                self._apply(plan)
            except (CheckpointError, KeyError, ValueError) as error:
                raise CheckpointError(f"{refusal}: {_with_fix(error)}") from error
        if generators and self._rank == self._home:  # a new rank must not mirror another's
            set_generators(self._small["generators"])

    @torch.no_grad()
    def _apply(self, plan: _Plan) -> None:
        for excerpt, target in plan.copies:
            target.copy_(self._source.tensor(excerpt.rank, excerpt.chunk)[excerpt.box])
        for excerpt, target in plan.tied:
            saved = self._source.tensor(excerpt.rank, excerpt.chunk)[excerpt.box]
            if not values.are_equal(saved, target.detach()):
                key = tree.key_of(excerpt.chunk.path)
                raise CheckpointError(f"{key} is tied to a weight that was saved with other values")
        self._state.set(plan.name, plan.state, self._keep_dtypes)
        if optimizer := self._state.optimizers.get(plan.name):
            settings = self._small.get("settings", {}).get(plan.name)
            if (changes := optimizers.adopt_settings(optimizer, settings)) and self._rank == 0:
                log.warning(
                    "%r continues with its saved hyperparameters: %s. To change them, set them in "
                    "its param_groups after restore()",
                    plan.name,
                    "; ".join(changes[:8]),
                )

    def _fill_in(self, plan: _Plan) -> None:
        name, state, skeletons = plan.name, self._state, self._small["skeleton"]
        if name not in skeletons:
            raise CheckpointError(f"it holds only {', '.join(skeletons)}")
        live = state.peek(name)
        live_leaves = tree.leaves(live, (name,))
        saved = SavedObject(self._saved, state, name)
        skeleton, holders = self._choose_skeleton(plan, saved, live)
        parameters = state.parameters_of(name) if name in state.optimizers else {}
        registered = self._registered_tensors(name)

        def plan_leaf(path: tree.Path, leaf: Any) -> Any:
            if not tree.is_marker(leaf):
                return values.unpack(path, leaf)
            marker, own = tree.Marker.from_leaf(leaf), _as_template(live_leaves.get(path))
            is_of_parameter = bool(parameters) and len(path) > 3 and path[1] == "state"
            entry = str(path[2 if is_of_parameter else 1]) if holders or parameters else ""
            rank = holders.get(entry, self._home)
            _, first = next(self._saved.chunks(path, marker, rank, self._nearest_first), (0, None))
            if first is None:
                raise CheckpointError(f"it has no data for {tree.key_of(path)}")
            if isinstance(own, nn.Parameter) and own.dtype != first.torch_dtype:
                self._keep_dtypes = False
            # An optimizer makes its state at its first step, in the image of the parameter.
            parameter = parameters.get(entry) if is_of_parameter else None
            may_overwrite = id(own) in registered or parameter is not None
            if own is not None and may_overwrite and _is_like(own, first):
                target = own
            else:
                target = self._allocate(first, marker, own if parameter is None else parameter)
            self._plan_copies(plan, path, marker, rank, target)
            return target

        plan.state = values.with_default_factories(
            tree.map_leaves(skeleton, plan_leaf, (name,)), live
        )
        if (self._is_resized or plan.is_resharded) and Interchangeable not in state.options[name]:
            ranks = self._saved.ranks
            if self._is_resized:
                ranks = ranks[self._rank :: self._world_size]
            saved.check_agreement(
                ranks, lambda path: self._is_interchangeable(path, live_leaves.get(path))
            )
            plan.seen = {entry for rank in ranks for entry in saved.entries(rank)}

    def _choose_skeleton(
        self, plan: _Plan, saved: SavedObject, live: Any
    ) -> tuple[Any, dict[str, int]]:
        """Returns a skeleton, and the saved rank for each entry that is not the home rank's."""
        skeleton: Any = self._small["skeleton"][plan.name]
        holders: dict[str, int] = {}
        if self._is_resized:
            is_like_home = saved.entries_of(live).keys() == saved.entries(self._home).keys()
            if not is_like_home and saved.has_stages():
                skeleton, holders = saved.collect(live, self._home)
            plan.taken = set(saved.entries_of(skeleton))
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
        self, chunk: Chunk, marker: tree.Marker, like: torch.Tensor | None
    ) -> torch.Tensor:
        if like is None and marker.splits is not None and (self._dtensors or not self._is_resized):
            return self._dtensors.allocate(chunk, marker)
        return allocation.allocate(chunk, marker, like)

    def _plan_copies(
        self, plan: _Plan, path: tree.Path, marker: tree.Marker, rank: int, target: torch.Tensor
    ) -> None:
        plan.is_resharded = plan.is_resharded or not self._is_placed_as_saved(path, target, marker)
        local, regions = local_shard(target), shards.regions(path, target)
        copies = plan.tied if id(target) in plan.filled else plan.copies
        plan.filled.add(id(target))

        def chunks() -> Iterator[tuple[int, Chunk]]:
            return self._saved.chunks(path, marker, rank, self._nearest_first)

        if len(regions) > 1 and marker.group is None and not self._is_resized and marker.splits:
            # Format 1 recorded a strided shard as one box, at the offsets of its first band.
            recorded = (regions[0].offsets, list(local.shape))
            found = (one for one in chunks() if (one[1].offsets, one[1].sizes) == recorded)
            if (match := next(found, None)) is None:
                raise CheckpointError(f"{tree.key_of(path)} was saved with other placements")
            copies.append((Excerpt.whole(*match), local))
            return
        for region in regions:
            part = local if len(regions) == 1 else local[region.local]
            for excerpt, box in cover(path, chunks(), region.offsets, region.sizes):
                copies.append((excerpt, part[box]))

    def _is_placed_as_saved(
        self, path: tree.Path, tensor: torch.Tensor, marker: tree.Marker
    ) -> bool:
        if not isinstance(tensor, DTensor) or marker.splits is None:
            return not isinstance(tensor, DTensor) and marker.splits is None
        if marker.group is None:  # format 1 does not say
            return True
        live = self._marker_of(tensor.device_mesh, shards.splits_of(path, tensor), marker.personal)
        return all(
            getattr(live, name) == getattr(marker, name)
            for name in ("group", "splits", "mesh_shape")
        )

    def _check_samples(self, plan: _Plan) -> None:
        """Checks that the ranks whose shared tensors this one combines had equal replicas."""
        ranks = {self._home, *(excerpt.rank for excerpt, _ in plan.copies)}
        samples: dict[tree.Path, list[Excerpt]] = defaultdict(list)
        for rank in ranks:
            for path, chunks in self._saved.chunks_of(rank).items():
                if path[:2] == (snapshot.SAMPLES, plan.name):
                    samples[path].append(Excerpt.whole(rank, chunks[0]))
        for excerpts in samples.values():
            if (
                len(excerpts) > 1
                and len({values.digest(self._saved.read(e)) for e in excerpts}) > 1
            ):
                error = snapshot.ReplicasDiffer(plan.name)
                if PerRank in self._state.options[plan.name]:  # fixed since: try an older step
                    raise Damaged(f"the replicas of {plan.name!r} differed between ranks")
                raise error

    def _agree_on_problems(self, gather: Gather) -> None:
        """Takes on what other ranks found, and fails objects with entries that no rank takes."""
        own = {plan.name: (plan.problem, sorted(plan.seen - plan.taken)) for plan in self._plans}
        reports = gather(own)
        untaken = sorted({(n, e) for report in reports for n in report for e in report[n][1]})
        taken = {(plan.name, entry) for plan in self._plans for entry in plan.taken}
        is_taken_by_rank = gather([entry in taken for entry in untaken]) if untaken else []
        problems: dict[str, str] = {}
        for report in reports:
            problems = {
                name: problem for name, (problem, _) in report.items() if problem
            } | problems
        for (name, entry), *is_taken in zip(untaken, *is_taken_by_rank, strict=True):
            if not any(is_taken):
                problems.setdefault(name, _with_fix(CheckpointError(f"the model lacks {entry}")))
        for plan in self._plans:
            plan.problem = problems.get(plan.name, "")

    def _is_interchangeable(self, path: tree.Path, live: Any) -> bool:
        return _as_template(live) is not None and self._roles.of(path, live).is_interchangeable

    @functools.cached_property
    def _roles(self) -> Roles:
        return Roles(self._state)

    @functools.cached_property
    def _dtensors(self) -> allocation.LiveDTensors:
        found = members(self._state.objects.values())
        found += [p for one in found if isinstance(one, nn.Module) for p in one.parameters()]
        for name in self._state.objects:
            found += tree.leaves(self._state.peek(name)).values()
        return allocation.LiveDTensors(one for one in found if isinstance(one, DTensor))


def _with_fix(error: Exception) -> str:
    if isinstance(error, RanksDiffer | snapshot.ReplicasDiffer):
        return str(error)
    cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
    return f"{cause}. Undo the change, or use another directory"


def _as_template(value: Any) -> torch.Tensor | None:
    """Returns a live value if it is a tensor whose placement a restored one can copy."""
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return None
    return value if value.layout == torch.strided and not value.is_quantized else None


def _is_like(tensor: torch.Tensor, chunk: Chunk) -> bool:
    return (list(tensor.shape), tensor.dtype) == (chunk.shape, chunk.torch_dtype)
