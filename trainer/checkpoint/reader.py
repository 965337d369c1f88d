"""Loads a verified checkpoint into the live objects, at any world size."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer

from elasticd.trainer.checkpoint import folder as files
from elasticd.trainer.checkpoint import snapshot, tree
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.folder import Part, Seal
from elasticd.trainer.checkpoint.snapshot import Chunk, Span
from elasticd.trainer.checkpoint.stateful import State, set_generators
from elasticd.trainer.checkpoint.torch_private import shard_offsets

log = logging.getLogger("elasticd")

Box = tuple[slice, ...]


def overlap(chunk: Chunk, offsets: list[int], sizes: list[int]) -> tuple[Box, Box] | None:
    """Where a saved chunk meets a wanted box: within the chunk, and within the box."""
    source, target = [], []
    for have, have_size, want, want_size in zip(
        chunk.offsets, chunk.sizes, offsets, sizes, strict=True
    ):
        start, stop = max(have, want), min(have + have_size, want + want_size)
        if start >= stop:
            return None
        source.append(slice(start - have, stop - have))
        target.append(slice(start - want, stop - want))
    return tuple(source), tuple(target)


def load(folder: Path, seal: Seal, state: State, rank: int, world_size: int) -> None:
    with torch.no_grad():
        reader = _Reader(folder, seal, rank % seal.world_size)
        small = reader.small_state()
        for name in state.objects:
            try:
                if name not in small["skeleton"]:
                    raise CheckpointError(f"it holds only {', '.join(small['skeleton'])}")
                if world_size != seal.world_size:
                    _check_portable(name, seal, state, rank)
                state.set(name, reader.restore(name, small["skeleton"][name], state))
            except (CheckpointError, ValueError) as error:
                raise CheckpointError(
                    f"cannot restore {name!r} from {folder}: {error}. Undo the change, or use "
                    "another directory"
                ) from error
    if rank < seal.world_size:  # a new rank keeps its own, rather than mirror another's
        set_generators(small["generators"])


def _check_portable(name: str, seal: Seal, state: State, rank: int) -> None:
    if name in seal.unportable:
        raise CheckpointError(
            f"its weights differ between ranks but are not DTensors, so they fit only a world "
            f"size of {seal.world_size}"
        )
    if name in seal.rank_specific and rank == 0 and not isinstance(state.objects[name], nn.Module):
        log.warning(
            "%r differed between the %d ranks that saved it, and cannot be shared out anew: rank "
            "R gets the state of rank R mod %d. For a position in the data, use ElasticSampler",
            name,
            seal.world_size,
            seal.world_size,
        )


class _Reader:
    def __init__(self, folder: Path, seal: Seal, home: int) -> None:
        self._folder = folder
        self._home = home  # the saved rank whose personal state this rank takes
        # At an unchanged world size, the first two have all that this rank needs.
        self._ranks = list(dict.fromkeys([home, *range(seal.world_size)]))
        self._parts: dict[int, tuple[Part, dict[tree.Path, Chunk]]] = {}

    def small_state(self) -> Any:
        return self._load(self._home, self._part(self._home)[0].small)

    def restore(self, name: str, skeleton: Any, state: State) -> Any:
        owner = state.objects[name]
        live = tree.leaves(state.get(name), (name,))
        in_place = isinstance(owner, nn.Module)
        if in_place:
            _check_keys(tree.leaves(skeleton, (name,)), live)
        parameters = state.parameters_of(owner) if isinstance(owner, Optimizer) else {}

        def restore_leaf(path: tree.Path, leaf: Any) -> Any:
            if not tree.is_marker(leaf):
                return leaf
            _, first = next(self._chunks(path), (0, None))
            if first is None:
                raise CheckpointError(f"it has no data for {tree.key_of(path)}")
            # An optimizer makes its state at its first step, in the image of the parameter.
            like = parameters.get(str(path[2])) if len(path) > 3 and path[1] == "state" else None
            like = live.get(path) if like is None else like
            if in_place and isinstance(like, torch.Tensor):
                return self._fill(_checked(like, first), path)
            return self._fill(_allocate(first, leaf[1], like), path)

        return tree.map_leaves(skeleton, restore_leaf, (name,))

    def _fill(self, tensor: torch.Tensor, path: tree.Path) -> torch.Tensor:
        local, offsets = tensor, [0] * tensor.dim()
        if isinstance(tensor, DTensor):
            local, offsets = tensor.to_local(), shard_offsets(tensor)
        missing = local.numel()
        chunks = self._chunks(path)
        while missing:
            rank, chunk = next(chunks, (0, None))
            if chunk is None:
                raise CheckpointError(f"it has only a part of {tree.key_of(path)}")
            if boxes := overlap(chunk, offsets, list(local.shape)):
                local[boxes[1]].copy_(self._load(rank, chunk.span)[boxes[0]])
                missing -= math.prod(side.stop - side.start for side in boxes[1])
        return tensor

    def _chunks(self, path: tree.Path) -> Iterator[tuple[int, Chunk]]:
        seen = set()
        for rank in self._ranks:
            chunk = self._part(rank)[1].get(path)
            if chunk is None or (chunk.personal and rank != self._home):
                continue
            box = (*chunk.offsets, *chunk.sizes)
            if box not in seen:  # two meshes may each hold the same shard
                seen.add(box)
                yield rank, chunk

    def _part(self, rank: int) -> tuple[Part, dict[tree.Path, Chunk]]:
        if rank not in self._parts:
            part = files.PART.validate_json((self._folder / files.part_name(rank)).read_bytes())
            self._parts[rank] = part, {chunk.path: chunk for chunk in part.chunks}
        return self._parts[rank]

    def _load(self, rank: int, span: Span) -> Any:
        with (self._folder / files.data_name(rank)).open("rb") as file:
            file.seek(span.start)
            return snapshot.load(file.read(span.length))


def _check_keys(saved: dict[tree.Path, Any], live: dict[tree.Path, Any]) -> None:
    # Below the first level lies a module's extra state, which may well change its form.
    saved_keys, live_keys = ({str(path[1]) for path in paths} for paths in (saved, live))
    for where, keys in (("checkpoint", live_keys - saved_keys), ("model", saved_keys - live_keys)):
        if keys:
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise CheckpointError(f"the {where} lacks {min(keys)}{more}")


def _checked(tensor: torch.Tensor, chunk: Chunk) -> torch.Tensor:
    if list(tensor.shape) != chunk.shape:
        key = tree.key_of(chunk.path)
        raise CheckpointError(f"{key} was saved with shape {chunk.shape}, not {list(tensor.shape)}")
    return tensor


def _allocate(chunk: Chunk, shard_dims: list[int | None] | None, like: object) -> torch.Tensor:
    dtype = chunk.torch_dtype
    if not isinstance(like, torch.Tensor):
        if shard_dims is not None:
            raise CheckpointError(
                f"{tree.key_of(chunk.path)} is sharded, so a fresh object must have it too"
            )
        return torch.empty(chunk.shape, dtype=dtype)
    if list(like.shape) == chunk.shape and (chunk.shape or shard_dims is not None):
        return torch.empty_like(like, dtype=dtype)
    if isinstance(like, DTensor) and shard_dims is not None:
        placements = [Replicate() if dim is None else Shard(dim) for dim in shard_dims]
        mesh = like.device_mesh
        return dtensor.empty(chunk.shape, dtype=dtype, device_mesh=mesh, placements=placements)
    # An optimizer's step counter belongs on the CPU, and its load_state_dict moves the rest.
    device = "cpu" if isinstance(like, nn.Parameter) else like.device
    return torch.empty(chunk.shape, dtype=dtype, device=device)
