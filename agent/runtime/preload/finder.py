"""Hides each preloaded import from a warm worker until the script imports it.

A new worker removes the preloaded modules from `sys.modules`, and undoes what their imports did to
the process. The script's `import` then puts a module back and repeats those changes, so that
everything happens in the same order as in a cold start.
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
from .rank_zero import RankStatement


@dataclass
class ListAdditions:
    """The items that an import added to a list such as `sys.path`, at its front and its back."""

    front: list[Any]
    back: list[Any]

    @classmethod
    def between(cls, before: list[Any], after: list[Any]) -> ListAdditions:
        old_indices = [index for index, item in enumerate(after) if item in before]
        first_old = old_indices[0] if old_indices else len(after)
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
    """One import that the fork server has made, with the modules that it loaded and its effects."""

    name: str
    modules: dict[str, Any]
    replaced_modules: dict[str, tuple[Any, Any]]  # entries of `sys.modules`: (before, after)
    required_context: dict[str, Any]  # the values in the import context that it depends on
    env_changes: dict[str, Any]
    code_changes: list[AttributeChange]  # submodules attached, and functions replaced
    data_changes: list[AttributeChange]  # other public attributes set in earlier modules
    added_paths: ListAdditions
    added_filters: ListAdditions
    recursion_limit: int | None
    random_words: int  # the 32-bit words that it drew from Python's global generator
    rank_statements: list[RankStatement]  # each worker runs these again
    is_leading: bool = False  # only imports precede it in the script, so it need not be hidden
    # The keys of the script's changes that the import is known not to use.
    harmless_changes: set[str] = field(default_factory=set)

    def undo(self) -> None:
        for name in self.modules:
            sys.modules.pop(name, None)
        sys.modules.update({name: before for name, (before, _) in self.replaced_modules.items()})
        # Data changes are not undone, because other data may have to stay consistent with them.
        for change in self.code_changes:
            _set_attribute(change, change.before)
        self.added_paths.undo(sys.path)
        self.added_filters.undo(warnings.filters)  # type: ignore[arg-type]

    def redo(self) -> None:
        for name, module in self.modules.items():
            sys.modules.setdefault(name, module)
        sys.modules.update({name: after for name, (_, after) in self.replaced_modules.items()})
        for change in [*self.code_changes, *self.data_changes]:
            _set_attribute(change, change.after)
        self.redo_for_process()
        self.added_paths.redo(sys.path)
        self.added_filters.redo(warnings.filters)  # type: ignore[arg-type]
        random.getrandbits(32 * self.random_words)
        if self.recursion_limit:
            sys.setrecursionlimit(self.recursion_limit)

    def redo_for_process(self) -> None:
        """Repeats the effects that a fork does not inherit, since it gets its own environment."""
        for statement in self.rank_statements:
            statement.redo()
        import_context.apply(self.env_changes)


class PreloadedImportFinder:
    """The finder and loader of the preloaded modules, in a warm worker."""

    def __init__(
        self,
        imports: list[PreloadedImport],
        patch_targets: list[PatchTarget],
        import_tracker: ImportTracker,
        on_mismatch: Callable[[str], None],
    ) -> None:
        self._hidden_imports = list(imports)
        self._patch_targets = patch_targets
        self._import_tracker = import_tracker
        self._on_mismatch = on_mismatch
        self._lock = threading.RLock()
        self._specs: dict[int, object] = {}  # by the id of the module

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self._find_hidden_import(name) and import_events.is_import(sys._getframe()):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> Any:
        with self._lock:
            # Redo the earlier hidden imports first, since this one may depend on any of them.
            while wanted := self._find_hidden_import(spec.name):
                is_next = self._hidden_imports[0] is wanted
                if is_next and (difference := self._find_mismatch(wanted)):
                    self._on_mismatch(f"{spec.name} was preloaded with another {difference}")
                preloaded = self._hidden_imports.pop(0)
                preloaded.redo()
                self._import_tracker.ignore_paths(preloaded.added_paths.items)
            module = sys.modules[spec.name]
            self._specs[id(module)] = origins.namespace_of(module).get("__spec__")
            return module

    def exec_module(self, module: object) -> None:
        """Restores the module's original spec, which the import system has just replaced."""
        origins.namespace_of(module)["__spec__"] = self._specs.pop(id(module))

    def reveal_all(self) -> None:
        with self._lock:
            while self._hidden_imports:
                self._hidden_imports.pop(0).redo()

    def _find_hidden_import(self, name: str) -> PreloadedImport | None:
        return next((hidden for hidden in self._hidden_imports if name in hidden.modules), None)

    def _find_mismatch(self, wanted: PreloadedImport) -> str | None:
        """Returns what this run of the script has set up differently from the cold runs."""
        context = self._import_tracker.context_changes()
        for name, value in wanted.required_context.items():
            if context.get(name) != value:
                return import_context.describe(name)
        for target in self._patch_targets:
            if target.has_changed() and target.key not in wanted.harmless_changes:
                return target.path
        if self._import_tracker.has_script_hooks():
            return "set of import hooks"
        return None


def _set_attribute(change: AttributeChange, value: Any) -> None:
    """Sets an attribute, or deletes it for MISSING, without calling a custom `__setattr__`."""
    target, name = change.target, change.name
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        if not isinstance(target, type):
            namespace = object.__getattribute__(target, "__dict__")
            if value is MISSING:
                del namespace[name]
            else:
                namespace[name] = value
        elif value is MISSING:
            type.__delattr__(target, name)
        else:
            type.__setattr__(target, name, value)
