"""Finds out which attributes of imported modules, and of their classes, have changed."""

from __future__ import annotations

import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import origins
from .origins import is_runtime_module

MISSING: Any = object()
MAIN_MODULE_NAMES = ("__main__", "__mp_main__")
# Configuration is small and shallow. Larger containers are tables and caches.
_MAX_ITEMS = 500
_MAX_DEPTH = 3
_CONTAINERS = {dict, list, set, OrderedDict, defaultdict, types.SimpleNamespace}
_CLASS_NAMESPACE = vars(type)["__dict__"].__get__  # a metaclass cannot intercept this
_IGNORED_ATTRIBUTES = {"__warningregistry__", "__slotnames__", "__annotations__", "__builtins__"}


class AttributeChange(NamedTuple):
    owner: str  # "module", or "module:Class"
    name: str
    target: Any = None  # the module or class. None if only the contents of the value changed
    before: Any = MISSING  # known only with `keeps_values`
    after: Any = MISSING
    is_new: bool = False

    @property
    def key(self) -> str:
        return f"{self.owner} {self.name}"

    @property
    def is_submodule(self) -> bool:
        """Returns whether this is how an import attaches a module to its package."""
        return sys.modules.get(f"{self.owner}.{self.name}", self) is self.after

    @property
    def is_import_side_effect(self) -> bool:
        """Returns whether a package has only got a submodule, or lazily exported a name of one."""
        if self.is_submodule:
            return True
        is_lazy = "__getattr__" in origins.namespace_of(self.target)
        if not (self.is_new and (is_lazy or hasattr(type(self.target), "__getattr__"))):
            return False
        prefix = self.owner + "."
        return any(
            origins.namespace_of(module).get(self.name, MISSING) is self.after
            for name, module in list(sys.modules.items())
            if name.startswith(prefix)
        )


class _WatchedNamespace:
    """The attributes of one module or class, as they were at the last look."""

    __slots__ = ("ids", "keeps_values", "mapping", "names", "owner", "target", "values", "view")

    def __init__(
        self, owner: str, target: object, mapping: Mapping[str, Any], keeps_values: bool
    ) -> None:
        self.owner, self.target, self.keeps_values = owner, target, keeps_values
        self.mapping, self.view = mapping, mapping.values()
        self._set_baseline(dict(mapping))

    def take_changes(self) -> list[AttributeChange]:
        now = dict(self.mapping)
        ids, values = dict(zip(self.names, self.ids)), dict(zip(self.names, self.values))
        self._set_baseline(now)
        changes = []
        for name in {**ids, **now}:
            before, after = values.get(name, MISSING), now.get(name, MISSING)
            if (
                id(after) != ids.get(name)
                and isinstance(name, str)
                and name not in _IGNORED_ATTRIBUTES
            ):
                changes.append(
                    AttributeChange(self.owner, name, self.target, before, after, name not in ids)
                )
        return changes

    def _set_baseline(self, now: dict[str, Any]) -> None:
        self.names, self.ids = tuple(now), tuple(map(id, now.values()))
        self.values = tuple(now.values()) if self.keeps_values else ()


class AttributeTracker:
    """Compares values by identity. A worker keeps no values, since that would keep them alive."""

    def __init__(self, keeps_values: bool = False) -> None:
        self.module_ids: dict[str, int] = {}
        self._keeps_values = keeps_values
        self._namespaces: dict[int, _WatchedNamespace] = {}  # by the id of the module or class
        self._digests: dict[tuple[str, str], tuple[Mapping[str, Any], int]] = {}

    def watch_modules(self, names: Iterable[str]) -> None:
        """Starts to watch those entries of `sys.modules` that it does not watch yet."""
        for name in sorted(names):
            module = sys.modules.get(name, MISSING)
            if module is not MISSING and self.module_ids.get(name) != id(module):
                self.module_ids[name] = id(module)
                if name not in MAIN_MODULE_NAMES and not is_runtime_module(name):
                    self._watch_module(name, module)

    def take_changes(self) -> list[AttributeChange]:
        """Returns what has changed since the last call."""
        found = []
        for attributes in list(self._namespaces.values()):
            if tuple(map(id, attributes.view)) != attributes.ids:
                found += attributes.take_changes()
        for (owner, name), (namespace, before) in list(self._digests.items()):
            if (now := _digest(namespace.get(name), _MAX_DEPTH)) != before:
                self._digests[owner, name] = namespace, now
                found.append(AttributeChange(owner, name))
        return found

    def owner_of(self, target: object) -> str | None:
        """Returns the name under which a module or a class is watched."""
        attributes = self._namespaces.get(id(target))
        return attributes.owner if attributes else None

    def _watch_module(self, name: str, module: object) -> None:
        namespace = origins.namespace_of(module)
        # A module or class may have several names. Its own is the same in every process.
        own_name = str(namespace.get("__name__"))
        self._watch_namespace(
            own_name if sys.modules.get(own_name) is module else name, module, namespace
        )
        # The containers of the standard library are caches, or `settings` watches them.
        has_configuration = not origins.is_stdlib(origins.module_file(module))
        attributes: dict[str, Any] = dict(namespace)
        for attribute, value in attributes.items():
            if issubclass(type(value), type) and id(value) not in self._namespaces:
                members = _CLASS_NAMESPACE(value) or {}  # an unused native class may have none
                home = str(members.get("__module__"))
                is_at_home = (
                    origins.namespace_of(sys.modules.get(home)).get(value.__name__) is value
                )
                owner = f"{home}:{value.__name__}" if is_at_home else f"{name}:{attribute}"
                self._watch_namespace(owner, value, members)
            elif has_configuration and _is_container(value) and str(attribute)[:2] != "__":
                self._digests[name, attribute] = namespace, _digest(value, _MAX_DEPTH)

    def _watch_namespace(self, owner: str, target: object, namespace: Mapping[str, Any]) -> None:
        if id(target) not in self._namespaces:
            self._namespaces[id(target)] = _WatchedNamespace(
                owner, target, namespace, self._keeps_values
            )


def modules_loaded_since(before: Mapping[str, object]) -> set[str]:
    """Returns the entries of `sys.modules` that are new, or that have been replaced."""
    now = list(sys.modules.items())
    return {name for name, module in now if before.get(name, MISSING) is not module}


def _is_container(value: object) -> bool:
    """Returns whether the value is a collection, or a library's object that only holds data."""
    kind = type(value)
    if kind in _CONTAINERS or issubclass(kind, dict):
        return value is not sys.modules
    if callable(value) or issubclass(kind, types.ModuleType) or not origins.namespace_of(value):
        return False
    return not origins.is_stdlib(origins.module_file(sys.modules.get(str(kind.__module__))))


def _digest(value: Any, depth: int) -> int:
    """Returns a number that changes with the contents of a container."""
    kind = type(value)
    if kind is not list and kind is not set:
        value = dict.values(value if issubclass(kind, dict) else origins.namespace_of(value))
    if len(value) > _MAX_ITEMS:
        return len(value)
    items = tuple(value)
    digest = hash(tuple(map(id, items)))
    if depth > 1 and not _CONTAINERS.isdisjoint(map(type, items)):
        digest += sum(_digest(item, depth - 1) for item in items if type(item) in _CONTAINERS)
    return digest
