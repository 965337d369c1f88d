"""Gives each fork its own random numbers, as a fresh process would have.

A generator that an import made without a seed is seeded again in each fork, and one with a seed
stays as it is. No fork can repair an import that has already drawn numbers from the first kind.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import random
import sys
import time
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

from . import import_events, origins

_GLOBAL_STATE_GETTERS: dict[str, Callable[[Any], object]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: pickle.dumps(module.get_state()),
    "torch": lambda module: bytes(module.get_rng_state().tolist()),
}
# What these packages draw on import are names, keys and the order of sympy's rules. No result
# depends on them, and most jobs could not start warm without these packages.
_HARMLESS_PACKAGES = {"tempfile", "multiprocessing", "multiprocess", "opentelemetry"}
_HARMLESS_PACKAGES |= {"sympy", "torch", "transformers"}
# The same, from Python's global generator. A worker advances its generator as far as they did.
_HARMLESS_GLOBAL_RNG_MODULES = ("rich.style",)
_MAX_WORDS = 16
_ENTROPY_WRAPPERS = ("random", "secrets", "uuid")
_TORCH_DEFAULT_SEED = 67280421310721


class RngTracker:
    def __init__(self) -> None:
        self._global_states: dict[str, Any] = {}
        self._unseeded: dict[int, tuple[Any, object]] = {}  # by id, with their first state
        self._entropy: set[int] = set()  # all that numpy may have made a seed of
        # Those of `RandomState(seed)`, which takes entropy first and then discards it.
        self._legacy_seeded: dict[int, object] = {}
        self._has_drawn = False
        self.words_drawn = 0  # harmlessly, from Python's global generator. A word has 32 bits
        self._save_global_state("random")

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As a finder that finds nothing, it learns when a global generator is made."""
        if not import_events.is_import(sys._getframe()):
            return
        if name in _GLOBAL_STATE_GETTERS:
            import_events.call_after_import(name, lambda: self._save_global_state(name))
        elif name in _HARMLESS_GLOBAL_RNG_MODULES:
            import_events.call_after_import(name, self._count_words)

    def _count_words(self) -> None:
        twin = random.Random(0)
        twin.setstate(self._global_states["random"])
        for count in range(1, _MAX_WORDS):
            twin.getrandbits(32)
            if twin.getstate() == random.getstate():
                self.words_drawn += count
                self._save_global_state("random")

    def _save_global_state(self, module_name: str) -> None:
        """Remembers the state of a module's global generator, right after its import."""
        with contextlib.suppress(KeyError, AttributeError):  # it failed, or only has that name
            state = _GLOBAL_STATE_GETTERS[module_name](sys.modules[module_name])
            self._global_states[module_name] = state

    @contextlib.contextmanager
    def track(self) -> Iterator[None]:
        """Notes the generators that take their seed from the system."""
        plain_seed, plain_urandom = random.Random.seed, os.urandom
        is_watching = True  # an import may keep these functions

        def seed(generator: Any, a: Any = None, version: int = 2) -> None:
            plain_seed(generator, a, version)
            if is_watching:
                self._unseeded.pop(id(generator), None)
                if _differs_between_processes(a):
                    self._has_drawn = True
                elif a is None:
                    may_draw = _frame_package(sys._getframe(2)) in _HARMLESS_PACKAGES
                    first = None if may_draw else _generator_state(generator)
                    self._unseeded[id(generator)] = generator, first

        def urandom(size: int) -> bytes:
            data = plain_urandom(size)
            if is_watching:
                self._track_entropy(data)
            return data

        _patch_entropy_sources(seed, urandom)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            is_watching = False
            sys.meta_path.remove(self)
            _patch_entropy_sources(plain_seed, plain_urandom)

    def find_problem(self, new_modules: Collection[str]) -> str:
        """Returns why forks could not share the import that has just been watched."""
        for name, state in self._global_states.items():
            if _GLOBAL_STATE_GETTERS[name](sys.modules[name]) != state:
                return f"seeds or draws from the global generator of {name}"
        self._find_numpy_generators()
        has_drawn = any(
            first and _generator_state(one) != first for one, first in self._unseeded.values()
        )
        if has_drawn or self._has_drawn or _has_randomly_seeded_torch_generator(new_modules):
            return "draws random numbers without a seed"
        return ""

    def reseed(self) -> None:
        """Runs in a new worker. Python's global generator reseeds itself after a fork."""
        for generator, _ in self._unseeded.values():
            if isinstance(generator, random.Random):
                generator.seed()
            else:
                generator.__init__()  # this renews the seed sequence too, which `spawn` uses
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()

    def _track_entropy(self, data: bytes) -> None:
        frame: Any = sys._getframe(2)
        is_for_numpy = frame.f_code.co_name == "getrandbits" and len(data) == 16
        while _frame_package(frame) in _ENTROPY_WRAPPERS:
            frame = frame.f_back
        if is_for_numpy and "numpy.random" in sys.modules:
            self._entropy.add(int.from_bytes(data, "big"))
        elif _frame_package(frame) not in _HARMLESS_PACKAGES:
            self._has_drawn = True

    def _find_numpy_generators(self) -> None:
        if not self._entropy:
            return
        kind = sys.modules["numpy.random"].BitGenerator
        unexplained, reseeded = set(self._entropy), 0
        for generator in [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]:
            sequence = generator._seed_seq  # `seed_seq` came with numpy 1.25
            entropy = getattr(sequence, "entropy", None)
            if isinstance(entropy, int) and entropy in self._entropy:
                self._unseeded[id(generator)] = (
                    generator,
                    _generator_state(type(generator)(sequence)),
                )
                unexplained.discard(entropy)
            elif sequence is None and id(generator) not in self._legacy_seeded:
                self._legacy_seeded[id(generator)] = generator
                reseeded += 1
        self._has_drawn |= len(unexplained) > reseeded  # a generator was used and thrown away
        self._entropy.clear()


def _frame_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _differs_between_processes(seed: object) -> bool:
    """Returns whether a seed is the process id, or the time in seconds or a smaller unit."""
    if not isinstance(seed, (int, float)):
        return False
    now = time.time()
    is_time = any((now - 60) * unit < seed <= now * unit for unit in (1, 1e3, 1e6, 1e9))
    return is_time or seed == os.getpid()


def _patch_entropy_sources(seed: Any, urandom: Any) -> None:
    random.Random.seed = seed  # type: ignore[method-assign]
    vars(random)["_urandom"] = os.urandom = urandom


def _generator_state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    return pickle.dumps(generator.state)


def _has_randomly_seeded_torch_generator(modules: Collection[str]) -> bool:
    """torch takes its entropy in native code. A seed of more than 32 bits may have come from it."""
    kind = getattr(sys.modules.get("torch"), "Generator", None)
    for name in modules if kind else ():
        for value in list(origins.namespace_of(sys.modules.get(name)).values()):
            if type(value) is kind and value is not sys.modules["torch"].default_generator:
                seed = value.initial_seed()  # type: ignore[attr-defined]
                if seed >= 1 << 32 and seed != _TORCH_DEFAULT_SEED:
                    return True
    return False
