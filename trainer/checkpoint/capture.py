"""Decides what of the live state goes into this rank's snapshot.

a DTensor's shard              saved by the first rank that holds it
a weight that all ranks have   saved by rank 0
anything else                  saved by every rank, since it may differ: buffers, small state
"""

import pickle
from collections import defaultdict
from typing import Any

import torch
import xxhash
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from elasticd.trainer.checkpoint import snapshot, tree
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.snapshot import Chunk
from elasticd.trainer.checkpoint.stateful import State, get_generators
from elasticd.trainer.checkpoint.torch_private import shard_offsets


class Capturer:
    def __init__(self, state: State, ranks: Ranks) -> None:
        self._state = state
        self._ranks = ranks
        self._checked = False
        self._saved_by_each: list[str] = []
        self.weight_digests: dict[str, str] = {}  # by object, as they were at the first save

    def capture(self) -> tuple[list[tuple[Chunk, torch.Tensor]], bytes]:
        """Returns the live tensors to copy, and the small state. The first call is collective."""
        states = {name: self._state.get(name) for name in self._state.objects}
        _check_leaves(states)  # every time: a schedule may turn a float into numpy's after warm-up
        if not self._checked:
            self.weight_digests = self._digest_weights(states)
            self._saved_by_each = self._find_unequal_weights()
            self._checked = True
        tensors: list[tuple[Chunk, torch.Tensor]] = []

        def take(path: tree.Path, value: Any) -> Any:
            if isinstance(value, DTensor):
                shard_dims = _shard_dims(path, value)
                if _is_first_holder(value):
                    shard = value.to_local()
                    tensors.append((_chunk(path, value, shard, shard_offsets(value), False), shard))
                return tree.marker(shard_dims)
            if isinstance(value, torch.Tensor):
                personal = path[0] in self._saved_by_each or not self._state.is_weight(path)
                if personal or self._ranks.rank == 0:
                    tensors.append((_chunk(path, value, value, [0] * value.dim(), personal), value))
                return tree.marker(None)
            return value

        with torch.no_grad():
            skeleton = tree.map_leaves(states, take)
        return tensors, snapshot.dump({"skeleton": skeleton, "generators": get_generators()})

    def _digest_weights(self, states: dict[str, Any]) -> dict[str, str]:
        """Tensor and pipeline parallelism by hand look like replicas, but are not."""
        if self._ranks.size == 1:
            return {}
        digests: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        for path, value in tree.leaves(states).items():
            plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
            if plain and self._state.is_weight(path):
                data = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
                digests[str(path[0])].update(tree.key_of(path).encode())
                digests[str(path[0])].update(data.numpy())
        return {name: digest.hexdigest() for name, digest in digests.items()}

    def _find_unequal_weights(self) -> list[str]:
        if not self._ranks.can_talk:  # each saves its own, and the writer finds out if they differ
            return list(self.weight_digests)
        return snapshot.differing(self._ranks.gather(self.weight_digests))


def _chunk(
    path: tree.Path, whole: torch.Tensor, part: torch.Tensor, offsets: list[int], personal: bool
) -> Chunk:
    dtype = str(whole.dtype).removeprefix("torch.")
    return Chunk(path, dtype, list(whole.shape), offsets, list(part.shape), personal)


def _shard_dims(path: tree.Path, tensor: DTensor) -> list[int | None]:
    if any(placement.is_partial() for placement in tensor.placements):
        raise CheckpointError(
            f"{tree.key_of(path)} is a partial sum: redistribute it before saving"
        )
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def _is_first_holder(tensor: DTensor) -> bool:
    coordinate = tensor.device_mesh.get_coordinate()
    return coordinate is not None and not any(
        index and isinstance(placement, Replicate)
        for index, placement in zip(coordinate, tensor.placements, strict=True)
    )


def _check_leaves(states: dict[str, Any]) -> None:
    """Refuses now what could not be restored later."""
    keys = set()
    for path, value in tree.leaves(states).items():
        key = tree.key_of(path)
        if key in keys:
            raise CheckpointError(f"two entries of the state are both called {key}: rename one")
        keys.add(key)
        if not _can_be_restored(value):
            raise CheckpointError(
                f"{key} holds a {type(value).__module__}.{type(value).__name__} that cannot be "
                "restored safely: have state_dict() return dense tensors, numbers, strings, and "
                "lists and dicts of those"
            )


def _can_be_restored(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        plain = type(value) in (torch.Tensor, nn.Parameter, DTensor)
        return plain and value.layout == torch.strided and not (value.is_quantized or value.is_meta)
    try:
        if type(value) not in (int, float, bool, str, type(None)):
            snapshot.load(snapshot.dump(value))
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True
