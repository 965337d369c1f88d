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

from ..ipc import worker_messages
from ..script import ScriptRunner
from . import global_settings, import_context, import_events, origins
from .attribute_tracker import MAIN_MODULE_NAMES, AttributeTracker, modules_loaded_since

SYS_MODULES_OWNER = "sys.modules"  # in the key of a change, where a module's name would be
_PAUSE_S = 0.2
_MAX_FILES = 20_000
# A comparison of all modules takes tens of milliseconds. Imports beyond these limits are not
# reported, and so not preloaded.
_MAX_IMPORTS = 400
_MAX_CHANGES = 300
# Imports make many objects and little garbage. Collecting it takes a fifth of torch's import.
_IMPORT_GC_THRESHOLDS = (200_000, 10, 10)


class ImportBaseline(NamedTuple):
    """The state of a process before its script starts."""

    attributes: AttributeTracker
    settings: dict[str, object]
    known_imports: frozenset[str]  # imports that the agent needs no news of


class ImportTracker:
    """A finder for `sys.meta_path` that leaves the finding to the others, and takes notes.

    An import is "outermost" if no library's import is running when it starts. What changes
    between two outermost imports is the script's doing.
    """

    def __init__(
        self,
        script: ScriptRunner,
        baseline: ImportBaseline | None = None,
        added_paths: Iterable[str] = (),
    ) -> None:
        """A warm worker gets its baseline from the template, since making one takes time."""
        if baseline is None:
            baseline = ImportBaseline(AttributeTracker(), global_settings.read(), frozenset())
            baseline.attributes.watch_modules(list(sys.modules))
        self._attributes, self._settings, self._known_imports = baseline
        self._added_paths = list(added_paths)  # by imports, and not by the script
        self._launch_context = import_context.read(self._added_paths)
        self._script = script
        self._is_leading = True  # the script has done nothing yet but import libraries
        self._script_changes: set[str] = set()  # all of the script's, so far
        self._outermost: dict[str, Any] | None = None
        self._hooks_before_import: dict[str, object] = {}
        self._started_modules: list[str] = []  # the modules of that import, in order
        self._last_statement: tuple[CodeType, int] | None = None
        self._finished_imports: deque[dict[str, Any]] = deque()
        self._imports_left = _MAX_IMPORTS
        self._problem = ""
        self._job_files: deque[tuple[str, str, int]] = deque(maxlen=_MAX_FILES)
        self._installed_files: deque[tuple[str, int]] = deque(maxlen=_MAX_FILES)
        self._job_modules: set[str] = set()
        self._main_thread = threading.get_ident()
        self._last_import_at = time.monotonic()
        self._pid, self._gc_thresholds = os.getpid(), gc.get_threshold()
        os.register_at_fork(after_in_child=self._restore_gc_thresholds)
        if script.path:
            self._job_files.append(("", script.path, origins.file_fingerprint(script.path)))
        if not self._known_imports:
            self._installed_files += [
                (path, origins.file_fingerprint(path)) for path in origins.site_dirs()
            ]

    def install(self, *ahead: Any) -> None:
        """Puts this finder in front of all but those that are given."""
        sys.meta_path[:0] = [*ahead, self]
        self._settings.update(global_settings.read_import_hooks())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if os.getpid() != self._pid:
            return None
        self._last_import_at = time.monotonic()
        if gc.get_threshold() == self._gc_thresholds:
            gc.set_threshold(*_IMPORT_GC_THRESHOLDS)
        spec = self._find_with_other_finders(name, path, target)
        if spec is None:
            return None
        file = spec.origin if spec.has_location and os.path.isabs(spec.origin or "") else None
        if file and origins.is_job_code(name, file, self._script):
            # Not only imports count here: `python -m` just looks for the module that it runs.
            self._job_files.append((name, file, origins.file_fingerprint(file)))
            self._job_modules.add(name)
            self._last_statement, self._is_leading = None, False
        elif import_events.is_import(sys._getframe()):
            if file and not origins.is_stdlib(file):
                self._installed_files.append((file, origins.file_fingerprint(file)))
            with self._stop_on_error():
                self._begin_import(name, file or "")
        return spec

    def has_pending_report(self) -> bool:
        is_hurrying = gc.get_threshold() == _IMPORT_GC_THRESHOLDS
        return bool(
            self._finished_imports or self._job_files or self._installed_files or is_hurrying
        )

    def is_idle(self) -> bool:
        """A slow import, such as that of a large native library, is not a pause."""
        if time.monotonic() - self._last_import_at < _PAUSE_S:
            return False
        frame = sys._current_frames().get(self._main_thread)
        while frame is not None and frame.f_code.co_name != "_find_and_load":
            frame = frame.f_back
        return frame is None

    def take_report(self) -> worker_messages.ImportReport:
        self._restore_gc_thresholds()
        own = list(_drain(self._job_files))
        return worker_messages.ImportReport(
            modules=list(_drain(self._finished_imports)),
            job_modules=[name for name, _, _ in own if name],
            job_files={file: stamp for _, file, stamp in reversed(own)},
            installed_files=dict(_drain(self._installed_files)),
            problem=self._problem,
        )

    def context_changes(self) -> dict[str, Any]:
        """Returns how the context differs from the one that the process started with."""
        return import_context.difference(
            self._launch_context, import_context.read(self._added_paths)
        )

    def has_script_hooks(self) -> bool:
        """Returns whether there is an import hook that no import has installed."""
        # A library whose import is still running may have added one of its own.
        hooks = (
            self._hooks_before_import if self._outermost else global_settings.read_import_hooks()
        )
        return not hooks.items() <= self._settings.items()

    def ignore_paths(self, entries: Iterable[str]) -> None:
        """Takes entries of `sys.path` that a preloaded import has added."""
        self._added_paths += entries

    def _settings_changed_by_script(self) -> list[str]:
        """Returns the settings that are no longer as the imports have left them."""
        return global_settings.changed_names(self._settings, global_settings.read())

    def _track_import_effects(self) -> Callable[[], list[str]]:
        """Returns a function to call after an import, so that the script is not held to have
        made the import's changes. That function returns the settings among them."""
        paths, before = list(sys.path), global_settings.read()

        def note_changes() -> list[str]:
            self._track_added_paths(paths)
            after = global_settings.read()
            names = global_settings.changed_names(before, after)
            by_script = set(global_settings.changed_names(self._settings, before))
            kept = {name: self._settings.get(name) for name in by_script}
            self._settings = {**after, **kept}
            return names

        return note_changes

    def _track_added_paths(self, before: list[str]) -> None:
        known = [*before, *self._added_paths]
        self._added_paths += [entry for entry in sys.path if entry not in known]

    def _find_with_other_finders(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        finders = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            if not hasattr(finder, "find_spec"):  # only the import system can ask an older kind
                return None
            if (spec := finder.find_spec(name, path, target)) is not None:
                return spec
        return None

    def _begin_import(self, name: str, file: str) -> None:
        if name in self._attributes.module_ids:  # the script has removed it, to import it again
            self._script_changes.add(f"{SYS_MODULES_OWNER} {name}")
        if self._outermost is None:
            self._begin_outermost(name, file)
        elif import_events.importing_package(sys._getframe()) != name.partition(".")[0]:
            # Another package's module can be preloaded even if the outermost import cannot.
            if file:
                self._outermost["nested"].append(self._describe(name, file))
            end = functools.partial(self._end_nested, len(self._started_modules), list(sys.path))
            import_events.call_after_import(name, end)
        self._started_modules.append(name)

    def _end_nested(self, first: int, paths: list[str]) -> None:
        with self._stop_on_error():
            self._track_added_paths(paths)
            self._attributes.watch_modules(self._started_modules[first:])

    def _begin_outermost(self, name: str, file: str) -> None:
        is_news = bool(file) and name not in self._known_imports and self._imports_left > 0
        statement = import_events.current_import_statement(sys._getframe())
        if is_news and not import_events.are_adjacent(self._last_statement, statement):
            self._collect_script_changes()
        self._last_statement = statement if is_news else None
        self._imports_left -= is_news
        self._is_leading &= import_events.is_leading_import(self._script.path, statement)
        record = {**self._describe(name, file), "nested": [], "is_opening": self._is_leading}
        record["changes"] = sorted(
            [
                *self._script_changes,
                *map(global_settings.change_key, self._settings_changed_by_script()),
            ]
        )
        old_modules, note_changes = dict(sys.modules), self._track_import_effects()

        def end() -> None:
            with self._stop_on_error():
                new_modules = modules_loaded_since(old_modules) - self._job_modules
                made = list(map(global_settings.change_key, note_changes()))
                if (
                    is_news
                    and len(self._script_changes) <= _MAX_CHANGES
                    and self._imports_left >= 0
                ):
                    self._finish_import(record, made, new_modules)
                self._attributes.watch_modules(new_modules)
            self._outermost, self._started_modules = None, []

        self._outermost, self._hooks_before_import = record, global_settings.read_import_hooks()
        import_events.call_after_import(name, end)

    def _finish_import(
        self, record: dict[str, Any], made: list[str], new_modules: set[str]
    ) -> None:
        """`made` matters if the import is left out: it then changes things before later ones."""
        if not origins.is_stdlib(record["file"]):
            changes = self._attributes.take_changes()
            made += [c.key for c in changes if c.target is not None and not c.is_import_side_effect]
        # A module with a file that this finder was not asked for has come from an import hook.
        unasked = [sys.modules.get(name) for name in new_modules.difference(self._started_modules)]
        specs = [origins.namespace_of(module).get("__spec__") for module in unasked]
        names = {spec.name for spec in specs if isinstance(spec, ModuleSpec) and spec.has_location}
        record["is_hooked"] = bool(
            names.difference(self._started_modules).intersection(new_modules)
        )
        record["is_loaded"] = record["name"] in sys.modules
        self._finished_imports.append({**record, "made": made})

    def _collect_script_changes(self) -> None:
        changes = self._attributes.take_changes()
        self._script_changes.update(
            change.key for change in changes if not change.is_import_side_effect
        )
        known = self._attributes.module_ids
        for name, module in list(sys.modules.items()):
            is_exempt = name in self._job_modules or name in MAIN_MODULE_NAMES
            if known.get(name) != id(module) and not is_exempt:
                self._script_changes.add(f"{SYS_MODULES_OWNER} {name}")

    @contextlib.contextmanager
    def _stop_on_error(self) -> Iterator[None]:
        """Modules can hold any object. One that cannot be inspected must not fail the import."""
        try:
            yield
        except Exception as error:
            self._imports_left, self._problem = -1, repr(error)[:200]

    def _describe(self, name: str, file: str) -> dict[str, Any]:
        return {"name": name, "file": file, "context": self.context_changes()}

    def _restore_gc_thresholds(self) -> None:
        if gc.get_threshold() == _IMPORT_GC_THRESHOLDS:  # else the script has its own
            gc.set_threshold(*self._gc_thresholds)


def _drain(queue: deque[Any]) -> Iterable[Any]:
    """Empties a queue to which another thread may be adding."""
    while queue:
        yield queue.popleft()
