"""Loads a snapshot or a checkpoint into the live objects, at any world size."""

import ctypes
import functools
import logging
import math
import mmap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer

from elasticd.trainer.checkpoint import tree
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.snapshot import Chunk, Range
from elasticd.trainer.checkpoint.sources import Source
from elasticd.trainer.checkpoint.stateful import State, set_generators
from elasticd.trainer.torch_private import Unplanned, local_shard, shard_offsets

log = logging.getLogger("elasticd")

Box = tuple[slice, ...]

_HUGE_BYTES = 4 << 20
_LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class _Copy:
    rank: int
    chunk: Chunk
    box: Box  # within the chunk
    target: torch.Tensor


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


class Reader:
    """Making one checks all that this rank will read, and raises `Damaged`. It changes nothing, so
    that the ranks can still agree on another source."""

    def __init__(self, source: Source, state: State, rank: int, world_size: int) -> None:
        self._source, self._state = source, state
        self._rank, self._is_resized = rank, world_size != source.world_size
        self._home = rank % source.world_size  # the saved rank whose personal state this one takes
        middle = (rank + 0.5) * source.world_size / world_size - 0.5
        self._ranks = sorted(
            range(source.world_size),
            key=lambda saved: (not source.is_near(saved), abs(saved - middle)),
        )
        self._chunks_of = functools.cache(source.chunks)
        self._small = source.small_state(self._home)
        self._copies: dict[str, list[_Copy]] = defaultdict(list)  # by object
        # A misfit is raised in its turn, since an earlier object may have a better explanation.
        self._states: dict[str, Any] = {}
        with torch.no_grad():
            for name in state.objects:
                try:
                    self._states[name] = self._plan(name)
                except CheckpointError as misfit:
                    self._states[name] = misfit
        ranges = defaultdict(list)
        for copy in (copy for copies in self._copies.values() for copy in copies):
            ranges[copy.rank].append(_bytes_of(copy.chunk, copy.box))
        for saved, wanted in ranges.items():
            source.check(saved, wanted)

    def load(self) -> None:
        for name, state in self._states.items():
            try:
                if isinstance(state, CheckpointError):
                    raise state
                with torch.no_grad():
                    for copy in self._copies.pop(name, ()):
                        copy.target.copy_(self._source.tensor(copy.rank, copy.chunk)[copy.box])
                    self._state.set(name, state)
            except (CheckpointError, ValueError) as error:
                raise CheckpointError(
                    f"cannot restore {name!r} from {self._source.name}: {error}. Undo the change, "
                    "or use another directory"
                ) from error
        if self._rank == self._home:  # a new rank keeps its own, rather than mirror another's
            set_generators(self._small["generators"])

    def _plan(self, name: str) -> Any:
        """Returns the object's state, with tensors that are still to be filled."""
        skeletons, owner = self._small["skeleton"], self._state.objects[name]
        if name not in skeletons:
            raise CheckpointError(f"it holds only {', '.join(skeletons)}")
        if self._is_resized:
            self._check_portable(name)
        live = tree.leaves(self._state.peek(name), (name,))
        in_place = isinstance(owner, nn.Module)
        if in_place:
            _check_keys(tree.leaves(skeletons[name], (name,)), live)
        parameters = self._state.parameters_of(owner) if isinstance(owner, Optimizer) else {}

        def plan_leaf(path: tree.Path, leaf: Any) -> Any:
            if not tree.is_marker(leaf):
                return leaf
            _, first = next(self._chunks(path), (0, None))
            if first is None:
                raise CheckpointError(f"it has no data for {tree.key_of(path)}")
            # An optimizer makes its state at its first step, in the image of the parameter.
            like = parameters.get(str(path[2])) if len(path) > 3 and path[1] == "state" else None
            own = live.get(path)
            if like is not None and isinstance(own, torch.Tensor) and _is_like(own, first):
                return self._plan_tensor(own, path)
            like = own if like is None else like
            if in_place and isinstance(like, torch.Tensor):
                return self._plan_tensor(_checked(like, first), path)
            return self._plan_tensor(_in_huge_pages(_allocate(first, leaf[1], like)), path)

        return tree.map_leaves(skeletons[name], plan_leaf, (name,))

    def _plan_tensor(self, tensor: torch.Tensor, path: tree.Path) -> torch.Tensor:
        local = local_shard(tensor)
        offsets = shard_offsets(tensor) if isinstance(tensor, DTensor) else [0] * tensor.dim()
        missing = local.numel()
        chunks = self._chunks(path)
        while missing:
            rank, chunk = next(chunks, (0, None))
            if chunk is None:
                raise CheckpointError(f"it has only a part of {tree.key_of(path)}")
            if boxes := overlap(chunk, offsets, list(local.shape)):
                self._copies[str(path[0])].append(_Copy(rank, chunk, boxes[0], local[boxes[1]]))
                missing -= math.prod(side.stop - side.start for side in boxes[1])
        return tensor

    def _chunks(self, path: tree.Path) -> Iterator[tuple[int, Chunk]]:
        """The nearest come first, so that a part is opened only if it is needed."""
        own = self._chunks_of(self._home).get(path)
        if own and own.personal:
            yield self._home, own
            return
        seen = set()
        for rank in self._ranks:
            chunk = self._chunks_of(rank).get(path)
            if chunk and not chunk.personal and (box := (*chunk.offsets, *chunk.sizes)) not in seen:
                seen.add(box)  # several nodes, or two meshes, may each hold the same shard
                yield rank, chunk

    def _check_portable(self, name: str) -> None:
        size = self._source.world_size
        if self._source.is_unportable(name, self._home):
            raise CheckpointError(
                "its weights differ between ranks but are not DTensors, so they fit only a world "
                f"size of {size}"
            )
        is_module = isinstance(self._state.objects[name], nn.Module)
        if self._rank == 0 and not is_module and self._source.is_rank_specific(name):
            log.warning(
                "%r differed between the %d ranks that saved it, and cannot be shared out anew: "
                "rank R gets the state of rank R mod %d. For a position in the data, use "
                "ElasticSampler",
                *(name, size, size),
            )


def _bytes_of(chunk: Chunk, box: Box) -> Range:
    """The rows that the box touches."""
    if not box:
        return chunk.span.start, chunk.nbytes
    row_bytes = chunk.nbytes // chunk.sizes[0]
    return chunk.span.start + box[0].start * row_bytes, (box[0].stop - box[0].start) * row_bytes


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


def _is_like(tensor: torch.Tensor, chunk: Chunk) -> bool:
    return (list(tensor.shape), tensor.dtype) == (chunk.shape, chunk.torch_dtype)


def _in_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Touching new memory 4 KiB at a time would take most of a restore. This is only advice."""
    local = local_shard(tensor)
    if local.is_cpu and local.nbytes >= _HUGE_BYTES:
        gap = -local.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(local.data_ptr() + gap), ctypes.c_size_t(local.nbytes - gap)
        _LIBC.madvise(start, length, mmap.MADV_HUGEPAGE)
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
        with Unplanned():
            return torch.empty_like(like, dtype=dtype)
    if isinstance(like, DTensor) and shard_dims is not None:
        placements = [Replicate() if dim is None else Shard(dim) for dim in shard_dims]
        mesh = like.device_mesh
        return dtensor.empty(chunk.shape, dtype=dtype, device_mesh=mesh, placements=placements)
    # An optimizer's step counter belongs on the CPU, and its load_state_dict moves the rest.
    device = "cpu" if isinstance(like, nn.Parameter) else like.device
    return torch.empty(chunk.shape, dtype=dtype, device=device)
