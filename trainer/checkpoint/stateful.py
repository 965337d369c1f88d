"""Gets the state out of the user's objects and puts it back, under DCP's customary names.

torch's `get_optimizer_state_dict` is not used, since it takes a step on an optimizer that has no
state yet, and leaves the state out if there are gradients.
"""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import set_model_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.tree import Path
from elasticd.trainer.torch_private import WRAPPER_ATTRIBUTES, Unplanned


class State:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        for name, value in objects.items():
            if not isinstance(name, str) or not name or "." in name:
                raise ValueError(
                    f"{name!r} cannot name a part of the state: use a word without dots"
                )
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(
                    f"{name!r} is a {type(value).__name__}, which has no state_dict and "
                    "load_state_dict: wrap it in an object that has"
                )
        self.objects = dict(objects)
        self._names: dict[str, dict[str, str]] = {}  # by object: its own keys, and DCP's
        self._parameters = {
            name: dict(_named_parameters(value))
            for name, value in objects.items()
            if isinstance(value, nn.Module)
        }

    def peek(self, name: str) -> Any:
        """Its tensors are the live ones."""
        value = self.objects[name]
        if isinstance(value, nn.Module):
            return self._module_state(name, value)
        if isinstance(value, Optimizer):
            return _rename(value.state_dict(), dict(enumerate(self.parameters_of(value))))
        return value.state_dict()

    def set(self, name: str, state: Any) -> None:
        value = self.objects[name]
        if isinstance(value, nn.Module):
            with Unplanned():
                set_model_state_dict(value, state)
        elif isinstance(value, Optimizer):
            numbers = {key: number for number, key in enumerate(self.parameters_of(value))}
            saved = [key for group in state["param_groups"] for key in group["params"]]
            if saved != list(numbers):
                odd = sorted(set(saved) ^ set(numbers))[:3] or "the same, in another order"
                raise CheckpointError(f"it was saved for other parameters ({odd})")
            value.load_state_dict(_rename(state, numbers))
        else:
            value.load_state_dict(state)

    def _module_state(self, name: str, module: nn.Module) -> dict[str, Any]:
        """As from `get_model_state_dict`, which takes longer than a small snapshot."""
        own = module.state_dict(keep_vars=True)
        names = self._names.get(name, {})
        if names.keys() != own.keys():
            names = self._names[name] = {key: _unwrapped(module, key) for key in own}
        return {names[key]: value for key, value in own.items()}

    def parameters_of(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        """By name, in the optimizer's own order."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        wanted = set(map(id, parameters))
        places: dict[int, tuple[str, str]] = {}
        for module, named in self._parameters.items():
            for key, parameter in named.items():
                if id(parameter) in wanted:
                    places.setdefault(id(parameter), (module, key))
        several = len({module for module, _ in places.values()}) > 1
        names = {i: ".".join(place) if several else place[1] for i, place in places.items()}
        return {names.get(id(p), f"parameter{n}"): p for n, p in enumerate(parameters)}

    def is_weight(self, path: Path) -> bool:
        """Is this a parameter or an optimizer's state, which data-parallel ranks keep equal?"""
        name = str(path[0])
        if name in self._parameters:
            return path[1] in self._parameters[name]
        return isinstance(self.objects[name], Optimizer)


def _named_parameters(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    if isinstance(module, FSDPModule):
        module.reshard()  # while gathered, it shows other parameters than the optimizer holds
    for name, parameter in module.named_parameters(recurse=False):
        yield prefix + name, parameter
    for name, child in module.named_children():
        yield from _named_parameters(child, prefix if _wraps(module, name) else f"{prefix}{name}.")


def _unwrapped(module: object, key: str) -> str:
    words = []
    for word in key.split("."):
        words += [] if _wraps(module, word) else [word]
        module = getattr(module, word, None)
    return ".".join(words)


def _wraps(module: object, child: str) -> bool:
    is_ddp = isinstance(module, DistributedDataParallel)
    return child in WRAPPER_ATTRIBUTES or (is_ddp and child == "module")


def _rename(state: dict[str, Any], names: Mapping[Any, Any]) -> dict[str, Any]:
    groups = [{**g, "params": [names[key] for key in g["params"]]} for g in state["param_groups"]]
    entries = {names.get(key, key): value for key, value in state["state"].items()}
    return {**state, "state": entries, "param_groups": groups}


def get_generators() -> dict[str, Any]:
    """Words are kept as tensors, since a thousand numbers are slow to load safely."""
    (version, own, gauss), (kind, words, *rest) = random.getstate(), np.random.get_state()
    return {
        "python": (version, torch.from_numpy(np.array(own, np.int64)), gauss),
        "numpy": (kind, torch.from_numpy(np.array(words, np.int64)), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_generators(states: dict[str, Any]) -> None:
    (version, own, gauss), (kind, words, *rest) = states["python"], states["numpy"]
    random.setstate((version, tuple(own.tolist()), gauss))
    np.random.set_state((kind, words.numpy(), *rest))
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])
