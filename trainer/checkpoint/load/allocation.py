"""Allocates the tensors that a restore reads into, where the live state has none that fit."""

import ctypes
import mmap
from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.sharding import dtensor_layout
from elasticd.trainer.checkpoint.snapshot_format import TensorChunk
from elasticd.trainer.checkpoint.state import tree
from elasticd.trainer.torch_private import Unplanned, local_shard

_HUGE_PAGE_MIN_BYTES = 4 << 20
_LIBC = ctypes.CDLL(None)


class DTensorAllocator:
    """Allocates a DTensor with the mesh and placements of the DTensors in the live state.

    A newly constructed object may lack a saved DTensor, such as the state of an optimizer inside a
    user's own class.
    """

    def __init__(self, tensors: Iterable[DTensor]) -> None:
        self._examples = {(t.device_mesh, t.shape, t.placements): t for t in tensors}

    def __bool__(self) -> bool:
        return bool(self._examples)

    def allocate(self, chunk: TensorChunk, marker: tree.TensorMarker) -> torch.Tensor:
        mesh = _find_mesh(marker, dict.fromkeys(mesh for mesh, _, _ in self._examples))
        by_splits = {
            dtensor_layout.shard_specs(chunk.path, example): example
            for (example_mesh, shape, _), example in self._examples.items()
            if example_mesh == mesh and list(shape) == chunk.shape
        }
        if marker.splits not in by_splits:  # a split factor depends on the size of the mesh
            for splits, example in by_splits.items():
                if _sharded_dims(splits) == _sharded_dims(marker.splits or ()):
                    return allocate(chunk, marker, example)
        return _allocate_on_mesh(mesh, chunk, marker)


def _sharded_dims(splits: Iterable[tree.ShardSpec]) -> list[int | None]:
    return [split[0] if split else None for split in splits]


def allocate(
    chunk: TensorChunk, marker: tree.TensorMarker, like: torch.Tensor | None
) -> torch.Tensor:
    """Returns an empty tensor of the saved shape and dtype, on the device or mesh of `like`."""
    dtype = chunk.torch_dtype
    was_dtensor = marker.splits is not None
    if like is None:
        device = "cuda" if marker.is_cuda and torch.cuda.is_available() else "cpu"
        tensor = torch.empty(chunk.shape, dtype=dtype, device=device)
    elif list(like.shape) == chunk.shape and (chunk.shape or was_dtensor):
        with Unplanned():
            tensor = torch.empty_like(like, dtype=dtype)
    elif isinstance(like, DTensor) and was_dtensor:
        tensor = _allocate_on_mesh(like.device_mesh, chunk, marker)
    else:
        # An optimizer's step count belongs on the CPU. `load_state_dict` moves its other state.
        on_cpu = isinstance(like, nn.Parameter)
        tensor = torch.empty(chunk.shape, dtype=dtype, device="cpu" if on_cpu else like.device)
    _advise_huge_pages(local_shard(tensor))
    return tensor


def _allocate_on_mesh(
    mesh: DeviceMesh | None, chunk: TensorChunk, marker: tree.TensorMarker
) -> torch.Tensor:
    """Returns an empty DTensor with the saved placements."""
    if mesh is None or mesh.ndim != len(marker.splits or ()):
        raise CheckpointError(
            f"{tree.flat_key(chunk.path)} was saved as a DTensor, and no DTensor in the live state "
            "has a matching device mesh"
        )
    return dtensor_layout.empty_dtensor(chunk.shape, chunk.torch_dtype, mesh, marker.splits or ())


def _find_mesh(marker: tree.TensorMarker, meshes: Iterable[DeviceMesh]) -> DeviceMesh | None:
    """Returns the live mesh that corresponds to a saved tensor's mesh, if that is unambiguous."""
    compatible = [
        mesh
        for mesh in meshes
        if mesh.ndim == len(marker.splits or ())
        and marker.mesh_names in (None, tuple(mesh.mesh_dim_names or ()))
    ]
    identical = [
        mesh
        for mesh in compatible
        if (tuple(mesh.shape), int(mesh.mesh.min())) == (marker.mesh_shape, marker.group)
    ]
    if identical:
        return identical[0]
    return compatible[0] if len(compatible) == 1 else None


def _advise_huge_pages(tensor: torch.Tensor) -> None:
    """Asks for huge pages, because faulting in 4 KiB pages would take most of a restore's time."""
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE_MIN_BYTES:
        gap = -tensor.data_ptr() % mmap.PAGESIZE
        start = tensor.data_ptr() + gap
        length = tensor.nbytes - gap
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
