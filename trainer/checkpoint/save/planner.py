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

from elasticd.trainer.checkpoint import snapshot_format
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.sharding import dtensor_layout, replication
from elasticd.trainer.checkpoint.sharding.replication import (
    ReplicaRanks,
    ReplicationAnalyzer,
    TensorReplication,
    TensorsByPath,
)
from elasticd.trainer.checkpoint.snapshot_format import (
    BufferLayout,
    SnapshotHeader,
    SnapshotPayload,
    TensorChunk,
    WriteItem,
)
from elasticd.trainer.checkpoint.state import leaf_codec, optimizers, tree
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects, get_rng_states
from elasticd.trainer.collectives import Collectives
from elasticd.trainer.torch_private import local_shard

_DENSE_TYPES = (torch.Tensor, nn.Parameter, DTensor)


@dataclass
class _SavePlan:
    """What this rank takes. It holds for as long as the state keeps its form."""

    markers: dict[tree.KeyPath, Any] = field(default_factory=dict)
    items: list[WriteItem] = field(default_factory=list)
    sources: list[tuple[tree.KeyPath, dtensor_layout.Box | None]] = field(
        default_factory=list
    )  # None: all
    sampled_paths: list[list[tree.KeyPath]] = field(default_factory=list)  # for the last pieces


class SavePlanner:
    def __init__(
        self,
        state: StatefulObjects,
        ranks: Collectives,
        origin: tuple[str, int],
        check_finite: bool,
    ) -> None:
        """`origin` is the run and the generation."""
        self._state = state
        self._collectives = ranks
        self._run_and_generation = origin
        self._check_finite = check_finite
        self._local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.world_size))
        self._replication = ReplicationAnalyzer(state, ranks)
        self._plan_key: object = None  # of the state that the plan is for
        self._plan = _SavePlan()
        self._layout = BufferLayout([], check_finite)

    @torch.no_grad()
    def build_payload(self, step: int) -> SnapshotPayload:
        """The first call is collective."""
        tensors: dict[tree.KeyPath, torch.Tensor] = {}
        paths, forms = [], []

        def note(path: tree.KeyPath, value: Any) -> Any:
            paths.append(path)
            tensor = _as_dense_tensor(value)
            if tensor is None:
                return leaf_codec.pack(path, value)
            tensors[path] = tensor
            mesh = (tensor.device_mesh, tensor.placements) if type(tensor) is DTensor else None
            forms.append((path, tensor.dtype, tensor.shape, tensor.get_device(), mesh))
            return self._plan.markers.get(path)

        states = {name: self._state.get_state(name) for name in self._state.objects}
        skeleton = tree.map_leaves(states, note)
        if (form := (paths, forms, self._replication.cache_key())) != self._plan_key:
            _check_unique_keys(paths)
            self._plan = self._make_plan(tensors)
            self._plan_key, self._layout = form, BufferLayout(self._plan.items, self._check_finite)
            markers = self._plan.markers
            skeleton = tree.map_leaves(
                states, lambda path, value: markers.get(path) or leaf_codec.pack(path, value)
            )
        label = SnapshotHeader(
            *self._run_and_generation, step, self._collectives.rank, self._collectives.world_size
        )
        settings = {
            name: optimizers.initial_hyperparameters(optimizer)
            for name, optimizer in self._state.optimizers.items()
        }
        small = leaf_codec.torch_dumps(
            {"skeleton": skeleton, "generators": get_rng_states(), "settings": settings}
        )
        own = [
            local_shard(tensors[path]) if box is None else local_shard(tensors[path])[box]
            for path, box in self._plan.sources
        ]
        own += [_sample_tensors(tensors, sampled) for sampled in self._plan.sampled_paths]
        return SnapshotPayload(self._layout, own, small, self._layout.encode_manifest(label, small))

    def _make_plan(self, tensors: TensorsByPath) -> _SavePlan:
        plan, rank = _SavePlan(), self._collectives.rank
        node = rank // self._local_world_size
        sharings = self._replication.analyze(tensors)
        loads: dict[
            ReplicaRanks, dict[int, int]
        ] = {}  # the bytes that each holder on this node takes
        marker_of = functools.cache(dtensor_layout.make_marker)
        to_leaf = functools.cache(tree.TensorMarker.to_leaf)  # equal markers are then pickled once
        for path, tensor in tensors.items():
            role, holders = sharings[path].role, sharings[path].replica_ranks
            regions = dtensor_layout.local_regions(path, tensor)
            if isinstance(tensor, DTensor):
                marker = marker_of(
                    tensor.device_mesh, dtensor_layout.shard_specs(path, tensor), holders is None
                )
            else:
                marker = tree.TensorMarker(
                    holders[0] if holders else rank, not holders, tensor.is_cuda
                )
            plan.markers[path] = to_leaf(marker)
            if holders:
                if holders not in loads:
                    loads[holders] = {
                        one: 0 for one in holders if one // self._local_world_size == node
                    }
                taker = min(loads[holders], key=loads[holders].__getitem__)
                loads[holders][taker] += local_shard(tensor).nbytes
                if taker != rank:
                    continue
            is_spare = holders[0] // self._local_world_size != node if holders else False
            for region in regions:
                chunk = TensorChunk(
                    path,
                    _dtype_name(tensor),
                    list(tensor.shape),
                    region.offsets,
                    region.sizes,
                    marker.is_per_rank,
                    group=marker.group,
                    interchangeable=role.is_interchangeable,
                )
                plan.items.append(WriteItem(chunk, role.is_weight, is_spare))
                plan.sources.append((path, region.local_box if len(regions) > 1 else None))
        self._add_samples(plan, tensors, sharings)
        return plan

    def _add_samples(
        self,
        plan: _SavePlan,
        tensors: TensorsByPath,
        sharings: dict[tree.KeyPath, TensorReplication],
    ) -> None:
        """Adds a small chunk that must be equal on all the ranks that share some tensors."""
        sampled: dict[tree.KeyPath, list[tree.KeyPath]] = defaultdict(list)
        devices: dict[torch.device, int] = {}  # numbered, since ranks have different GPUs
        for path, holders in self._replication.tensors_to_sample(tensors, sharings):
            name, tensor = str(path[0]), tensors[path]
            device = devices.setdefault(tensor.device, len(devices))
            kind = f"{replication.replica_key(name, holders)} {tensor.dtype} {device}"
            sampled[snapshot_format.SAMPLE_PREFIX, name, kind].append(path)
        for sample_path, paths in sampled.items():
            sample = _sample_tensors(tensors, paths)
            shape = list(sample.shape)
            chunk = TensorChunk(
                sample_path, _dtype_name(sample), shape, [0], shape, is_per_rank=True
            )
            plan.items.append(WriteItem(chunk, is_weight=False))
            plan.sampled_paths.append(paths)


def _sample_tensors(tensors: TensorsByPath, paths: list[tree.KeyPath]) -> torch.Tensor:
    return torch.cat([replication.sample_elements(local_shard(tensors[path])) for path in paths])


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


def _check_unique_keys(paths: list[tree.KeyPath]) -> None:
    keys = set()
    for key in map(tree.flat_key, paths):
        if key in keys:
            raise CheckpointError(f"two entries of the state are both called {key}: rename one")
        keys.add(key)
