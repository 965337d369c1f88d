"""Works out which parts of a whole tensor this rank's shard of a DTensor holds.

Under a strided placement a shard is several separate bands of rows. DCP's own helper describes
every shard as one box, which is wrong for those.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from elasticd.trainer import torch_private
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.tree import Marker, Path, Split, key_of

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Region:
    """A box within the whole tensor, and where it lies within the local shard."""

    offsets: list[int]
    sizes: list[int]
    local: Box


@dataclass(frozen=True)
class _Cut:
    """One mesh dimension's division of a tensor dimension."""

    parts: int
    index: int  # of this rank's part
    split_factor: int


def regions(path: Path, tensor: torch.Tensor) -> list[Region]:
    """Returns none if this rank is outside the tensor's mesh. Raises `CheckpointError`."""
    shape = list(tensor.shape)
    if not isinstance(tensor, DTensor):
        return [Region([0] * len(shape), shape, tuple(slice(0, size) for size in shape))]
    splits = splits_of(path, tensor)
    if tensor.device_mesh.get_coordinate() is None:
        return []
    rows = _local_rows(shape, tensor.device_mesh, splits)
    local_shape = list(torch_private.local_shard(tensor).shape)
    if local_shape != (expected := list(map(_count, rows))):
        raise CheckpointError(
            f"{key_of(path)} has a shard of shape {local_shape} where its placements give "
            f"{expected}: split it as distribute_tensor does"
        )
    found = []
    for bands in itertools.product(*map(_with_local_slices, rows)):
        offsets, sizes = [band.start for band, _ in bands], [len(band) for band, _ in bands]
        found.append(Region(offsets, sizes, tuple(local for _, local in bands)))
    return found


def splits_of(path: Path, tensor: DTensor) -> tuple[Split, ...]:
    """Raises `CheckpointError` for a placement that is neither a replica nor a shard."""
    splits: list[Split] = []
    for placement in tensor.placements:
        if type(placement) is Replicate:
            splits.append(None)
        elif type(placement) is Shard:
            splits.append((placement.dim % tensor.dim(), 1))
        elif type(placement) is torch_private.StridedShard:
            splits.append((placement.dim % tensor.dim(), int(placement.split_factor)))
    if len(splits) != len(tensor.placements) or torch_private.has_own_shard_order(tensor):
        raise CheckpointError(
            f"{key_of(path)} has the placements {tensor.placements}, which cannot be saved: "
            "redistribute it to Shard or Replicate first"
        )
    return tuple(splits)


def marker_of(path: Path, tensor: DTensor, personal: bool = False) -> Marker:
    mesh = tensor.device_mesh
    names = tuple(mesh.mesh_dim_names) if mesh.mesh_dim_names else None
    group, splits = int(mesh.mesh.min()), splits_of(path, tensor)
    return Marker(group, personal, mesh.device_type == "cuda", splits, tuple(mesh.shape), names)


def holders(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> tuple[int, ...]:
    """Returns the ranks that have the same shard as this one, in order."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return ()
    axes = zip(coordinate, placements, strict=True)
    place = tuple(slice(None) if isinstance(how, Replicate) else index for index, how in axes)
    return tuple(sorted(mesh.mesh[place].flatten().tolist()))


def empty(
    shape: list[int], dtype: torch.dtype, mesh: DeviceMesh, splits: Sequence[Split]
) -> DTensor:
    is_member = mesh.get_coordinate() is not None
    local_shape = list(map(_count, _local_rows(shape, mesh, splits))) if is_member else [0]
    local = torch.empty(local_shape, dtype=dtype, device=mesh.device_type)
    stride = torch.empty(shape, device="meta").stride()
    placements = list(map(_placement, splits))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def _placement(split: Split) -> Placement:
    if split is None:
        return Replicate()
    dim, split_factor = split
    if split_factor == 1:
        return Shard(dim)
    return torch_private.StridedShard(dim, split_factor=split_factor)


def _local_rows(shape: list[int], mesh: DeviceMesh, splits: Sequence[Split]) -> list[list[range]]:
    """Returns, for each tensor dimension, the bands of indices that this rank holds."""
    cuts: list[list[_Cut]] = [[] for _ in shape]
    for parts, index, split in zip(mesh.shape, mesh.get_coordinate() or (), splits, strict=True):
        if split:
            cuts[split[0]].append(_Cut(parts, index, split[1]))
    return [_apply([range(size)], own) for size, own in zip(shape, cuts, strict=True)]


def _apply(bands: list[range], cuts: list[_Cut]) -> list[range]:
    if not cuts:
        return bands
    first, *later = cuts
    if first.split_factor > 1 and first.split_factor == math.prod(cut.parts for cut in later):
        # This is how FSDP records that it splits what tensor parallelism has already split.
        return _chunk(_apply(bands, later), first.parts, first.index)
    sections = [_chunk(bands, first.split_factor, index) for index in range(first.split_factor)]
    own = [band for section in sections for band in _chunk(section, first.parts, first.index)]
    return _apply(own, later)


def _chunk(bands: list[range], parts: int, index: int) -> list[range]:
    """Returns one part of the bands, which are divided as `torch.chunk` divides a dimension."""
    size = -(-_count(bands) // parts)
    start, stop = index * size, (index + 1) * size
    found = []
    for band in bands:
        if part := band[max(0, start) : max(0, stop)]:
            found.append(part)
        start, stop = start - len(band), stop - len(band)
    return found


def _count(bands: list[range]) -> int:
    return sum(map(len, bands))


def _with_local_slices(bands: list[range]) -> list[tuple[range, slice]]:
    """An empty shard still gets one band, so that its tensor's shape and dtype are saved."""
    found, start = [], 0
    for band in bands or [range(0)]:
        found.append((band, slice(start, start + len(band))))
        start += len(band)
    return found
