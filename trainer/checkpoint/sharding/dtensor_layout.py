"""Works out which parts of a whole tensor this rank's shard of a DTensor holds.

Under a strided placement a shard is several separate bands of rows. DCP's own helper describes
every shard as one box, which is wrong for those.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from elasticd.trainer import torch_private
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.state.tree import KeyPath, ShardSpec, TensorMarker, flat_key

Box = tuple[slice, ...]


@dataclass(frozen=True)
class ShardRegion:
    """A box within the whole tensor, and where it lies within the local shard."""

    offsets: list[int]
    sizes: list[int]
    local_box: Box


@dataclass(frozen=True)
class _MeshSplit:
    """One mesh dimension's division of a tensor dimension."""

    num_chunks: int
    index: int  # of this rank's part
    split_factor: int


def local_regions(path: KeyPath, tensor: torch.Tensor) -> list[ShardRegion]:
    """Returns none if this rank is outside the tensor's mesh. Raises `CheckpointError`."""
    if not isinstance(tensor, DTensor):
        shape = list(tensor.shape)
        return [ShardRegion([0] * len(shape), shape, tuple(slice(0, size) for size in shape))]
    splits, mesh = shard_specs(path, tensor), tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    expected, found = _local_layout(tensor.shape, mesh.shape, tuple(coordinate), splits)
    if (local_shape := list(torch_private.local_shard(tensor).shape)) != expected:
        raise CheckpointError(
            f"{flat_key(path)} has a shard of shape {local_shape} where its placements give "
            f"{expected}: split it as distribute_tensor does"
        )
    return found


def shard_specs(path: KeyPath, tensor: DTensor) -> tuple[ShardSpec, ...]:
    """Raises `CheckpointError` for a placement that is neither a replica nor a shard."""
    splits: list[ShardSpec] = []
    for placement in tensor.placements:
        if type(placement) is Replicate:
            splits.append(None)
        elif type(placement) is Shard:
            splits.append((placement.dim % tensor.dim(), 1))
        elif type(placement) is torch_private.StridedShard:
            splits.append((placement.dim % tensor.dim(), int(placement.split_factor)))
    if len(splits) != len(tensor.placements) or torch_private.has_custom_shard_order(tensor):
        raise CheckpointError(
            f"{flat_key(path)} has the placements {tensor.placements}, which cannot be saved: "
            "redistribute it to Shard or Replicate first"
        )
    return tuple(splits)


def make_marker(mesh: DeviceMesh, splits: tuple[ShardSpec, ...], personal: bool) -> TensorMarker:
    names = tuple(mesh.mesh_dim_names) if mesh.mesh_dim_names else None
    is_cuda = mesh.device_type == "cuda"
    return TensorMarker(int(mesh.mesh.min()), personal, is_cuda, splits, tuple(mesh.shape), names)


def replica_ranks(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> tuple[int, ...]:
    """Returns the ranks that have the same shard as this one, in order."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return ()
    axes = zip(coordinate, placements, strict=True)
    place = tuple(slice(None) if isinstance(how, Replicate) else index for index, how in axes)
    return tuple(sorted(mesh.mesh[place].flatten().tolist()))


def empty_dtensor(
    shape: list[int], dtype: torch.dtype, mesh: DeviceMesh, splits: Sequence[ShardSpec]
) -> DTensor:
    local_shape = [0]
    if (coordinate := mesh.get_coordinate()) is not None:
        local_shape, _ = _local_layout(tuple(shape), mesh.shape, tuple(coordinate), tuple(splits))
    local = torch.empty(local_shape, dtype=dtype, device=mesh.device_type)
    stride = torch.empty(shape, device="meta").stride()
    placements = list(map(_placement, splits))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def _placement(split: ShardSpec) -> Placement:
    if split is None:
        return Replicate()
    dim, split_factor = split
    if split_factor == 1:
        return Shard(dim)
    return torch_private.StridedShard(dim, split_factor=split_factor)


@functools.lru_cache(maxsize=1024)
def _local_layout(
    shape: tuple[int, ...],
    mesh_shape: tuple[int, ...],
    coordinate: tuple[int, ...],
    splits: tuple[ShardSpec, ...],
) -> tuple[list[int], list[ShardRegion]]:
    """Returns the shape and the regions of the shard at a coordinate of the mesh."""
    cuts: list[list[_MeshSplit]] = [[] for _ in shape]
    for parts, index, split in zip(mesh_shape, coordinate, splits, strict=True):
        if split:
            cuts[split[0]].append(_MeshSplit(parts, index, split[1]))
    bands_by_dim = [
        _apply_splits([range(size)], own) for size, own in zip(shape, cuts, strict=True)
    ]
    found = []
    for bands in itertools.product(*map(_with_local_slices, bands_by_dim)):
        offsets, sizes = [band.start for band, _ in bands], [len(band) for band, _ in bands]
        found.append(ShardRegion(offsets, sizes, tuple(local for _, local in bands)))
    return list(map(_total_length, bands_by_dim)), found


def _apply_splits(bands: list[range], cuts: list[_MeshSplit]) -> list[range]:
    if not cuts:
        return bands
    first, *later = cuts
    if first.split_factor > 1 and first.split_factor == math.prod(cut.num_chunks for cut in later):
        # This is how FSDP records that it splits what tensor parallelism has already split.
        return _chunk_ranges(_apply_splits(bands, later), first.num_chunks, first.index)
    sections = [
        _chunk_ranges(bands, first.split_factor, index) for index in range(first.split_factor)
    ]
    own = [
        band
        for section in sections
        for band in _chunk_ranges(section, first.num_chunks, first.index)
    ]
    return _apply_splits(own, later)


def _chunk_ranges(bands: list[range], parts: int, index: int) -> list[range]:
    """Returns one part of the bands, which are divided as `torch.chunk` divides a dimension."""
    size = -(-_total_length(bands) // parts)
    start, stop = index * size, (index + 1) * size
    found = []
    for band in bands:
        if part := band[max(0, start) : max(0, stop)]:
            found.append(part)
        start, stop = start - len(band), stop - len(band)
    return found


def _total_length(bands: list[range]) -> int:
    return sum(map(len, bands))


def _with_local_slices(bands: list[range]) -> list[tuple[range, slice]]:
    """An empty shard still gets one band, so that its tensor's shape and dtype are saved."""
    found, start = [], 0
    for band in bands or [range(0)]:
        found.append((band, slice(start, start + len(band))))
        start += len(band)
    return found
