"""Walks a nested state dict, and names its leaves as DCP does.

A skeleton is such a tree with a marker in place of each tensor. It keeps what DCP's flat keys
lose: keys that are not strings, empty containers, and state that a fresh object does not have yet.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch

KeyPath = tuple[str | int, ...]
ShardSpec = (
    tuple[int, int] | None
)  # a mesh dimension's tensor dimension and split factor, if it shards

SCALAR_TYPES = (int, float, bool, str, type(None))
_SCALAR_SET = frozenset(SCALAR_TYPES)
PACKED_TAG = "elasticd: value"  # see values.py
_TENSOR_TAG = "elasticd: tensor"


class TensorMarker(msgspec.Struct, frozen=True, rename={"is_per_rank": "personal"}):
    """Describes a saved tensor. The ranks of one group together hold one whole copy of it."""

    group: int | None = None  # its lowest rank. None in format 1, which had no groups
    is_per_rank: bool = False  # this rank saved its own data, whatever other ranks hold
    is_cuda: bool = False
    splits: tuple[ShardSpec, ...] | None = None  # None unless it is a DTensor
    mesh_shape: tuple[int, ...] | None = None
    mesh_names: tuple[str, ...] | None = None

    def to_leaf(self) -> tuple[str, dict[str, Any]]:
        return _TENSOR_TAG, msgspec.to_builtins(self)

    @classmethod
    def from_leaf(cls, leaf: tuple[str, Any]) -> "TensorMarker":
        details = leaf[1]
        if isinstance(details, dict):
            return msgspec.convert(details, cls)
        if details is None:  # format 1 stored only the dimensions that a DTensor's mesh splits
            return cls()
        return cls(splits=tuple(None if dim is None else (dim, 1) for dim in details))


def flat_key(path: KeyPath) -> str:
    return ".".join(map(str, path))


def is_marker(value: object) -> bool:
    return _tag_of(value) == _TENSOR_TAG


def is_packed(value: object) -> bool:
    return _tag_of(value) == PACKED_TAG


def map_leaves(tree: Any, function: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    if isinstance(tree, torch.Tensor) or type(tree) in _SCALAR_SET:  # most leaves, so test it first
        return function(path, tree)
    if isinstance(tree, Mapping) and _SCALAR_SET.issuperset(map(type, tree)):
        items = {key: map_leaves(value, function, (*path, str(key))) for key, value in tree.items()}
        return type(tree)(items) if type(tree) in (OrderedDict, Counter) else items  # type: ignore[call-arg]
    if _has_branches(tree):
        values = [map_leaves(value, function, (*path, index)) for index, value in enumerate(tree)]
        return tuple(values) if type(tree) is tuple else values
    return function(path, tree)


def flatten(tree: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    found: dict[KeyPath, Any] = {}
    map_leaves(tree, found.__setitem__, path)
    return found


def _tag_of(value: object) -> str | None:
    if type(value) is tuple and len(value) == 2 and type(value[0]) is str:
        return value[0] if value[0] in (_TENSOR_TAG, PACKED_TAG) else None
    return None


def _has_branches(value: Any) -> bool:
    if not (isinstance(value, list) or type(value) is tuple) or _tag_of(value):
        return False
    return any(
        isinstance(item, Mapping | torch.Tensor) or _tag_of(item) or _has_branches(item)
        for item in value
        if type(item) not in SCALAR_TYPES
    )
