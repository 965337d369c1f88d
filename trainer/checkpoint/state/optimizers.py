"""Gets and sets an optimizer's state with its parameters' names in place of their numbers.

torch's `get_optimizer_state_dict` is not used, since it takes a step on an optimizer that has no
state yet, and leaves the state out if there are gradients.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.state import tree

Hyperparameters = list[dict[str, Any]]  # the hyperparameters of each parameter group

_initial_hyperparameters: weakref.WeakKeyDictionary[Optimizer, Hyperparameters] = (
    weakref.WeakKeyDictionary()
)


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_builtin(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def is_standard_state(state: Any) -> bool:
    """Returns whether a state dict has the form that `Optimizer.state_dict` gives."""
    return isinstance(state, dict) and {"state", "param_groups"} <= state.keys()


def get_state(optimizer: Optimizer, names: list[str]) -> Any:
    if local := _local_optimizer(optimizer):
        groups = [_without_parameters(group) for group in optimizer.param_groups]
        return {"local": get_state(local, _local_names(optimizer, local, names)), "groups": groups}
    state = optimizer.state_dict()
    return _rename_parameters(state, dict(enumerate(names))) if is_standard_state(state) else state


def set_state(optimizer: Optimizer, names: list[str], state: Any, keep_dtypes: bool) -> None:
    if local := _local_optimizer(optimizer):
        set_state(local, _local_names(optimizer, local, names), state["local"], keep_dtypes)
        for group, saved in zip(optimizer.param_groups, state["groups"], strict=True):
            group.update(saved)
        return
    if not is_standard_state(state):
        optimizer.load_state_dict(state)
        return
    saved_names = [name for group in state["param_groups"] for name in group["params"]]
    if saved_names != names:
        odd = sorted(set(saved_names) ^ set(names))[:3] or "the same, in another order"
        raise CheckpointError(f"it was saved for other parameters ({odd})")
    optimizer.load_state_dict(
        _rename_parameters(state, {name: index for index, name in enumerate(names)})
    )
    if keep_dtypes:
        for name, parameter in zip(names, parameters(optimizer), strict=True):
            if parameter in optimizer.state and name in state["state"]:
                loaded = optimizer.state[parameter]
                optimizer.state[parameter] = _undo_cast(loaded, state["state"][name])


def initial_hyperparameters(optimizer: Optimizer) -> Hyperparameters:
    """Returns the hyperparameters that the run began with, before a schedule changed them."""
    if optimizer not in _initial_hyperparameters:
        _initial_hyperparameters[optimizer] = [
            _group_hyperparameters(group) for group in optimizer.param_groups
        ]
    return _initial_hyperparameters[optimizer]


def restore_hyperparameters(optimizer: Optimizer, saved: Hyperparameters | None) -> list[str]:
    """Takes over a restored run's first settings, and describes those that the script changed."""
    given, restored = (
        initial_hyperparameters(optimizer),
        list(map(_group_hyperparameters, optimizer.param_groups)),
    )
    if saved is None:  # format 1 has only the current values, and the rate usually has a schedule
        saved = [now | {"lr": own.get("lr")} for now, own in zip(restored, given, strict=False)]
    changes = []
    for index, (own, first, now) in enumerate(zip(given, saved, restored, strict=False)):
        where = f" of group {index}" if len(given) > 1 else ""
        for key, value in own.items():
            if key in first and key in now and value not in (first[key], now[key]):
                changes.append(f"{key}{where} is {now[key]}, not {value}")
    _initial_hyperparameters[optimizer] = saved
    return changes


def _local_optimizer(optimizer: Optimizer) -> Optimizer | None:
    """Returns the optimizer for this rank's share of a `ZeroRedundancyOptimizer`'s parameters.

    The outer one's `state_dict` has only what a collective has last gathered on one rank.
    """
    is_sharded = hasattr(optimizer, "consolidate_state_dict")
    return getattr(optimizer, "optim", None) if is_sharded else None


def _local_names(optimizer: Optimizer, local: Optimizer, names: list[str]) -> list[str]:
    by_id = dict(zip(map(id, parameters(optimizer)), names, strict=True))
    return [by_id[id(parameter)] for parameter in parameters(local)]


def _without_parameters(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _group_hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in group.items()
        if type(value) in tree.SCALAR_TYPES
        or (type(value) is tuple and all(type(item) in tree.SCALAR_TYPES for item in value))
    }


def _undo_cast(loaded: Any, saved: Any) -> Any:
    """Undoes what `load_state_dict` does to the state: it casts tensors to their parameter's
    dtype, which rounds the float32 state of a bfloat16 weight, and it garbles strings."""
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        is_cast = loaded.dtype != saved.dtype and loaded.shape == saved.shape
        return saved.to(loaded.device) if is_cast else loaded
    if type(loaded) is dict and isinstance(saved, dict):
        return {key: _undo_cast(value, saved.get(key)) for key, value in loaded.items()}
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(map(_undo_cast, loaded, saved))
    return saved if isinstance(saved, str) else loaded


def _rename_parameters(state: dict[str, Any], names: Mapping[Any, Any]) -> dict[str, Any]:
    groups = [{**g, "params": [names[key] for key in g["params"]]} for g in state["param_groups"]]
    entries = {names.get(key, key): value for key, value in state["state"].items()}
    return {**state, "state": entries, "param_groups": groups}
