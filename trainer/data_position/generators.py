"""Finds, reads and sets what decides a loader's batches: generators and epoch counters."""

import contextlib
import functools
import inspect
import os
import random
from collections import deque
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any

import msgspec
import numpy as np
import torch

# Encoded states by "KIND PATH", such as "torch sampler.generator". A global generator has no path.
States = dict[str, bytes]

_GLOBALS = {"torch ": torch.default_generator, "python ": random, "numpy ": np.random}
_KINDS = {
    "torch": torch.Generator,
    "python": random.Random,
    "numpy": np.random.RandomState,
    "numpy-generator": np.random.Generator,
}
_EPOCH = "epoch"
_MAKER_PID = "_generator_pid"
# A dataset may hold all its samples, so the search of its attributes has bounds.
_MAX_OBJECTS = 2000
_ITEMS_PER_CONTAINER = 16


class LoaderGenerators:
    """The global CPU generators, and the generators and epoch counters in the parts of a loader.

    `parts` holds the loader's sampler, dataset and so on, by name.
    """

    def __init__(self, parts: Mapping[str, Any], is_in_worker: bool = False) -> None:
        self._parts = parts
        self._is_in_worker = is_in_worker
        self.search()

    def search(self) -> None:
        """Finds the generators. A dataset or collator may create its own at the first batch."""
        self._objects = find_objects(self._parts)
        self._own: dict[str, Any] = {}
        for path, value in self._objects.items():
            if kind := _generator_kind(value):
                if self._is_in_worker and kind == "torch" and value.device.type != "cpu":
                    continue  # reading it would call CUDA, which fails in a forked process
                self._own[f"{kind} {path}"] = value
            elif self._counts_epochs(path, value):
                self._own[f"{_EPOCH} {path}"] = value

    def get(self) -> States:
        return {key: _get(key, value) for key, value in _GLOBALS.items()} | self.get_own()

    def get_own(self) -> States:
        """Returns all states but those of the global generators."""
        return {
            key: _get(key, value)
            for key, value in self._own.items()
            # The script may have stored a fraction or a tensor in place of an epoch's number.
            if not key.startswith(_EPOCH) or type(getattr(value, _EPOCH, None)) is int
        }

    def set(self, states: States) -> None:
        for key, state in states.items():
            if key not in _GLOBALS and key not in self._own:
                self._create(key, state)
            if (value := _GLOBALS.get(key, self._own.get(key))) is not None:
                _set(key, value, state, self._is_in_worker)
                self._mark_as_made_here(key)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes whatever the block draws."""
        own = self.get_own()
        try:
            with global_generators_preserved():
                yield
        finally:
            self.set(own)

    def _counts_epochs(self, path: str, value: Any) -> bool:
        if not path.startswith(("sampler", "batch_sampler", "dataset")):
            return False
        if type(_attributes(value).get(_EPOCH)) is int:
            return True
        # A property may read memory that the workers share with the main process, which sets it.
        is_property = isinstance(getattr(type(value), _EPOCH, None), property)
        has_setter = is_property and hasattr(type(value), "set_epoch")
        return has_setter and not self._is_in_worker and type(getattr(value, _EPOCH, None)) is int

    def _mark_as_made_here(self, key: str) -> None:
        """The collators of transformers replace a generator that another process has made."""
        if key.endswith(".generator"):
            owner = self._objects.get(key.partition(" ")[2].removesuffix(".generator"))
            if hasattr(type(owner), _MAKER_PID) or _MAKER_PID in _attributes(owner):
                setattr(owner, _MAKER_PID, os.getpid())

    def _create(self, key: str, state: bytes) -> None:
        """Creates a generator that the saved run had made by then, and this one has not yet."""
        kind, _, path = key.partition(" ")
        owner_path, _, name = path.rpartition(".")
        attributes = _attributes(self._objects.get(owner_path))
        if kind not in _KINDS or not attributes or attributes.get(name) is not None:
            return
        arguments = []
        if kind == "numpy-generator":
            arguments = [getattr(np.random, msgspec.json.decode(state)["bit_generator"])()]
        attributes[name] = self._own[key] = _KINDS[kind](*arguments)


@contextlib.contextmanager
def global_generators_preserved() -> Iterator[None]:
    """Undoes whatever the block draws from the global generators, on the CPU and on any GPU."""
    states = {key: _get(key, value) for key, value in _GLOBALS.items()}
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        for key, value in _GLOBALS.items():
            _set(key, value, states[key])
        torch.cuda.set_rng_state_all(cuda_states)


def epochs_of(states: States) -> dict[str, int]:
    """Returns the values of the epoch counters among `states`."""
    return {key: int(state) for key, state in states.items() if key.startswith(_EPOCH)}


def get_torch_state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def set_torch_state(generator: torch.Generator, state: bytes) -> torch.Generator:
    return generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def find_objects(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the parts and the objects that they refer to, nearest first, by dotted path."""
    found: dict[str, Any] = {}
    seen = set()
    queue = deque(parts.items())
    while queue and len(found) < _MAX_OBJECTS:
        path, value = queue.popleft()
        if id(value) not in seen and not isinstance(value, int | float | str | bytes | None):
            seen.add(id(value))
            found[path] = value
            queue.extend((f"{path}.{name}", child) for name, child in _children(value))
    return found


def _children(value: Any) -> list[tuple[Any, Any]]:
    if type(value) in (list, tuple, dict):
        if len(value) > _ITEMS_PER_CONTAINER:
            return []
        return list(value.items() if type(value) is dict else enumerate(value))
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    # A model would lead to the whole trainer, and a loader to its recorded position.
    is_opaque = isinstance(value, type | torch.nn.Module | torch.utils.data.DataLoader)
    return [] if is_opaque or inspect.ismodule(value) else list(_attributes(value).items())


def _attributes(value: Any) -> dict[str, Any]:
    """Returns the object's own attributes, without running its `__getattr__`."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def _generator_kind(value: Any) -> str | None:
    """A subclass may have another state, or none, as `random.SystemRandom` has."""
    return next((kind for kind, cls in _KINDS.items() if type(value) is cls), None)


def _get(key: str, value: Any) -> bytes:
    match key.partition(" ")[0]:
        case "torch":
            return get_torch_state(value)
        case "python":
            state = value.getstate()
        case "numpy":
            state = value.get_state(legacy=False)
        case "numpy-generator":
            state = value.bit_generator.state
        case _:
            state = value.epoch
    return msgspec.json.encode(state, enc_hook=lambda array: array.tolist())


def _set(key: str, value: Any, state: bytes, is_in_worker: bool = False) -> None:
    match key.partition(" ")[0]:
        case "torch":
            set_torch_state(value, state)
        case "python":
            version, words, gauss_next = msgspec.json.decode(state)
            value.setstate((version, tuple(words), gauss_next))
        case "numpy":
            value.set_state(msgspec.json.decode(state))
        case "numpy-generator":
            value.bit_generator.state = msgspec.json.decode(state)
        case _ if value.epoch == int(state):
            pass  # a `set_epoch` may do more than store the number
        case _ if hasattr(value, "set_epoch") and not is_in_worker:
            value.set_epoch(int(state))
        case _:
            value.epoch = int(state)
