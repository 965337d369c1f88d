"""Gets the state out of the user's objects and puts it back, under DCP's customary names."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from elasticd.trainer.checkpoint.state import optimizers, plain_values
from elasticd.trainer.checkpoint.state.modules import ModuleState
from elasticd.trainer.checkpoint.state.wrappers import StateWrapper, unwrap


class StatefulObjects:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects: dict[str, Any] = {}  # without their wrappers
        self.wrappers: dict[str, frozenset[type[StateWrapper]]] = {}
        self.modules: dict[str, ModuleState] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self._parameter_names: dict[str, dict[str, torch.Tensor]] = {}  # by optimizer
        self._modules_for_names: dict[str, dict[str, ModuleState]] = {}  # by optimizer
        for name, given in objects.items():
            value, self.wrappers[name] = unwrap(given)
            _validate_entry(name, value)
            self.objects[name] = value
            if isinstance(value, nn.Module):
                self.modules[name] = ModuleState(value)
            elif isinstance(value, Optimizer):
                self.optimizers[name] = value
                self._modules_for_names[name] = self.modules
                optimizers.initial_hyperparameters(value)  # records them before a step or a restore

    @classmethod
    def combine(cls, states: Mapping[str, "StatefulObjects"]) -> "StatefulObjects":
        """Joins states under name prefixes. Each object is saved as its own state saves it."""
        combined = cls({})
        for prefix, state in states.items():
            for name, value in state.objects.items():
                combined.objects[prefix + name] = value
                combined.wrappers[prefix + name] = state.wrappers[name]
            for name, module in state.modules.items():
                combined.modules[prefix + name] = module
            for name, optimizer in state.optimizers.items():
                combined.optimizers[prefix + name] = optimizer
                combined._modules_for_names[prefix + name] = state._modules_for_names[name]
        return combined

    def get_state(self, name: str) -> Any:
        """Returns an object's state. Its tensors are the live ones."""
        value = self.objects[name]
        if name in self.modules:
            return self.modules[name].get_state()
        if name in self.optimizers:
            return optimizers.get_state(value, list(self.optimizer_parameters(name)))
        return value.state_dict() if has_state_dict(value) else plain_values.get_state(value)

    def set_state(self, name: str, state: Any, keep_dtypes: bool = True) -> None:
        """Without `keep_dtypes`, buffers and optimizer state are cast as torch casts them."""
        value = self.objects[name]
        if name in self.modules:
            self.modules[name].set_state(state, keep_dtypes)
        elif name in self.optimizers:
            optimizers.set_state(value, list(self.optimizer_parameters(name)), state, keep_dtypes)
        elif has_state_dict(value):
            value.load_state_dict(state)
        else:
            tensors = [
                tensor for one in self.modules.values() for tensor in one.get_state().values()
            ]
            plain_values.set_state(value, state, reserved={*map(plain_values.storage_id, tensors)})

    def optimizer_parameters(self, name: str) -> dict[str, torch.Tensor]:
        """Returns an optimizer's parameters by name, in its own order."""
        parameters = optimizers.parameters(self.optimizers[name])
        named = self._parameter_names.get(name, {})
        if list(map(id, named.values())) != list(map(id, parameters)):
            named = _name_parameters(self._modules_for_names[name], parameters)
            self._parameter_names[name] = named
        return named


def _name_parameters(
    modules: dict[str, ModuleState], parameters: list[torch.Tensor]
) -> dict[str, torch.Tensor]:
    wanted = {*map(id, parameters)}
    places: dict[int, tuple[str, str]] = {}
    for module_name, module in modules.items():
        for key, parameter in module.named_parameters().items():
            if id(parameter) in wanted:
                places.setdefault(id(parameter), (module_name, key))
    several = len({module_name for module_name, _ in places.values()}) > 1
    names = {i: ".".join(place) if several else place[1] for i, place in places.items()}
    return {names.get(id(p), f"parameter{n}"): p for n, p in enumerate(parameters)}


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _validate_entry(name: object, value: Any) -> None:
    if not isinstance(name, str) or not name or "." in name:
        raise ValueError(f"{name!r} cannot name a part of the state: use a word without dots")
    if not (has_state_dict(value) or plain_values.is_supported(value)):
        raise TypeError(
            f"{name!r} is a {type(value).__name__}, which cannot be restored in place: keep it in "
            "a dict, and give the Checkpointer that dict"
        )


def get_rng_states() -> dict[str, Any]:
    """Words are kept as tensors, since a thousand numbers are slow to load safely."""
    (version, own, gauss), (kind, words, *rest) = random.getstate(), np.random.get_state()
    return {
        "python": (version, torch.from_numpy(np.array(own, np.int64)), gauss),
        "numpy": (kind, torch.from_numpy(np.array(words, np.int64)), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_rng_states(states: dict[str, Any]) -> None:
    (version, own, gauss), (kind, words, *rest) = states["python"], states["numpy"]
    random.setstate((version, tuple(own.tolist()), gauss))
    np.random.set_state((kind, words.numpy(), *rest))
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])
