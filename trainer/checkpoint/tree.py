"""Walks a nested state dict, and names its leaves just as DCP does.

A skeleton is such a tree with a marker in place of each tensor. It keeps what DCP's flat keys
lose: keys that are not strings, empty containers, and state that a fresh object does not have yet.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

Path = tuple[str | int, ...]

_MARK = "elasticd: tensor"


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def marker(shard_dims: list[int | None] | None) -> tuple[str, list[int | None] | None]:
    """For a DTensor, `shard_dims` has the dimension that each axis of its mesh splits."""
    return _MARK, shard_dims


def is_marker(value: object) -> bool:
    return type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] == _MARK


def map_leaves(tree: Any, function: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if isinstance(tree, Mapping):
        items = {key: map_leaves(value, function, (*path, str(key))) for key, value in tree.items()}
        return type(tree)(items) if type(tree) in (OrderedDict, Counter) else items  # type: ignore[call-arg]
    if _has_branches(tree):
        return [map_leaves(value, function, (*path, index)) for index, value in enumerate(tree)]
    return function(path, tree)


def leaves(tree: Any, path: Path = ()) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    map_leaves(tree, found.__setitem__, path)
    return found


def _has_branches(value: object) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, Mapping | torch.Tensor) or is_marker(item) or _has_branches(item)
        for item in value
    )
