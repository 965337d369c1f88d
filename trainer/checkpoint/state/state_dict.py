"""Gets and sets the state of the user's objects, and of the global random number generators."""

import abc
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from elasticd.trainer import torch_private
from elasticd.trainer.checkpoint.errors import IncompatibleStateError
from elasticd.trainer.checkpoint.state import optimizers, plain_values, tree
from elasticd.trainer.checkpoint.state.frozen.weights import FrozenWeights, omitted_keys
from elasticd.trainer.checkpoint.state.modules import ModuleState
from elasticd.trainer.checkpoint.state.reachable import reachable_objects
from elasticd.trainer.checkpoint.state.wrappers import (
    Interchangeable,
    StateWrapper,
    TrainableOnly,
    unwrap,
)
from elasticd.trainer.data_position import DataPosition, is_data_loader


class EngineState(abc.ABC):
    """The state of a framework's engine that owns both the weights and the optimizer.

    Its state dict has the model's parameters as `nn.Parameter`s at the top level, and the
    optimizer's state under the key `optimizer`. A restore writes into the live tensors of those,
    because a second copy might not fit on the GPU.
    """

    model: nn.Module

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def check_state_dict(self, saved: Any) -> None:
        """Raises `IncompatibleStateError` if it cannot load `saved`, which lacks its tensors."""

    @abc.abstractmethod
    def is_replicated(self, path: tree.KeyPath) -> bool:
        """Returns whether all ranks have the same weight at this path of the state dict."""


class StatefulObjects:
    """The objects that were given to a Checkpointer, by name."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects: dict[str, Any] = {}  # without their wrappers
        self.wrappers: dict[str, frozenset[type[StateWrapper]]] = {}
        self.modules: dict[str, ModuleState] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.engines: dict[str, EngineState] = {}
        # This may be collective, so it comes before any check that could fail on one rank alone.
        self._frozen = {
            name: _digest_frozen_weights(name, unwrap(given)[0])
            for name, given in objects.items()
            if TrainableOnly in unwrap(given)[1]
        }
        # For each optimizer: its parameters by name, and the modules that provide those names.
        self._parameter_names: dict[str, dict[str, torch.Tensor]] = {}
        self._modules_for_names: dict[str, dict[str, ModuleState]] = {}
        self._gpu_at_save: torch.device | None = None
        for name, given in objects.items():
            value, self.wrappers[name] = unwrap(given)
            if is_data_loader(value):
                is_declared = Interchangeable in self.wrappers[name]
                value = DataPosition(value, is_state_interchangeable=is_declared)
                self.wrappers[name] |= {Interchangeable}  # it adapts to another world size
            _validate_entry(name, value)
            self.objects[name] = value
            if isinstance(value, nn.Module):
                self.modules[name] = ModuleState(value)
            elif isinstance(value, Optimizer):
                self.optimizers[name] = value
                self._modules_for_names[name] = self.modules
                # The first call caches the values, before a step or a restore can change them.
                optimizers.initial_hyperparameters(value)
            elif isinstance(value, EngineState):
                self.engines[name] = value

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
            for name, engine in state.engines.items():
                combined.engines[prefix + name] = engine
            for name, frozen in state._frozen.items():
                combined._frozen[prefix + name] = frozen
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

    def get_state_to_save(self, name: str) -> Any:
        """Like `get_state`, but without the frozen weights of a `TrainableOnly` model."""
        state = self.get_state(name)
        return self._frozen[name].omit_unchanged(state) if name in self._frozen else state

    def check_saved_state(self, name: str, saved: Any, live: Any) -> None:
        """Raises `IncompatibleStateError` if an object cannot continue from a saved skeleton."""
        if name in self.engines:
            self.engines[name].check_state_dict(saved)
        if name in self._frozen:
            self._frozen[name].check_rebuilt(saved, live)
        elif omitted_keys(saved):
            raise IncompatibleStateError(
                "the frozen weights were not saved. Load and freeze the same base model, and wrap "
                "it in elasticd.trainer.TrainableOnly"
            )

    def set_state(self, name: str, state: Any, keep_dtypes: bool = True) -> None:
        """Loads a state dict. With `keep_dtypes`, buffers and optimizer state are not cast."""
        value = self.objects[name]
        if omitted := omitted_keys(state):
            live = self.get_state(name)
            state = state | {key: live[key] for key in omitted}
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

    def find_gpu(self) -> torch.device | None:
        """Returns the GPU that this rank uses, or None if there is none. It does not start CUDA.

        That need not be the current device, because a script may never call `set_device`.
        """
        if not torch.cuda.is_initialized():
            return torch.device("cuda") if torch.cuda.is_available() else None
        for tensor in _tensors_of(self.objects.values()):
            if tensor.is_cuda:
                return tensor.device
        # The model is offloaded, or another Checkpointer has it. In a tie, the current GPU wins.
        return torch.device("cuda", max(_gpus_from(None), key=torch.cuda.memory_allocated))

    def get_rng_states(self) -> dict[str, Any]:
        if self._gpu_at_save is None and torch.cuda.is_initialized():
            self._gpu_at_save = self.find_gpu()
        return get_rng_states(self._gpu_at_save)

    def set_rng_states(self, states: dict[str, Any], is_resized: bool = False) -> None:
        gpu = self.find_gpu()
        set_rng_states(states, gpu)
        # The ranks of a mesh must agree on this generator, and a new rank has none to restore.
        if gpu and not is_resized and states.get("dtensor") is not None:
            torch_private.set_dtensor_rng_state(states["dtensor"], gpu)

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


def _digest_frozen_weights(name: str, value: Any) -> FrozenWeights:
    if isinstance(value, nn.Module):
        return FrozenWeights(value, ModuleState(value).get_state())
    if isinstance(value, EngineState):
        return FrozenWeights(value.model, value.state_dict())
    raise TypeError(
        f"{name!r} is a {type(value).__name__}, but TrainableOnly needs a module or a "
        "DeepSpeedState: remove the wrapper"
    )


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


def get_rng_states(gpu: torch.device | None = None) -> dict[str, Any]:
    """Returns the states of the global generators of Python, numpy, torch, CUDA and DTensor.

    `gpu` is the rank's own, and by default the current one. The Mersenne Twister words go into
    tensors, because `weights_only=True` loads lists slowly.
    """
    version, python_words, gauss_next = random.getstate()
    algorithm, numpy_words, *numpy_position = np.random.get_state()
    # Reading a GPU's generator creates no context on that GPU.
    gpus = _gpus_from(gpu) if torch.cuda.is_initialized() else []
    cuda_states = [torch.cuda.get_rng_state(index) for index in gpus]
    return {
        "python": (version, torch.from_numpy(np.array(python_words, np.int64)), gauss_next),
        "numpy": (algorithm, torch.from_numpy(np.array(numpy_words, np.int64)), *numpy_position),
        "torch": torch.get_rng_state(),
        "cuda": cuda_states[0] if cuda_states else None,
        "other_cuda": torch.stack(cuda_states[1:]) if len(cuda_states) > 1 else None,
        "dtensor": torch_private.get_dtensor_rng_state(),
    }


def set_rng_states(states: dict[str, Any], gpu: torch.device | None = None) -> None:
    """Gives `gpu` the generator of the saved rank's own GPU, and later GPUs those of later ones."""
    version, python_words, gauss_next = states["python"]
    random.setstate((version, tuple(python_words.tolist()), gauss_next))
    algorithm, numpy_words, *numpy_position = states["numpy"]
    np.random.set_state((algorithm, numpy_words.numpy(), *numpy_position))
    torch.set_rng_state(states["torch"])
    if states["cuda"] is None or not torch.cuda.is_available():
        return
    # Until CUDA has started, torch queues these calls, and then runs an earlier `manual_seed` after
    # them. Starting CUDA creates no context, and the saved rank had started it too.
    torch.cuda.init()
    others = states.get("other_cuda")  # release 0.1.0 saved only one generator
    saved = [states["cuda"], *([] if others is None else others)]
    for index, state in zip(_gpus_from(gpu), saved, strict=False):
        torch.cuda.set_rng_state(state.clone(), index)  # torch ignores a view's offset


def _gpus_from(gpu: torch.device | None) -> list[int]:
    """Returns the indices of all visible GPUs, beginning with `gpu` and wrapping around."""
    first = torch.cuda.current_device() if gpu is None or gpu.index is None else gpu.index
    count = len(torch.cuda.default_generators)
    return [(first + offset) % count for offset in range(count)]


def _tensors_of(objects: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yields the parameters of the objects, and then any tensors that they hold directly."""
    reachable = reachable_objects(objects)
    for value in reachable:
        if isinstance(value, nn.Module):
            yield from value.parameters()
        elif isinstance(value, Optimizer):
            yield from optimizers.parameters(value)
    yield from (value for value in reachable if isinstance(value, torch.Tensor))
