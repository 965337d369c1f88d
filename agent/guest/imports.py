"""Notes which installed modules a script imports, and what it has changed before each."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import CodeType
from typing import Any, NamedTuple

from . import context, import_events, origins, settings, wire
from .namespaces import MAIN_NAMES, Namespaces, loaded_since
from .script import Script

MODULES = "sys.modules"  # in the key of a change, where a module's name would be
_PAUSE_S = 0.2
_MAX_FILES = 20_000
# A comparison of all modules takes tens of milliseconds. Imports beyond these limits are not
# reported, and so not preloaded.
_MAX_IMPORTS = 400
_MAX_CHANGES = 300
# Imports make many objects and little garbage. Collecting it takes a fifth of torch's import.
_WHILE_IMPORTING = (200_000, 10, 10)


class Baseline(NamedTuple):
    """The state of a process before its script starts."""

    namespaces: Namespaces
    settings: dict[str, object]
    known: frozenset[str]  # imports that the agent needs no news of


class ImportLog:
    """A finder for `sys.meta_path` that leaves the finding to the others, and takes notes.

    An import is "outermost" if no library's import is running when it starts. What changes
    between two outermost imports is the script's doing.
    """

    def __init__(
        self, script: Script, baseline: Baseline | None = None, added_paths: Iterable[str] = ()
    ) -> None:
        """A warm worker gets its baseline from the template, since making one takes time."""
        if baseline is None:
            baseline = Baseline(Namespaces(), settings.read(), frozenset())
            baseline.namespaces.add(list(sys.modules))
        self._namespaces, self._settings, self._known = baseline
        self._added_paths = list(added_paths)  # by imports, and not by the script
        self._launch_context = context.read(self._added_paths)
        self._script = script
        self._is_opening = True  # the script has done nothing yet but import libraries
        self._changes: set[str] = set()  # all of the script's, so far
        self._outermost: dict[str, Any] | None = None
        self._hooks_before_import: dict[str, object] = {}
        self._began: list[str] = []  # the modules of that import, in order
        self._last_statement: tuple[CodeType, int] | None = None
        self._finished: deque[dict[str, Any]] = deque()
        self._imports_left = _MAX_IMPORTS
        self._problem = ""
        self._own: deque[tuple[str, str, int]] = deque(maxlen=_MAX_FILES)
        self._installed: deque[tuple[str, int]] = deque(maxlen=_MAX_FILES)
        self._own_names: set[str] = set()
        self._main_thread = threading.get_ident()
        self._last_import_at = time.monotonic()
        self._pid, self._thresholds = os.getpid(), gc.get_threshold()
        os.register_at_fork(after_in_child=self._collect_as_usual)
        if script.path:
            self._own.append(("", script.path, origins.stamp(script.path)))
        if not self._known:
            self._installed += [(path, origins.stamp(path)) for path in origins.site_folders()]

    def install(self, *ahead: Any) -> None:
        """Puts this finder in front of all but those that are given."""
        sys.meta_path[:0] = [*ahead, self]
        self._settings.update(settings.read_hooks())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if os.getpid() != self._pid:
            return None
        self._last_import_at = time.monotonic()
        if gc.get_threshold() == self._thresholds:
            gc.set_threshold(*_WHILE_IMPORTING)
        spec = self._ask_the_others(name, path, target)
        if spec is None:
            return None
        file = spec.origin if spec.has_location and os.path.isabs(spec.origin or "") else None
        if file and origins.is_own(name, file, self._script):
            # Not only imports count here: `python -m` just looks for the module that it runs.
            self._own.append((name, file, origins.stamp(file)))
            self._own_names.add(name)
            self._last_statement, self._is_opening = None, False
        elif import_events.is_import(sys._getframe()):
            if file and not origins.is_standard(file):
                self._installed.append((file, origins.stamp(file)))
            with self._stop_at_an_error():
                self._begin(name, file or "")
        return spec

    def has_news(self) -> bool:
        is_hurrying = gc.get_threshold() == _WHILE_IMPORTING
        return bool(self._finished or self._own or self._installed or is_hurrying)

    def is_paused(self) -> bool:
        """A slow import, such as that of a large native library, is not a pause."""
        if time.monotonic() - self._last_import_at < _PAUSE_S:
            return False
        frame = sys._current_frames().get(self._main_thread)
        while frame is not None and frame.f_code.co_name != "_find_and_load":
            frame = frame.f_back
        return frame is None

    def report(self) -> wire.Imported:
        self._collect_as_usual()
        own = list(_drain(self._own))
        return wire.Imported(
            modules=list(_drain(self._finished)),
            own_modules=[name for name, _, _ in own if name],
            own_files={file: stamp for _, file, stamp in reversed(own)},
            installed_files=dict(_drain(self._installed)),
            problem=self._problem,
        )

    def context(self) -> dict[str, Any]:
        """Returns how the context differs from the one that the process started with."""
        return context.difference(self._launch_context, context.read(self._added_paths))

    def has_script_hooks(self) -> bool:
        """Returns whether there is an import hook that no import has installed."""
        # A library whose import is still running may have added one of its own.
        hooks = self._hooks_before_import if self._outermost else settings.read_hooks()
        return not hooks.items() <= self._settings.items()

    def ignore_paths(self, entries: Iterable[str]) -> None:
        """Takes entries of `sys.path` that a preloaded import has added."""
        self._added_paths += entries

    def _script_settings(self) -> list[str]:
        """Returns the settings that are no longer as the imports have left them."""
        return settings.changed(self._settings, settings.read())

    def _expect_import(self) -> Callable[[], list[str]]:
        """Returns a function to call after an import, so that the script is not held to have
        made the import's changes. That function returns the settings among them."""
        paths, before = list(sys.path), settings.read()

        def note_changes() -> list[str]:
            self._note_added_paths(paths)
            after = settings.read()
            names = settings.changed(before, after)
            by_script = set(settings.changed(self._settings, before))
            kept = {name: self._settings.get(name) for name in by_script}
            self._settings = {**after, **kept}
            return names

        return note_changes

    def _note_added_paths(self, before: list[str]) -> None:
        known = [*before, *self._added_paths]
        self._added_paths += [entry for entry in sys.path if entry not in known]

    def _ask_the_others(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        finders = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            if not hasattr(finder, "find_spec"):  # only the import system can ask an older kind
                return None
            if (spec := finder.find_spec(name, path, target)) is not None:
                return spec
        return None

    def _begin(self, name: str, file: str) -> None:
        if name in self._namespaces.module_ids:  # the script has removed it, to import it again
            self._changes.add(f"{MODULES} {name}")
        if self._outermost is None:
            self._begin_outermost(name, file)
        elif import_events.importing_package(sys._getframe()) != name.partition(".")[0]:
            # Another package's module can be preloaded even if the outermost import cannot.
            if file:
                self._outermost["nested"].append(self._describe(name, file))
            end = functools.partial(self._end_nested, len(self._began), list(sys.path))
            import_events.when_done(name, end)
        self._began.append(name)

    def _end_nested(self, first: int, paths: list[str]) -> None:
        with self._stop_at_an_error():
            self._note_added_paths(paths)
            self._namespaces.add(self._began[first:])

    def _begin_outermost(self, name: str, file: str) -> None:
        is_news = bool(file) and name not in self._known and self._imports_left > 0
        statement = import_events.statement(sys._getframe())
        if is_news and not import_events.are_adjacent(self._last_statement, statement):
            self._note_script_changes()
        self._last_statement = statement if is_news else None
        self._imports_left -= is_news
        self._is_opening &= import_events.opens(self._script.path, statement)
        record = {**self._describe(name, file), "nested": [], "is_opening": self._is_opening}
        record["changes"] = sorted([*self._changes, *map(settings.key, self._script_settings())])
        old_modules, note_changes = dict(sys.modules), self._expect_import()

        def end() -> None:
            with self._stop_at_an_error():
                new_modules = loaded_since(old_modules) - self._own_names
                made = list(map(settings.key, note_changes()))
                if is_news and len(self._changes) <= _MAX_CHANGES and self._imports_left >= 0:
                    self._finish(record, made, new_modules)
                self._namespaces.add(new_modules)
            self._outermost, self._began = None, []

        self._outermost, self._hooks_before_import = record, settings.read_hooks()
        import_events.when_done(name, end)

    def _finish(self, record: dict[str, Any], made: list[str], new_modules: set[str]) -> None:
        """`made` matters if the import is left out: it then changes things before later ones."""
        if not origins.is_standard(record["file"]):
            changes = self._namespaces.changes()
            made += [c.key for c in changes if c.target is not None and not c.is_part_of_importing]
        # A module with a file that this finder was not asked for has come from an import hook.
        unasked = [sys.modules.get(name) for name in new_modules.difference(self._began)]
        specs = [origins.namespace_of(module).get("__spec__") for module in unasked]
        names = {spec.name for spec in specs if isinstance(spec, ModuleSpec) and spec.has_location}
        record["is_hooked"] = bool(names.difference(self._began).intersection(new_modules))
        record["is_loaded"] = record["name"] in sys.modules
        self._finished.append({**record, "made": made})

    def _note_script_changes(self) -> None:
        changes = self._namespaces.changes()
        self._changes.update(change.key for change in changes if not change.is_part_of_importing)
        known = self._namespaces.module_ids
        for name, module in list(sys.modules.items()):
            is_exempt = name in self._own_names or name in MAIN_NAMES
            if known.get(name) != id(module) and not is_exempt:
                self._changes.add(f"{MODULES} {name}")

    @contextlib.contextmanager
    def _stop_at_an_error(self) -> Iterator[None]:
        """Modules can hold any object. One that cannot be inspected must not fail the import."""
        try:
            yield
        except Exception as error:
            self._imports_left, self._problem = -1, repr(error)[:200]

    def _describe(self, name: str, file: str) -> dict[str, Any]:
        return {"name": name, "file": file, "context": self.context()}

    def _collect_as_usual(self) -> None:
        if gc.get_threshold() == _WHILE_IMPORTING:  # else the script has its own
            gc.set_threshold(*self._thresholds)


def _drain(queue: deque[Any]) -> Iterable[Any]:
    """Empties a queue to which another thread may be adding."""
    while queue:
        yield queue.popleft()
