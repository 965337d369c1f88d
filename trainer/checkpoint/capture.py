"""Decides what of the live state goes into this rank's snapshot.

a shared tensor or shard    taken by one of the ranks that hold it, on each node that does
anything else               taken by every rank, since it may differ

Ranks that share tensors take turns, so that they all copy about as much. replication.py decides
what is shared.
"""

import functools
import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from elasticd.trainer.checkpoint import optimizers, replication, shards, snapshot, tree, values
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.replication import Holders, Replication, Sharing, Tensors
from elasticd.trainer.checkpoint.snapshot import Chunk, Contents, Label, Layout, Piece
from elasticd.trainer.checkpoint.stateful import State, get_generators
from elasticd.trainer.torch_private import local_shard

_DENSE_TYPES = (torch.Tensor, nn.Parameter, DTensor)


@dataclass
class _Plan:
    """What this rank takes. It holds for as long as the state keeps its form."""

    markers: dict[tree.Path, Any] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    taken: list[tuple[tree.Path, shards.Box | None]] = field(default_factory=list)  # None: all
    sampled: list[list[tree.Path]] = field(default_factory=list)  # for the last pieces


class Capturer:
    def __init__(
        self, state: State, ranks: Ranks, origin: tuple[str, int], check_finite: bool
    ) -> None:
        """`origin` is the run and the generation."""
        self._state = state
        self._ranks = ranks
        self._origin = origin
        self._check_finite = check_finite
        self._node_size = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))
        self._replication = Replication(state, ranks)
        self._form: object = None  # of the state that the plan is for
        self._plan = _Plan()
        self._layout = Layout([], check_finite)

    @torch.no_grad()
    def capture(self, step: int) -> Contents:
        """The first call is collective."""
        tensors: dict[tree.Path, torch.Tensor] = {}
        paths, forms = [], []

        def note(path: tree.Path, value: Any) -> Any:
            paths.append(path)
            tensor = _as_dense_tensor(value)
            if tensor is None:
                return values.pack(path, value)
            tensors[path] = tensor
            mesh = (tensor.device_mesh, tensor.placements) if type(tensor) is DTensor else None
            forms.append((path, tensor.dtype, tensor.shape, tensor.get_device(), mesh))
            return self._plan.markers.get(path)

        states = {name: self._state.peek(name) for name in self._state.objects}
        skeleton = tree.map_leaves(states, note)
        if (form := (paths, forms, self._replication.structure())) != self._form:
            _check_names(paths)
            self._plan = self._make_plan(tensors)
            self._form, self._layout = form, Layout(self._plan.pieces, self._check_finite)
            markers = self._plan.markers
            skeleton = tree.map_leaves(
                states, lambda path, value: markers.get(path) or values.pack(path, value)
            )
        label = Label(*self._origin, step, self._ranks.rank, self._ranks.size)
        settings = {
            name: optimizers.first_settings(optimizer)
            for name, optimizer in self._state.optimizers.items()
        }
        small = snapshot.dump(
            {"skeleton": skeleton, "generators": get_generators(), "settings": settings}
        )
        own = [
            local_shard(tensors[path]) if box is None else local_shard(tensors[path])[box]
            for path, box in self._plan.taken
        ]
        own += [_sample(tensors, sampled) for sampled in self._plan.sampled]
        return Contents(self._layout, own, small, self._layout.manifest(label, small))

    def _make_plan(self, tensors: Tensors) -> _Plan:
        plan, rank = _Plan(), self._ranks.rank
        node = rank // self._node_size
        sharings = self._replication.decide(tensors)
        loads: dict[Holders, dict[int, int]] = {}  # the bytes that each holder on this node takes
        marker_of = functools.cache(shards.marker_of)
        to_leaf = functools.cache(tree.Marker.to_leaf)  # equal markers are then pickled once
        for path, tensor in tensors.items():
            role, holders = sharings[path].role, sharings[path].holders
            regions = shards.regions(path, tensor)
            if isinstance(tensor, DTensor):
                marker = marker_of(
                    tensor.device_mesh, shards.splits_of(path, tensor), holders is None
                )
            else:
                marker = tree.Marker(holders[0] if holders else rank, not holders, tensor.is_cuda)
            plan.markers[path] = to_leaf(marker)
            if holders:
                if holders not in loads:
                    loads[holders] = {one: 0 for one in holders if one // self._node_size == node}
                taker = min(loads[holders], key=loads[holders].__getitem__)
                loads[holders][taker] += local_shard(tensor).nbytes
                if taker != rank:
                    continue
            is_spare = holders[0] // self._node_size != node if holders else False
            for region in regions:
                chunk = Chunk(
                    path,
                    _dtype_name(tensor),
                    list(tensor.shape),
                    region.offsets,
                    region.sizes,
                    marker.personal,
                    group=marker.group,
                    interchangeable=role.is_interchangeable,
                )
                plan.pieces.append(Piece(chunk, role.is_weight, is_spare))
                plan.taken.append((path, region.local if len(regions) > 1 else None))
        self._add_samples(plan, tensors, sharings)
        return plan

    def _add_samples(
        self, plan: _Plan, tensors: Tensors, sharings: dict[tree.Path, Sharing]
    ) -> None:
        """Adds a small chunk that must be equal on all the ranks that share some tensors."""
        sampled: dict[tree.Path, list[tree.Path]] = defaultdict(list)
        devices: dict[torch.device, int] = {}  # numbered, since ranks have different GPUs
        for path, holders in self._replication.to_sample(tensors, sharings):
            name, tensor = str(path[0]), tensors[path]
            device = devices.setdefault(tensor.device, len(devices))
            kind = f"{replication.label(name, holders)} {tensor.dtype} {device}"
            sampled[snapshot.SAMPLES, name, kind].append(path)
        for sample_path, paths in sampled.items():
            sample = _sample(tensors, paths)
            shape = list(sample.shape)
            chunk = Chunk(sample_path, _dtype_name(sample), shape, [0], shape, personal=True)
            plan.pieces.append(Piece(chunk, is_weight=False))
            plan.sampled.append(paths)


def _sample(tensors: Tensors, paths: list[tree.Path]) -> torch.Tensor:
    return torch.cat([replication.sample(local_shard(tensors[path])) for path in paths])


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _as_dense_tensor(value: Any) -> torch.Tensor | None:
    """Returns None for anything but an ordinary tensor or a DTensor."""
    if type(value) not in _DENSE_TYPES:
        if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
            return None
        value = value.detach()  # as `state_dict` does, which unwraps a subclass of Parameter
        if type(value) not in _DENSE_TYPES:
            return None
    is_dense = value.layout is torch.strided and not (value.is_quantized or value.is_meta)
    return value if is_dense else None


def _check_names(paths: list[tree.Path]) -> None:
    keys = set()
    for key in map(tree.key_of, paths):
        if key in keys:
            raise CheckpointError(f"two entries of the state are both called {key}: rename one")
        keys.add(key)
