"""Decides what of the live state goes into this rank's snapshot.

a DTensor's shard              taken by one of the ranks that hold it, on each node that does
a weight that all ranks have   taken by one rank on each node
anything else                  taken by every rank, since it may differ: buffers, small state

Ranks that have the same tensors take turns, so that they all copy about as much.
"""

import functools
import os
import pickle
from collections import defaultdict
from typing import Any

import torch
import xxhash
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from elasticd.trainer.checkpoint import snapshot, tree
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.snapshot import Chunk, Contents, Label, Layout, Piece
from elasticd.trainer.checkpoint.stateful import State, get_generators
from elasticd.trainer.torch_private import local_shard, shard_offsets

_PLAIN = (int, float, bool, str, type(None))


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
        self._weight_digests: dict[str, str] | None = None  # by object, at the first capture
        self._saved_by_each: list[str] = []
        self._form: object = None  # of the state that the layout is for
        self._layout = Layout([], check_finite)
        self._taken: list[tree.Path] = []

    def capture(self, step: int) -> Contents:
        """The first call is collective."""
        tensors: dict[tree.Path, torch.Tensor] = {}
        paths, forms = [], []

        def note(path: tree.Path, value: Any) -> Any:
            paths.append(path)
            if not _can_be_restored(value):  # a schedule may turn a float into numpy's at any step
                raise CheckpointError(
                    f"{tree.key_of(path)} holds a {type(value).__module__}.{type(value).__name__} "
                    "that cannot be restored safely: have state_dict() return dense tensors, "
                    "numbers, strings, and lists and dicts of those"
                )
            if not isinstance(value, torch.Tensor):
                return value
            tensors[path], placements = value, getattr(value, "placements", None)
            forms.append((value.dtype, value.shape, placements))
            return tree.marker(placements and [getattr(one, "dim", None) for one in placements])

        states = {name: self._state.peek(name) for name in self._state.objects}
        skeleton = tree.map_leaves(states, note)
        if self._weight_digests is None:
            self._weight_digests = self._digest_weights(tensors)
            self._saved_by_each = self._find_unequal_weights(self._weight_digests)
        if (form := (paths, list(tensors), forms)) != self._form:
            _check_names(paths)
            pieces = self._share_out(tensors)
            self._form, self._layout = form, Layout(pieces, self._check_finite)
            self._taken = [piece.chunk.path for piece in pieces]
        place = (step, self._ranks.rank, self._ranks.size)
        label = Label(*self._origin, *place, self._weight_digests, self._saved_by_each)
        small = snapshot.dump({"skeleton": skeleton, "generators": get_generators()})
        own = [local_shard(tensors[path]) for path in self._taken]
        return Contents(self._layout, own, small, self._layout.manifest(label, small))

    def _share_out(self, tensors: dict[tree.Path, torch.Tensor]) -> list[Piece]:
        rank, pieces = self._ranks.rank, []
        node, everyone = rank // self._node_size, tuple(range(self._ranks.size))
        loads: dict[tuple[int, ...], dict[int, int]] = {}  # by the ranks that have the same tensors
        holders_of = functools.cache(_holders)
        for path, tensor in tensors.items():
            is_weight, holders = self._state.is_weight(path), everyone
            offsets, personal = [0] * tensor.dim(), path[0] in self._saved_by_each or not is_weight
            if isinstance(tensor, DTensor):
                _check_whole(path, tensor)
                holders, personal = holders_of(tensor.device_mesh, tensor.placements), False
                offsets = shard_offsets(tensor) if holders else offsets
            if not holders:
                continue
            dtype, sizes = str(tensor.dtype).removeprefix("torch."), list(local_shard(tensor).shape)
            chunk = Chunk(path, dtype, list(tensor.shape), offsets, sizes, personal)
            if personal:
                pieces.append(Piece(chunk, is_weight))
                continue
            if holders not in loads:
                loads[holders] = {other: 0 for other in holders if other // self._node_size == node}
            taker = min(loads[holders], key=loads[holders].__getitem__)
            loads[holders][taker] += chunk.nbytes
            if taker == rank:
                pieces.append(Piece(chunk, is_weight, holders[0] // self._node_size != node))
        return pieces

    def _digest_weights(self, tensors: dict[tree.Path, torch.Tensor]) -> dict[str, str]:
        """Tensor and pipeline parallelism by hand look like replicas, but are not."""
        if self._ranks.size == 1:
            return {}
        digests: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        for path, value in tensors.items():
            if not isinstance(value, DTensor) and self._state.is_weight(path):
                data = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
                digests[str(path[0])].update(tree.key_of(path).encode())
                digests[str(path[0])].update(data.numpy().data)
        return {name: digest.hexdigest() for name, digest in digests.items()}

    def _find_unequal_weights(self, digests: dict[str, str]) -> list[str]:
        if not self._ranks.can_talk:  # each saves its own, and the writer finds out if they differ
            return list(digests)
        return snapshot.differing(self._ranks.gather(digests))


def _check_whole(path: tree.Path, tensor: DTensor) -> None:
    if any(placement.is_partial() for placement in tensor.placements):
        raise CheckpointError(
            f"{tree.key_of(path)} is a partial sum: redistribute it before saving"
        )


def _holders(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> tuple[int, ...]:
    """The ranks that have the same shard as this one, in order."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return ()
    axes = zip(coordinate, placements, strict=True)
    place = tuple(slice(None) if isinstance(how, Replicate) else index for index, how in axes)
    return tuple(sorted(mesh.mesh[place].flatten().tolist()))


def _check_names(paths: list[tree.Path]) -> None:
    keys = set()
    for key in map(tree.key_of, paths):
        if key in keys:
            raise CheckpointError(f"two entries of the state are both called {key}: rename one")
        keys.add(key)


def _can_be_restored(value: Any) -> bool:
    if type(value) in _PLAIN or (
        type(value) in (list, tuple) and all(type(item) in _PLAIN for item in value)
    ):
        return True
    if isinstance(value, torch.Tensor):
        plain = type(value) in (torch.Tensor, nn.Parameter, DTensor)
        return plain and value.layout == torch.strided and not (value.is_quantized or value.is_meta)
    try:
        snapshot.load(snapshot.dump(value))
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True
