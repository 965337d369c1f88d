"""Keeps each preloaded import out of a worker's sight until the script asks for it.

A new worker takes the preloaded modules out of `sys.modules`, and undoes what their imports did
to the process. The script's `import` then puts a module back and makes those changes again, so
that everything happens in the order of a cold start.
"""

from __future__ import annotations

import contextlib
import random
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from typing import Any

from . import import_context, import_events, origins
from .attribute_tracker import MISSING, AttributeChange
from .import_tracker import ImportTracker
from .monkeypatches import PatchTarget


@dataclass
class ListAdditions:
    """What an import has added to one of the interpreter's lists."""

    front: list[Any]
    back: list[Any]

    @classmethod
    def between(cls, before: list[Any], after: list[Any]) -> ListAdditions:
        old = [index for index, item in enumerate(after) if item in before]
        first_old = old[0] if old else len(after)
        return cls(after[:first_old], [item for item in after[first_old:] if item not in before])

    @property
    def items(self) -> list[Any]:
        return [*self.front, *self.back]

    def undo(self, items: list[Any]) -> None:
        if added := self.items:
            items[:] = [item for item in items if item not in added]

    def redo(self, items: list[Any]) -> None:
        self.undo(items)
        items[:] = [*self.front, *items, *self.back]


@dataclass
class PreloadedImport:
    """One import that the template has made, with all the modules that it loaded."""

    name: str
    modules: dict[str, Any]
    replaced_modules: dict[
        str, tuple[Any, Any]
    ]  # earlier entries of `sys.modules`, before and after
    required_context: dict[
        str, Any
    ]  # the parts of the context that it depends on, with their values
    env_changes: dict[str, Any]  # what it did to the environment
    code_changes: list[
        AttributeChange
    ]  # the submodules that it attached, and the functions that it replaced
    data_changes: list[
        AttributeChange
    ]  # the other public attributes that it set in earlier modules
    added_paths: ListAdditions
    added_filters: ListAdditions
    recursion_limit: int | None
    random_words: int  # how many it drew from Python's global generator
    is_leading: bool = False  # nothing in the script comes before it, so it need not be hidden
    harmless_changes: set[str] = field(default_factory=set)  # of the script's: it uses none

    def undo(self) -> None:
        for name in self.modules:
            sys.modules.pop(name, None)
        sys.modules.update({name: before for name, (before, _) in self.replaced_modules.items()})
        for change in self.code_changes:  # data stays: it may have to agree with other data
            _set_attribute(change, change.before)
        self.added_paths.undo(sys.path)
        self.added_filters.undo(warnings.filters)  # type: ignore[arg-type]

    def redo(self) -> None:
        for name, module in self.modules.items():
            sys.modules.setdefault(name, module)
        sys.modules.update({name: after for name, (_, after) in self.replaced_modules.items()})
        for change in [*self.code_changes, *self.data_changes]:
            _set_attribute(change, change.after)
        import_context.apply(self.env_changes)
        self.added_paths.redo(sys.path)
        self.added_filters.redo(warnings.filters)  # type: ignore[arg-type]
        random.getrandbits(32 * self.random_words)
        if self.recursion_limit:
            sys.setrecursionlimit(self.recursion_limit)


class PreloadedImportFinder:
    """The finder and loader of the preloaded modules, in a warm worker."""

    def __init__(
        self,
        imports: list[PreloadedImport],
        assignable: list[PatchTarget],
        log: ImportTracker,
        on_mismatch: Callable[[str], None],
    ) -> None:
        self._hidden_imports = list(imports)
        self._patch_targets = assignable
        self._import_tracker = log
        self._on_mismatch = on_mismatch
        self._lock = threading.RLock()
        self._specs: dict[int, object] = {}  # by the id of the module

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self._find_hidden_import(name) and import_events.is_import(sys._getframe()):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> Any:
        with self._lock:
            # The import may depend on any of those before it.
            while wanted := self._find_hidden_import(spec.name):
                if self._hidden_imports[0] is wanted and (
                    difference := self._find_mismatch(wanted)
                ):
                    self._on_mismatch(f"{spec.name} was preloaded with another {difference}")
                preloaded = self._hidden_imports.pop(0)
                preloaded.redo()
                self._import_tracker.ignore_paths(preloaded.added_paths.items)
            module = sys.modules[spec.name]
            self._specs[id(module)] = origins.namespace_of(module).get("__spec__")
            return module

    def exec_module(self, module: object) -> None:
        """Gives the module its own spec back, which the import system has just replaced."""
        origins.namespace_of(module)["__spec__"] = self._specs.pop(id(module))

    def reveal_all(self) -> None:
        with self._lock:
            while self._hidden_imports:
                self._hidden_imports.pop(0).redo()

    def _find_hidden_import(self, name: str) -> PreloadedImport | None:
        return next((hidden for hidden in self._hidden_imports if name in hidden.modules), None)

    def _find_mismatch(self, wanted: PreloadedImport) -> str | None:
        """Returns what this run of the script has done differently from the cold ones."""
        now = self._import_tracker.context_changes()
        for name, value in wanted.required_context.items():
            if now.get(name) != value:
                return import_context.describe(name)
        for attribute in self._patch_targets:
            if attribute.has_changed() and attribute.key not in wanted.harmless_changes:
                return attribute.path
        if self._import_tracker.has_script_hooks():
            return "set of import hooks"
        return None


def _set_attribute(change: AttributeChange, value: Any) -> None:
    """Bypasses any `__setattr__` of the module's or class's own."""
    target, name = change.target, change.name
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        if not isinstance(target, type):
            namespace = object.__getattribute__(target, "__dict__")
            namespace.pop(name) if value is MISSING else namespace.update({name: value})
        elif value is MISSING:
            type.__delattr__(target, name)
        else:
            type.__setattr__(target, name, value)
