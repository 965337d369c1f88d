"""All that the library needs of torch's private API."""

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.tensor import DTensor

# Attributes under which torch.compile and activation checkpointing keep the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `to_local`, this costs nothing."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def shard_offsets(tensor: DTensor) -> list[int]:
    """Where this rank's shard starts in the whole tensor."""
    (chunk,) = tensor.__create_chunk_list__()
    return list(chunk.offsets)


def storage_info(file: str, start: int, length: int) -> object:
    """The record by which DCP's own reader finds an item."""
    return _StorageInfo(file, start, length)
