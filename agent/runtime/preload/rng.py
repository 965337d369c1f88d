"""Gives each fork its own random numbers, as a new process would have.

A generator that an import created without a seed is reseeded in each fork. One that was given a
seed keeps its state. An import that has already drawn numbers from an unseeded generator cannot be
preloaded, because all forks would share those numbers.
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
# On import, these packages use random numbers only for names, keys and the order of sympy's rules.
# No result depends on those, and most jobs could not start warm without these packages.
_HARMLESS_PACKAGES = {"tempfile", "multiprocessing", "multiprocess", "opentelemetry"}
_HARMLESS_PACKAGES |= {"sympy", "torch", "transformers"}
# These modules draw harmless numbers from Python's global generator. When a worker imports one, it
# advances its own generator by the same amount.
_HARMLESS_GLOBAL_RNG_MODULES = ("rich.style",)
_MAX_WORDS = 16
_ENTROPY_WRAPPERS = ("random", "secrets", "uuid")
_TORCH_DEFAULT_SEED = 67280421310721


class RngTracker:
    """Observes how imports use random generators in the fork server, and reseeds them in forks."""

    def __init__(self) -> None:
        self._global_states: dict[str, Any] = {}
        # Generators without a seed, by id. Each has its initial state, or None if it may be used.
        self._unseeded: dict[int, tuple[Any, object]] = {}
        self._entropy: set[int] = set()  # system entropy that numpy may have used as a seed
        # The generators of `RandomState(seed)`, which reads entropy and then discards it.
        self._legacy_seeded: dict[int, object] = {}
        self._has_drawn = False
        self.words_drawn = 0  # 32-bit words that harmless modules drew from `random`
        self._save_global_state("random")

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Observes the imports that create or use a global generator. Never finds a module."""
        if not import_events.is_import(sys._getframe()):
            return
        if name in _GLOBAL_STATE_GETTERS:
            import_events.call_after_import(name, lambda: self._save_global_state(name))
        elif name in _HARMLESS_GLOBAL_RNG_MODULES:
            import_events.call_after_import(name, self._count_words)

    def _count_words(self) -> None:
        """Counts the words drawn from Python's global generator, by replaying its saved state."""
        replay = random.Random(0)
        replay.setstate(self._global_states["random"])
        for count in range(1, _MAX_WORDS):
            replay.getrandbits(32)
            if replay.getstate() == random.getstate():
                self.words_drawn += count
                self._save_global_state("random")

    def _save_global_state(self, module_name: str) -> None:
        """Saves the state of a module's global generator, just after the module's import."""
        # The import may have failed, or loaded an unrelated module of the same name.
        with contextlib.suppress(KeyError, AttributeError):
            state = _GLOBAL_STATE_GETTERS[module_name](sys.modules[module_name])
            self._global_states[module_name] = state

    @contextlib.contextmanager
    def track(self) -> Iterator[None]:
        """Tracks the generators that are seeded from the operating system within the block."""
        original_seed = random.Random.seed
        original_urandom = os.urandom
        is_watching = True  # an import may keep a reference to the wrappers

        def seed(generator: Any, a: Any = None, version: int = 2) -> None:
            original_seed(generator, a, version)
            if is_watching:
                self._unseeded.pop(id(generator), None)
                if _differs_between_processes(a):
                    self._has_drawn = True
                elif a is None:
                    may_draw = _frame_package(sys._getframe(2)) in _HARMLESS_PACKAGES
                    initial_state = None if may_draw else _generator_state(generator)
                    self._unseeded[id(generator)] = generator, initial_state

        def urandom(size: int) -> bytes:
            data = original_urandom(size)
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
            _patch_entropy_sources(original_seed, original_urandom)

    def find_problem(self, new_modules: Collection[str]) -> str:
        """Returns why forks could not share the import just tracked, or an empty string."""
        for name, state in self._global_states.items():
            if _GLOBAL_STATE_GETTERS[name](sys.modules[name]) != state:
                return f"seeds or draws from the global generator of {name}"
        self._find_numpy_generators()
        has_drawn = any(
            initial_state and _generator_state(generator) != initial_state
            for generator, initial_state in self._unseeded.values()
        )
        if has_drawn or self._has_drawn or _has_randomly_seeded_torch_generator(new_modules):
            return "draws random numbers without a seed"
        return ""

    def accept_states(self) -> None:
        """Takes the generators' current states for their initial ones."""
        for name in list(self._global_states):
            self._save_global_state(name)
        for key, (generator, initial_state) in self._unseeded.items():
            self._unseeded[key] = generator, initial_state and _generator_state(generator)

    def reseed(self) -> None:
        """Reseeds the generators in a new fork. Python's global generator reseeds itself."""
        for generator, _ in self._unseeded.values():
            if isinstance(generator, random.Random):
                generator.seed()
            else:
                generator.__init__()  # also renews the seed sequence, which `spawn` uses
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()

    def _track_entropy(self, data: bytes) -> None:
        """Classifies bytes from `os.urandom` as a possible numpy seed, harmless, or a draw."""
        frame: Any = sys._getframe(2)
        is_for_numpy = frame.f_code.co_name == "getrandbits" and len(data) == 16
        while _frame_package(frame) in _ENTROPY_WRAPPERS:
            frame = frame.f_back
        if is_for_numpy and "numpy.random" in sys.modules:
            self._entropy.add(int.from_bytes(data, "big"))
        elif _frame_package(frame) not in _HARMLESS_PACKAGES:
            self._has_drawn = True

    def _find_numpy_generators(self) -> None:
        """Finds the numpy generators that were seeded with the tracked entropy."""
        if not self._entropy:
            return
        generator_class = sys.modules["numpy.random"].BitGenerator
        unexplained = set(self._entropy)
        legacy_seeded_count = 0
        for generator in [
            obj for obj in gc.get_objects() if issubclass(type(obj), generator_class)
        ]:
            sequence = generator._seed_seq  # the public `seed_seq` needs numpy 1.25
            entropy = getattr(sequence, "entropy", None)
            if isinstance(entropy, int) and entropy in self._entropy:
                initial_state = _generator_state(type(generator)(sequence))
                self._unseeded[id(generator)] = generator, initial_state
                unexplained.discard(entropy)
            elif sequence is None and id(generator) not in self._legacy_seeded:
                self._legacy_seeded[id(generator)] = generator
                legacy_seeded_count += 1
        # Entropy that no live generator accounts for seeded one that was used and discarded.
        self._has_drawn |= len(unexplained) > legacy_seeded_count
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
    """Returns whether one of the modules holds a torch generator that may have a random seed.

    torch reads entropy in native code, which cannot be tracked. A seed of more than 32 bits is
    assumed to have come from there.
    """
    generator_class = getattr(sys.modules.get("torch"), "Generator", None)
    if generator_class is None:
        return False
    for name in modules:
        for value in list(origins.namespace_of(sys.modules.get(name)).values()):
            if (
                type(value) is generator_class
                and value is not sys.modules["torch"].default_generator
            ):
                seed = value.initial_seed()  # type: ignore[attr-defined]
                if seed >= 1 << 32 and seed != _TORCH_DEFAULT_SEED:
                    return True
    return False
