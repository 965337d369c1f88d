"""Gets and sets the state of the user's objects, and of the global random number generators."""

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
    """The objects that were given to a Checkpointer, by name."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects: dict[str, Any] = {}  # without their wrappers
        self.wrappers: dict[str, frozenset[type[StateWrapper]]] = {}
        self.modules: dict[str, ModuleState] = {}
        self.optimizers: dict[str, Optimizer] = {}
        # For each optimizer: its parameters by name, and the modules that provide those names.
        self._parameter_names: dict[str, dict[str, torch.Tensor]] = {}
        self._modules_for_names: dict[str, dict[str, ModuleState]] = {}
        for name, given in objects.items():
            value, self.wrappers[name] = unwrap(given)
            _validate_entry(name, value)
            self.objects[name] = value
            if isinstance(value, nn.Module):
                self.modules[name] = ModuleState(value)
            elif isinstance(value, Optimizer):
                self.optimizers[name] = value
                self._modules_for_names[name] = self.modules
                # The first call caches the values, before a step or a restore can change them.
                optimizers.initial_hyperparameters(value)

    @classmethod
    def combine(cls, states: Mapping[str, "StatefulObjects"]) -> "StatefulObjects":
        """Merges states under name prefixes. The keys within each object stay the same."""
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
        """Returns an object's state dict. The tensors in it are the live ones, not copies."""
        value = self.objects[name]
        if name in self.modules:
            return self.modules[name].get_state()
        if name in self.optimizers:
            return optimizers.get_state(value, list(self.optimizer_parameters(name)))
        return value.state_dict() if has_state_dict(value) else plain_values.get_state(value)

    def set_state(self, name: str, state: Any, keep_dtypes: bool = True) -> None:
        """Loads a state dict. With `keep_dtypes`, buffers and optimizer state are not cast."""
        value = self.objects[name]
        if name in self.modules:
            self.modules[name].set_state(state, keep_dtypes)
        elif name in self.optimizers:
            optimizers.set_state(value, list(self.optimizer_parameters(name)), state, keep_dtypes)
        elif has_state_dict(value):
            value.load_state_dict(state)
        else:
            module_tensors = {
                plain_values.storage_id(tensor)
                for module in self.modules.values()
                for tensor in module.get_state().values()
            }
            plain_values.set_state(value, state, reserved=module_tensors)

    def optimizer_parameters(self, name: str) -> dict[str, torch.Tensor]:
        """Returns an optimizer's parameters by name, in the optimizer's order."""
        parameters = optimizers.parameters(self.optimizers[name])
        named = self._parameter_names.get(name, {})
        if list(map(id, named.values())) != list(map(id, parameters)):
            named = _name_parameters(self._modules_for_names[name], parameters)
            self._parameter_names[name] = named
        return named


def _name_parameters(
    modules: dict[str, ModuleState], parameters: list[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Names each parameter by its FQN, with its module's name in front if there are several."""
    wanted_ids = set(map(id, parameters))
    locations: dict[int, tuple[str, str]] = {}  # module name and FQN, by the parameter's id
    for module_name, module in modules.items():
        for fqn, parameter in module.named_parameters().items():
            if id(parameter) in wanted_ids:
                locations.setdefault(id(parameter), (module_name, fqn))
    spans_modules = len({module_name for module_name, _ in locations.values()}) > 1
    names = {
        parameter_id: f"{module_name}.{fqn}" if spans_modules else fqn
        for parameter_id, (module_name, fqn) in locations.items()
    }
    return {names.get(id(p), f"parameter{index}"): p for index, p in enumerate(parameters)}


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _validate_entry(name: object, value: Any) -> None:
    if not isinstance(name, str) or not name or "." in name:
        raise ValueError(f"{name!r} is not a valid key of the state: use a string without dots")
    if not (has_state_dict(value) or plain_values.is_supported(value)):
        raise TypeError(
            f"{name!r} is a {type(value).__name__}, which cannot be restored in place: keep it in "
            "a dict, and give the Checkpointer that dict"
        )


def get_rng_states() -> dict[str, Any]:
    """Returns the states of the global generators of Python, numpy, torch and CUDA.

    The Mersenne Twister words go into tensors, because `weights_only=True` loads lists slowly.
    """
    version, python_words, gauss_next = random.getstate()
    algorithm, numpy_words, *numpy_position = np.random.get_state()
    return {
        "python": (version, torch.from_numpy(np.array(python_words, np.int64)), gauss_next),
        "numpy": (algorithm, torch.from_numpy(np.array(numpy_words, np.int64)), *numpy_position),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_rng_states(states: dict[str, Any]) -> None:
    version, python_words, gauss_next = states["python"]
    random.setstate((version, tuple(python_words.tolist()), gauss_next))
    algorithm, numpy_words, *numpy_position = states["numpy"]
    np.random.set_state((algorithm, numpy_words.numpy(), *numpy_position))
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])
