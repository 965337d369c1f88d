"""Finds the modules, optimizers and other objects that a user's own state object refers to."""

import contextlib
import inspect
import itertools
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_MAX_DEPTH = 4
_ITEMS_PER_CONTAINER = 256  # an object may hold an entire dataset


def reachable_objects(objects: Iterable[Any]) -> list[Any]:
    """Returns the objects, and what their attributes and containers hold, a few levels deep."""
    level = list(objects)
    level += [used for value in level for used in _used_by_state_dict(value)]
    found = {id(value): value for value in level}
    for _ in range(_MAX_DEPTH):
        children = {id(child): child for parent in level for child in _children(parent)}
        level = [child for identity, child in children.items() if identity not in found]
        found.update(children)
    return list(found.values())


def _used_by_state_dict(value: Any) -> list[Any]:
    """Returns the globals and closure variables that the value's `state_dict` method uses."""
    if not isinstance(value, nn.Module | Optimizer | LRScheduler):
        with contextlib.suppress(TypeError, ValueError):  # `state_dict` is not a Python function
            variables = inspect.getclosurevars(getattr(value, "state_dict", None))  # type: ignore[arg-type]
            return [*variables.nonlocals.values(), *variables.globals.values()]
    return []


def _children(parent: Any) -> Iterable[Any]:
    if isinstance(parent, nn.Module | torch.Tensor | type | ModuleType):
        return ()
    if isinstance(parent, dict):
        return itertools.islice(parent.values(), _ITEMS_PER_CONTAINER)
    if isinstance(parent, list | tuple):
        return parent[:_ITEMS_PER_CONTAINER]
    attributes = getattr(parent, "__dict__", {})
    skipped: tuple[str, ...] = ()
    if isinstance(parent, LRScheduler):
        skipped = ("optimizer",)  # a scheduler does not save its optimizer
    elif isinstance(parent, Optimizer):
        skipped = ("state", "param_groups")
    return [value for name, value in attributes.items() if name not in skipped]
