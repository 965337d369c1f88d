"""Detects changes to the attributes of imported modules and of their classes."""

from __future__ import annotations

import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from operator import is_
from typing import Any, NamedTuple

from . import origins

MISSING: Any = object()
MAIN_MODULE_NAMES = ("__main__", "__mp_main__")
# Limits on the containers whose contents are compared. Configuration is small and shallow; larger
# containers are tables and caches.
_MAX_ITEMS = 500
_MAX_DEPTH = 3
_CONTAINERS = {dict, list, set, OrderedDict, defaultdict, types.SimpleNamespace}
# Reads a class's `__dict__` without calling its metaclass.
_CLASS_NAMESPACE = vars(type)["__dict__"].__get__
_IGNORED_ATTRIBUTES = {"__warningregistry__", "__slotnames__", "__annotations__", "__builtins__"}


class AttributeChange(NamedTuple):
    owner: str  # "module", or "module:Class"
    name: str
    target: Any = None  # the module or class; None if only the value's contents changed
    before: Any = MISSING  # known only if the tracker has `keeps_values`
    after: Any = MISSING
    is_new: bool = False

    @property
    def key(self) -> str:
        return f"{self.owner} {self.name}"

    @property
    def is_submodule(self) -> bool:
        """Whether the change is an import attaching a submodule to its package."""
        return sys.modules.get(f"{self.owner}.{self.name}", self) is self.after

    @property
    def defining_module(self) -> str:
        """The name of the module that defines the new value, if that is a function."""
        if type(self.after) is types.FunctionType:
            return str(self.after.__globals__.get("__name__"))
        return str(origins.namespace_of(self.after).get("__module__"))  # as on a cached function

    @property
    def is_import_side_effect(self) -> bool:
        """Whether a package has only gained a submodule, or lazily exported a name from one."""
        if self.is_submodule:
            return True
        has_module_getattr = "__getattr__" in origins.namespace_of(self.target)
        is_lazy = has_module_getattr or hasattr(type(self.target), "__getattr__")
        if not (self.is_new and is_lazy):
            return False
        prefix = self.owner + "."
        return any(
            origins.namespace_of(module).get(self.name, MISSING) is self.after
            for name, module in list(sys.modules.items())
            if name.startswith(prefix)
        )


class _WatchedNamespace:
    """The attributes of one module or class, as they were at the last comparison."""

    __slots__ = ("ids", "keeps_values", "mapping", "names", "owner", "target", "values", "view")

    def __init__(
        self, owner: str, target: object, mapping: Mapping[str, Any], keeps_values: bool
    ) -> None:
        self.owner = owner
        self.target = target
        self.keeps_values = keeps_values
        self.mapping = mapping
        self.view = mapping.values()
        self._set_baseline(dict(mapping))

    def take_changes(self) -> list[AttributeChange]:
        current = dict(self.mapping)
        old_ids = dict(zip(self.names, self.ids))
        old_values = dict(zip(self.names, self.values))
        self._set_baseline(current)
        changes = []
        for name in {**old_ids, **current}:
            value = current.get(name, MISSING)
            if id(value) == old_ids.get(name):
                continue
            if isinstance(name, str) and name not in _IGNORED_ATTRIBUTES:
                change = AttributeChange(
                    self.owner,
                    name,
                    self.target,
                    before=old_values.get(name, MISSING),
                    after=value,
                    is_new=name not in old_ids,
                )
                changes.append(change)
        return changes

    def _set_baseline(self, current: dict[str, Any]) -> None:
        self.names = tuple(current)
        self.ids = tuple(map(id, current.values()))
        self.values = tuple(current.values()) if self.keeps_values else ()


class AttributeTracker:
    """Watches modules and their classes, and compares attribute values by identity.

    Only the fork server sets `keeps_values`, which it needs to undo changes. In a worker, that
    would keep objects alive after the script has dropped them.
    """

    def __init__(self, keeps_values: bool = False) -> None:
        self.module_ids: dict[str, int] = {}
        self._keeps_values = keeps_values
        self._namespaces: dict[int, _WatchedNamespace] = {}  # by the id of the module or class
        # The namespace and the digest of each watched container, by module and attribute name.
        self._digests: dict[tuple[str, str], tuple[Mapping[str, Any], int]] = {}

    def watch_modules(self, names: Iterable[str]) -> None:
        """Starts watching those of these entries of `sys.modules` that are new or replaced."""
        for name in sorted(names):
            module = sys.modules.get(name, MISSING)
            if module is not MISSING and self.module_ids.get(name) != id(module):
                self.module_ids[name] = id(module)
                if name not in MAIN_MODULE_NAMES and not origins.is_runtime_module(name):
                    self._watch_module(name, module)

    def take_changes(self) -> list[AttributeChange]:
        """Returns the changes since the last call."""
        return self.take_rebindings() + self.take_content_changes()

    def take_rebindings(self) -> list[AttributeChange]:
        """Returns the attributes that were set or deleted since the last call."""
        changes = []
        for watched in list(self._namespaces.values()):
            view = watched.view
            if self._keeps_values:  # faster, since it creates no numbers
                is_same = len(view) == len(watched.values) and all(map(is_, view, watched.values))
            else:
                is_same = tuple(map(id, view)) == watched.ids
            if not is_same:
                changes += watched.take_changes()
        return changes

    def take_content_changes(self) -> list[AttributeChange]:
        """Returns the containers whose contents have changed since the last call."""
        changes = []
        for (owner, name), (namespace, old_digest) in list(self._digests.items()):
            if (digest := _digest(namespace.get(name), _MAX_DEPTH)) != old_digest:
                self._digests[owner, name] = namespace, digest
                changes.append(AttributeChange(owner, name))
        return changes

    def owner_of(self, target: object) -> str | None:
        """Returns the name under which a module or a class is watched."""
        watched = self._namespaces.get(id(target))
        return watched.owner if watched else None

    def _watch_module(self, name: str, module: object) -> None:
        namespace = origins.namespace_of(module)
        # A module or class may have several names. Prefer the one that it was defined with, which
        # is the same in every process.
        own_name = str(namespace.get("__name__"))
        module_owner = own_name if sys.modules.get(own_name) is module else name
        self._watch_namespace(module_owner, module, namespace)
        # The standard library's containers are caches, or are covered by `global_settings`.
        has_configuration = not origins.is_stdlib(origins.module_file(module))
        attributes: dict[str, Any] = dict(namespace)
        for attribute, value in attributes.items():
            if issubclass(type(value), type) and id(value) not in self._namespaces:
                members = _CLASS_NAMESPACE(value) or {}  # an unused native class may have none
                defined_in = str(members.get("__module__"))
                defining_namespace = origins.namespace_of(sys.modules.get(defined_in))
                class_name = value.__name__
                if defining_namespace.get(class_name) is value:
                    class_owner = f"{defined_in}:{class_name}"
                else:
                    class_owner = f"{name}:{attribute}"
                self._watch_namespace(class_owner, value, members)
            elif has_configuration and _is_container(value) and str(attribute)[:2] != "__":
                self._digests[name, attribute] = namespace, _digest(value, _MAX_DEPTH)

    def _watch_namespace(self, owner: str, target: object, namespace: Mapping[str, Any]) -> None:
        if id(target) not in self._namespaces:
            self._namespaces[id(target)] = _WatchedNamespace(
                owner, target, namespace, self._keeps_values
            )


def modules_loaded_since(before: Mapping[str, object]) -> set[str]:
    """Returns the entries of `sys.modules` that are new, or that have been replaced."""
    current = list(sys.modules.items())
    return {name for name, module in current if before.get(name, MISSING) is not module}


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
