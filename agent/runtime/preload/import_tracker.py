"""Tracks which installed modules a worker imports, and what the script changed before each."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import CodeType
from typing import Any, NamedTuple

from ..frames import current_frames
from ..ipc import worker_messages
from ..ipc.import_types import NestedImport, ReportedImport
from ..script import ScriptRunner
from . import global_settings, import_context, import_events, origins
from .attribute_tracker import (
    MAIN_MODULE_NAMES,
    AttributeChange,
    AttributeTracker,
    modules_loaded_since,
)

SYS_MODULES_OWNER = "sys.modules"  # the owner in the key of a changed entry
# In torch 2.8, this module adds a new temporary directory to `sys.path`. Whatever torch imports
# afterwards would seem to have another `sys.path` in each worker, and would not be preloaded.
_TEMP_PATH_MODULE = "torch.distributed.nn.jit.instantiator"
_PAUSE_S = 0.2  # without a new import for this long, the imports have paused
_MAX_FILES = 20_000
# An import may need a comparison of all modules, which takes tens of milliseconds. Imports beyond
# these limits are not reported, and so not preloaded.
_MAX_IMPORTS = 400
_MAX_CHANGES = 300
# Imports create many objects and little garbage, so collections are made rare while they run. With
# the usual thresholds, collections take a fifth of the time of `import torch`.
_IMPORT_GC_THRESHOLDS = (200_000, 10, 10)


class ImportBaseline(NamedTuple):
    """The state of a process before its script starts."""

    attributes: AttributeTracker
    settings: dict[str, object]
    known_imports: frozenset[str]  # the agent knows these, so they are not reported


class ImportTracker:
    """A finder on `sys.meta_path` that observes imports and delegates them to the other finders.

    An import is "outermost" if no library's import is running when it starts. Whatever changes
    between two outermost imports is attributed to the script.
    """

    def __init__(
        self,
        script: ScriptRunner,
        baseline: ImportBaseline | None = None,
        added_paths: Iterable[str] = (),
    ) -> None:
        """A warm worker passes the fork server's baseline, because computing one is slow."""
        if baseline is None:
            baseline = ImportBaseline(AttributeTracker(), global_settings.read(), frozenset())
            baseline.attributes.watch_modules(list(sys.modules))
        self._attributes, self._settings, self._known_imports = baseline
        self._added_paths = list(added_paths)  # the `sys.path` entries that imports added
        self._launch_context = import_context.read(self._added_paths)
        self._script = script
        self._is_leading = True  # the script has so far only imported libraries
        self._script_changes: set[str] = set()  # the keys of the script's changes so far
        self._outermost: ReportedImport | None = None  # the one that is running
        self._hooks_before_import: dict[str, object] = {}
        self._removed_modules: set[str] = set()  # from `sys.modules`, before it began
        self._started_modules: list[str] = []  # the modules that it has started to load, in order
        self._nested_ends: dict[str, int] = {}  # that list's length at each nested import's end
        self._last_statement: tuple[CodeType, int] | None = None
        self._finished_imports: deque[ReportedImport] = deque()
        self._imports_left = _MAX_IMPORTS
        self._problem = ""
        # Each job file has its module name, path and fingerprint; an installed one, the last two.
        self._job_files: deque[tuple[str, str, int]] = deque(maxlen=_MAX_FILES)
        self._installed_files: deque[tuple[str, int]] = deque(maxlen=_MAX_FILES)
        self._job_modules: set[str] = set()
        self._main_thread = threading.get_ident()
        self._last_import_at = time.monotonic()
        self._pid = os.getpid()
        self._gc_thresholds = gc.get_threshold()
        os.register_at_fork(after_in_child=self._restore_gc_thresholds)
        if script.path:
            self._job_files.append(("", script.path, origins.file_fingerprint(script.path)))
        if not self._known_imports:
            self._installed_files += [
                (path, origins.file_fingerprint(path)) for path in origins.site_dirs()
            ]

    def install(self, preloaded_finder: Any = None) -> None:
        """Puts the tracker first on `sys.meta_path`, or second after a warm worker's finder."""
        sys.meta_path.insert(0, self)
        if preloaded_finder:
            sys.meta_path.insert(0, preloaded_finder)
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
            # A lookup without an import counts too: `python -m` only looks up its module.
            self._job_files.append((name, file, origins.file_fingerprint(file)))
            self._job_modules.add(name)
            self._last_statement = None
            self._is_leading = False
        elif import_events.is_import(sys._getframe()):
            if file and not origins.is_stdlib(file):
                self._installed_files.append((file, origins.file_fingerprint(file)))
            with self._stop_on_error():
                self._begin_import(name, file or "")
        return spec

    def has_pending_report(self) -> bool:
        """Returns whether `take_report` has something to report, or gc thresholds to restore."""
        has_entries = bool(self._finished_imports or self._job_files or self._installed_files)
        return has_entries or gc.get_threshold() == _IMPORT_GC_THRESHOLDS

    def is_idle(self) -> bool:
        """Returns whether no import is running, and none has started recently."""
        if time.monotonic() - self._last_import_at < _PAUSE_S:
            return False
        frame = current_frames().get(self._main_thread)
        while frame is not None and frame.f_code.co_name != "_find_and_load":
            frame = frame.f_back
        return frame is None

    def take_report(self) -> worker_messages.ImportReport:
        self._restore_gc_thresholds()
        job_files = list(_drain(self._job_files))
        return worker_messages.ImportReport(
            modules=list(_drain(self._finished_imports)),
            job_modules=[name for name, _, _ in job_files if name],
            # If a file was seen twice, the first fingerprint counts.
            job_files={file: fingerprint for _, file, fingerprint in reversed(job_files)},
            installed_files=dict(_drain(self._installed_files)),
            problem=self._problem,
        )

    def context_changes(self) -> dict[str, Any]:
        """Returns how the import context differs from the one that the process started with."""
        return import_context.difference(
            self._launch_context, import_context.read(self._added_paths)
        )

    def has_script_hooks(self) -> bool:
        """Returns whether the script itself, not an import, has installed an import hook."""
        # Ignore hooks added during the running import: those are the library's.
        hooks = (
            self._hooks_before_import if self._outermost else global_settings.read_import_hooks()
        )
        return not hooks.items() <= self._settings.items()

    def ignore_paths(self, entries: Iterable[str]) -> None:
        """Attributes these entries of `sys.path` to a preloaded import, not to the script."""
        self._added_paths += entries

    def _settings_changed_by_script(self) -> list[str]:
        """Returns the settings that differ from how the imports left them."""
        return global_settings.changed_names(self._settings, global_settings.read())

    def _absorb_import_settings(self, before: dict[str, object]) -> list[str]:
        """Returns the settings that an import changed, and stops attributing them to the script.

        `before` holds the settings at the start of the import.
        """
        after = global_settings.read()
        changed_by_script = global_settings.changed_names(self._settings, before)
        old_baseline = {name: self._settings.get(name) for name in changed_by_script}
        self._settings = {**after, **old_baseline}
        return global_settings.changed_names(before, after)

    def _track_added_paths(self, before: list[str]) -> None:
        known = [*before, *self._added_paths]
        self._added_paths += [entry for entry in sys.path if entry not in known]

    def _find_with_other_finders(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        finders = list(sys.meta_path)
        if self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):  # leave a legacy finder to the import system
                return None
            if (spec := finder.find_spec(name, path, target)) is not None:
                return spec
        return None

    def _begin_import(self, name: str, file: str) -> None:
        if self._outermost is None:
            self._removed_modules = self._attributes.module_ids.keys() - sys.modules.keys()
        if name in self._removed_modules:  # the script removed it to import it again
            self._script_changes.add(f"{SYS_MODULES_OWNER} {name}")
        if self._outermost is None:
            self._begin_outermost(name, file)
        elif import_events.importing_package(sys._getframe()) != name.partition(".")[0]:
            # A module of another package can be preloaded even if the outermost import cannot.
            if file:
                nested = NestedImport(
                    name=name, file=file, context=self.context_changes(), later_changes=[]
                )
                self._outermost["nested"].append(nested)
            end = functools.partial(
                self._end_nested, name, len(self._started_modules), list(sys.path)
            )
            import_events.call_after_import(name, end)
        elif name == _TEMP_PATH_MODULE:
            track = functools.partial(self._track_added_paths, list(sys.path))
            import_events.call_after_import(name, track)
        self._started_modules.append(name)

    def _end_nested(self, name: str, first_module_index: int, paths_before: list[str]) -> None:
        with self._stop_on_error():
            self._nested_ends[name] = len(self._started_modules)
            self._track_added_paths(paths_before)
            self._attributes.watch_modules(self._started_modules[first_module_index:])

    def _begin_outermost(self, name: str, file: str) -> None:
        should_report = bool(file) and name not in self._known_imports and self._imports_left > 0
        statement = import_events.current_import_statement(sys._getframe())
        # The comparison is slow, and the script changes nothing between adjacent import statements.
        if should_report and not import_events.are_adjacent(self._last_statement, statement):
            self._collect_script_changes()
        self._last_statement = statement if should_report else None
        self._imports_left -= should_report
        self._is_leading &= import_events.is_leading_import(self._script.path, statement)
        changed_settings = map(global_settings.change_key, self._settings_changed_by_script())
        reported = ReportedImport(
            name=name,
            file=file,
            context=self.context_changes(),
            nested=[],
            script_changes=sorted([*self._script_changes, *changed_settings]),
            is_leading=self._is_leading,
            # `_finish_import` sets these three.
            import_changes=[],
            is_loaded=False,
            uses_import_hook=False,
        )
        modules_before = dict(sys.modules)
        paths_before = list(sys.path)
        settings_before = global_settings.read()

        def end() -> None:
            with self._stop_on_error():
                new_modules = modules_loaded_since(modules_before) - self._job_modules
                self._track_added_paths(paths_before)
                import_settings = self._absorb_import_settings(settings_before)
                has_too_many_changes = len(self._script_changes) > _MAX_CHANGES
                if should_report and not has_too_many_changes and not self._problem:
                    self._finish_import(reported, import_settings, new_modules)
                self._attributes.watch_modules(new_modules)
            self._outermost = None
            self._started_modules, self._nested_ends = [], {}

        self._outermost = reported
        self._hooks_before_import = global_settings.read_import_hooks()
        import_events.call_after_import(name, end)

    def _finish_import(
        self, reported: ReportedImport, changed_settings: list[str], new_modules: set[str]
    ) -> None:
        """Completes the description of an outermost import, and queues it for the next report."""
        # These changes matter if the import is left out: they then precede the later imports.
        reported["import_changes"] = list(map(global_settings.change_key, changed_settings))
        if not origins.is_stdlib(reported["file"]):
            changes = [
                change
                for change in self._attributes.take_changes()
                if change.target is not None and not change.is_import_side_effect
            ]
            reported["import_changes"] += [change.key for change in changes]
            self._find_later_changes(reported["nested"], changes)
        # A module with a file that this finder was not asked for came from an import hook.
        unseen = new_modules.difference(self._started_modules)
        specs = [origins.namespace_of(sys.modules.get(name)).get("__spec__") for name in unseen]
        reported["uses_import_hook"] = any(
            isinstance(spec, ModuleSpec) and spec.has_location and spec.name in unseen
            for spec in specs
        )
        reported["is_loaded"] = reported["name"] in sys.modules
        self._finished_imports.append(reported)

    def _find_later_changes(
        self, nested_imports: list[NestedImport], changes: list[AttributeChange]
    ) -> None:
        """Notes the functions that were put in place after each nested import had ended.

        A function cannot have been put anywhere before its module began to load.
        """
        starts = {name: index for index, name in reversed(list(enumerate(self._started_modules)))}
        earliest = {change.key: starts.get(change.defining_module, -1) for change in changes}
        for nested in nested_imports:
            end = self._nested_ends.get(nested["name"], len(self._started_modules))
            nested["later_changes"] = [key for key, start in earliest.items() if start >= end]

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
        """Stops reporting imports if inspecting a module raises. The import itself continues.

        A module can hold any object, so any exception is possible.
        """
        try:
            yield
        except Exception as error:
            self._imports_left = 0
            self._problem = repr(error)[:200]

    def _restore_gc_thresholds(self) -> None:
        if gc.get_threshold() == _IMPORT_GC_THRESHOLDS:  # otherwise the script has set its own
            gc.set_threshold(*self._gc_thresholds)


def _drain(queue: deque[Any]) -> Iterable[Any]:
    """Empties a queue to which another thread may be appending."""
    while queue:
        yield queue.popleft()
