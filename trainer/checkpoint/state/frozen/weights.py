"""Saves a digest in place of each frozen weight that the script builds again at a restart.

A weight is left out only while its bits are those that it had when the Checkpointer was created.
Each snapshot reads all of it to check that, because torch does not count a write through `.data`.
A restore requires the restarted script to have built a weight with the same digest.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.tensor import DTensor

from elasticd.trainer.checkpoint import digest
from elasticd.trainer.checkpoint.errors import IncompatibleStateError
from elasticd.trainer.checkpoint.state import leaf_codec, subclasses
from elasticd.trainer.checkpoint.state.frozen import selection
from elasticd.trainer.torch_private import local_shard

_PLACEHOLDER_PREFIX = "elasticd: frozen "

# For each model, the keys that have caused a refusal. A later Checkpointer saves those weights, so
# that the next restart is not refused too.
_not_rebuilt: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class _TensorDigest(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]  # of the full tensor
    value: int


_DigestsByKey = dict[str, list[_TensorDigest]]  # a quantized weight has several tensors


class FrozenWeights:
    """The weights of one model that are left out of its saved state."""

    def __init__(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """Digests the frozen weights in the model's state dict. Collective if any is sharded."""
        self._not_rebuilt = _not_rebuilt.setdefault(model, set())
        self._initial = _digest_local(state, selection.select_omitted(state))
        self._host_hashes = _hash_on_host(state, self._initial)
        self._placeholders = {
            key: _PLACEHOLDER_PREFIX + xxhash.xxh3_64_hexdigest(_canonical(digests))
            for key, digests in _add_up_shards(state, self._initial).items()
        }
        self._changed: set[str] = set()  # a weight stays in here, so that the layout stays the same

    def omit_unchanged(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the state dict with a placeholder for each weight that a restart rebuilds."""
        keys = self._initial.keys() - self._changed - self._not_rebuilt
        frozen = [key for key in keys if not getattr(state.get(key), "requires_grad", True)]
        unchanged = self._unchanged(state, frozen)
        self._changed |= keys - unchanged
        return {k: self._placeholders[k] if k in unchanged else v for k, v in state.items()}

    def check_rebuilt(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
        """Raises `IncompatibleStateError` unless `live` has the weights that `saved` omits."""
        omitted = omitted_keys(saved)
        matching = [key for key in omitted if self._placeholders.get(key) == saved[key]]
        if differing := sorted(set(omitted) - self._unchanged(live, matching)):
            self._not_rebuilt.update(differing)
            more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
            raise IncompatibleStateError(
                f"the frozen weights were not saved, and the script has not built the same ones "
                f"again ({differing[0]}{more}). Load and freeze the same base model before "
                "creating the Checkpointer, and seed any random initialization"
            )

    def _unchanged(self, state: Mapping[str, Any], keys: Iterable[str]) -> set[str]:
        present = [key for key in keys if isinstance(state.get(key), torch.Tensor)]
        same = {key for key, _ in _hash_on_host(state, present).items() & self._host_hashes.items()}
        current = _digest_local(state, [key for key in present if key not in same])
        return same | {key for key, digests in current.items() if digests == self._initial[key]}


def omitted_keys(saved: Any) -> list[str]:
    """Returns the keys of the placeholders in an object's saved state."""
    items = saved.items() if isinstance(saved, Mapping) else ()
    return [key for key, v in items if type(v) is str and v.startswith(_PLACEHOLDER_PREFIX)]


def _hash_on_host(state: Mapping[str, Any], keys: Iterable[str]) -> dict[str, tuple[Any, ...]]:
    """Hashes the ordinary weights in host memory, where xxHash is faster than the digest."""
    hash_of = functools.cache(leaf_codec.tensor_digest)  # tensors are compared by identity
    shards = {key: local_shard(state[key]) for key in keys}
    return {
        key: (shard.dtype, shard.shape, hash_of(shard))
        for key, shard in shards.items()
        if shard.is_cpu and type(shard) in subclasses.ORDINARY_TYPES
    }


def _digest_local(state: Mapping[str, Any], keys: list[str]) -> _DigestsByKey:
    """Digests this rank's shards. Tied weights are read once."""
    parts = {id(state[key]): selection.inner_tensors(state[key]) for key in keys}
    shards = (
        (local_shard(tensor), selection.shard_offset(tensor) or 0)
        for tensors in parts.values()
        for tensor in tensors
    )
    values = iter(digest.digest_shards(shards))
    by_id = {
        identity: [_TensorDigest(t.dtype, tuple(t.shape), next(values)) for t in tensors]
        for identity, tensors in parts.items()
    }
    return {key: by_id[id(state[key])] for key in keys}


def _add_up_shards(state: Mapping[str, Any], local: _DigestsByKey) -> _DigestsByKey:
    """Returns the digests of the full tensors, which are the same at any world size."""
    keys_by_group: dict[tuple[Any, int], list[str]] = defaultdict(list)
    for key in local:
        tensor = next(iter(selection.inner_tensors(state[key])), None)
        if isinstance(tensor, DTensor) and subclasses.shard_position(tensor):
            mesh = tensor.device_mesh
            is_split = [p.is_shard() and mesh.size(n) > 1 for n, p in enumerate(tensor.placements)]
            keys_by_group[mesh, is_split.index(True)].append(key)
    full = dict(local)
    for (mesh, dimension), keys in keys_by_group.items():
        # The halves are summed separately, so that no backend has to wrap around.
        halves = [divmod(local[key][0].value, 2**32) for key in keys]
        sums = torch.tensor(halves, dtype=torch.int64, device=mesh.device_type)
        dist.all_reduce(sums, group=mesh.get_group(dimension))
        for key, (high, low) in zip(keys, sums.tolist(), strict=True):
            full[key] = [local[key][0]._replace(value=(high * 2**32 + low) % digest.MODULUS)]
    return full


def _canonical(digests: list[_TensorDigest]) -> bytes:
    return " ".join(f"{dtype} {list(shape)} {value}" for dtype, shape, value in digests).encode()
