"""Makes the job's imports in the fork server, and rejects those that forks could not share."""

from __future__ import annotations

import contextlib
import importlib
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

from .. import fork_safety
from ..fork_backup import ProcessBackup
from ..ipc import helper_messages
from ..ipc.import_types import PlannedImport
from ..nvml_references import NvmlReferences
from . import global_settings, import_context, import_events, origins
from .attribute_tracker import (
    MAIN_MODULE_NAMES,
    AttributeChange,
    AttributeTracker,
    modules_loaded_since,
)
from .finder import ListAdditions, PreloadedImport
from .rank_zero import RankZeroTracker
from .rng import RngTracker
from .usage_tracer import UsageTracer

# NVML is shut down for each backup. Initializing it again can take seconds on a node with many
# GPUs, so the next backup is postponed by this multiple of that time.
_BACKUP_DELAY_FACTOR = 10


class NotPreloadable(Exception):
    """An import must not stay in this fork server. `reason` is a phrase such as "reads RANK"."""

    def __init__(self, module: str, reason: str, needs_reimport: bool = False) -> None:
        super().__init__(f"{module} {reason}")
        self.module = module
        self.reason = reason
        self.needs_reimport = needs_reimport


class Preloader:
    def __init__(self) -> None:
        self.imports: list[PreloadedImport] = []
        self.rng = RngTracker()
        self.nvml = NvmlReferences()
        self.backup = ProcessBackup()
        self._rank_zero = RankZeroTracker()
        self._first_gpu_user = ""  # the first import after which a GPU was open
        self.attributes = AttributeTracker(keeps_values=True)
        self.attributes.watch_modules(list(sys.modules))
        self._launch_context = import_context.read()
        self._env_changes: dict[str, Any] = {}  # the imports' changes to the environment
        self._changed_keys: set[str] = set()  # the keys of their other changes
        self._by_module: dict[str, tuple[PreloadedImport, UsageTracer]] = {}

    def preload(self, request: helper_messages.PreloadRequest) -> bool:
        """Makes the planned imports that are still missing, and returns True.

        Raises NotPreloadable, after which the process is of no use. If the caller then hands over
        to `backup`, the call returns False in that process.
        """
        self.nvml.restore()
        for planned in request.modules:
            if not set(planned["required_variables"]) <= self._env_changes.keys():
                continue
            if planned["name"] not in sys.modules:
                if self.backup.is_due and self._renew_backup():
                    return False
                self._import(planned, request)
                if not self._first_gpu_user and fork_safety.open_gpus():
                    self._first_gpu_user = planned["name"]
            if planned["name"] in self._by_module:
                self._check_changes(planned)
        self._set_context({})
        self.nvml.release()
        if self._first_gpu_user and (devices := fork_safety.open_gpus()):
            raise NotPreloadable(self._first_gpu_user, f"keeps {min(devices)} open")
        self.backup.discard()
        return True

    def _renew_backup(self) -> bool:
        """Returns True in the backup, once it has taken over."""
        self._set_context({})
        had_nvml = self.nvml.release()
        if self.backup.renew():
            self.rng.accept_states()  # the fork has reseeded some generators
            return True
        if had_nvml:
            started_at = time.monotonic()
            self.nvml.restore()
            self.backup.postpone(_BACKUP_DELAY_FACTOR * (time.monotonic() - started_at))
        return False

    def _set_context(self, changes: dict[str, Any]) -> None:
        """Restores the fork server's initial import context, with the given changes applied."""
        wanted = {**self._launch_context, **changes}
        wanted = {name: value for name, value in wanted.items() if value is not None}
        import_context.apply(import_context.difference(import_context.read(), wanted))
        for preloaded in self.imports:
            preloaded.added_paths.redo(sys.path)

    def _import(self, planned: PlannedImport, request: helper_messages.PreloadRequest) -> None:
        name = planned["name"]
        context = {**self._env_changes, **planned["context"]}
        usage = UsageTracer()
        guard = _LeftOutGuard(request.left_out)
        try:
            self._set_context(context)
            before = _PreImportState()
            with contextlib.ExitStack() as stack:
                env_reads = stack.enter_context(
                    fork_safety.track_env_reads(self._rank_zero.claim_read)
                )
                argv_reads = stack.enter_context(fork_safety.track_argv_reads())
                stack.enter_context(self.rng.track())
                stack.enter_context(guard.installed())
                if planned["script_changes"] or planned["inherited_changes"]:
                    stack.enter_context(usage.trace())
                module = importlib.import_module(name)
        except BaseException as error:
            reason = f"raises {type(error).__name__} when the fork server imports it"
            raise NotPreloadable(name, guard.problem or reason) from None
        usage.modules = sys.modules.keys() - before.modules.keys()
        usage.changed_settings = global_settings.changed_names(
            before.settings, global_settings.read()
        )
        context_changes = import_context.difference(before.context, import_context.read())
        context_changes.pop(import_context.SYS_PATH_KEY, None)

        rank_reads = env_reads.intersection(request.rank_variables) | argv_reads
        problem = (
            _find_rank_dependency(rank_reads, before, request.rank_aliases)
            or self._rank_zero.find_problem()
            or guard.problem
            or _find_wrong_module(planned, module, usage, request)
            or fork_safety.find_problem(before.descriptors)
            or self.rng.find_problem(usage.modules)
            or _find_unshareable_change(usage, context_changes)
        )
        if problem:
            raise NotPreloadable(name, problem)

        required_keys = set(env_reads)
        files = [origins.module_file(sys.modules[loaded]) for loaded in usage.modules]
        if not all(map(origins.is_stdlib, files)):
            required_keys.update(import_context.NON_ENV_KEYS)
        required_context = {key: context.get(key) for key in required_keys}
        self._register_import(name, before, usage, required_context, context_changes)

    def _register_import(
        self,
        name: str,
        before: _PreImportState,
        usage: UsageTracer,
        required_context: dict[str, Any],
        env_changes: dict[str, Any],
    ) -> None:
        """Saves what an accepted import did, so that a worker can undo and redo it."""
        changes = self.attributes.take_rebindings()
        loaded_names = modules_loaded_since(before.modules)
        self.attributes.watch_modules(loaded_names)
        modules = {
            key: module
            for key, module in sys.modules.items()
            if key in usage.modules and module is not None and key not in MAIN_MODULE_NAMES
        }
        replaced_names = loaded_names & before.modules.keys()
        limit = sys.getrecursionlimit()
        earlier_random_words = sum(earlier.random_words for earlier in self.imports)
        preloaded = PreloadedImport(
            name=name,
            modules=modules,
            replaced_modules={
                key: (before.modules[key], sys.modules[key]) for key in replaced_names
            },
            required_context=required_context,
            env_changes=env_changes,
            code_changes=[change for change in changes if _is_code_change(change)],
            data_changes=[change for change in changes if _is_public_data_change(change)],
            added_paths=ListAdditions.between(before.paths, sys.path),
            added_filters=ListAdditions.between(before.filters, list(warnings.filters)),
            recursion_limit=limit if limit != before.recursion_limit else None,
            random_words=self.rng.words_drawn - earlier_random_words,
            rank_statements=self._rank_zero.take_statements(),
        )
        self.imports.append(preloaded)
        self._env_changes.update(env_changes)
        self._changed_keys.update(change.key for change in changes)
        self._changed_keys.update(map(global_settings.change_key, usage.changed_settings))
        self._by_module.update(dict.fromkeys(usage.modules, (preloaded, usage)))

    def _check_changes(self, planned: PlannedImport) -> None:
        """Rejects an import that uses something that the job changes before making it.

        This runs for every request, because a later report can add changes to an earlier import.
        """
        name = planned["name"]
        preloaded, usage = self._by_module[name]
        preloaded.is_leading |= planned["is_leading"] and preloaded.name == name
        # Some changes of a left-out import come from its nested imports. If those are preloaded,
        # the fork server has made the same changes.
        inherited = set(planned["inherited_changes"]) - self._changed_keys
        changes = inherited.union(planned["script_changes"]) - preloaded.harmless_changes
        if changes and not usage.is_traced:
            raise NotPreloadable(
                name, "has to be imported again, with tracing", needs_reimport=True
            )
        if used := usage.find_used_change(sorted(changes)):
            raise NotPreloadable(name, f"uses {used}, which the job changes before importing it")
        preloaded.harmless_changes.update(planned["script_changes"], planned["inherited_changes"])


class _LeftOutGuard:
    """A finder that ends an import as soon as it needs a module that is left out."""

    def __init__(self, left_out: list[str]) -> None:
        self._left_out = frozenset(left_out)
        self.problem = ""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._left_out and import_events.is_import(sys._getframe()):
            self.problem = f"imports {name}"
            raise SystemExit  # unlike an ImportError, packages do not catch this


class _PreImportState:
    """The state of the process before an import."""

    def __init__(self) -> None:
        self.modules = dict(sys.modules)
        self.context = import_context.read()
        self.settings = global_settings.read()
        self.paths = list(sys.path)
        self.filters = list(warnings.filters)
        self.recursion_limit = sys.getrecursionlimit()
        self.descriptors = fork_safety.unshareable_fds()
        self.native_libraries = fork_safety.native_libraries()


def _find_rank_dependency(rank_reads: set[str], before: _PreImportState, aliases: list[str]) -> str:
    if rank_reads:
        return f"reads {min(rank_reads)}"
    new_libraries = fork_safety.native_libraries() - before.native_libraries
    if variable := fork_safety.find_native_rank_variable(new_libraries, aliases):
        return f"loads native code that may read {variable}"
    return ""


def _find_wrong_module(
    planned: PlannedImport,
    module: object,
    usage: UsageTracer,
    request: helper_messages.PreloadRequest,
) -> str:
    if planned["file"] and origins.module_file(module) != planned["file"]:
        return "is loaded from a different file in the workers"
    if job_modules := usage.modules.intersection(request.job_modules):
        return f"imports the job's own module {min(job_modules)}"
    if left_out := usage.modules.intersection(request.left_out):
        return f"imports {min(left_out)}"
    return ""


def _find_unshareable_change(usage: UsageTracer, context_changes: dict[str, Any]) -> str:
    for name in usage.changed_settings:
        if not global_settings.is_shareable(name):
            return f"changes {name}"
    for key in context_changes:
        if key in import_context.NON_ENV_KEYS:
            return f"changes {import_context.describe(key)}"
    return ""


def _is_code_change(change: AttributeChange) -> bool:
    return change.is_submodule or (callable(change.before) and callable(change.after))


def _is_public_data_change(change: AttributeChange) -> bool:
    return not _is_code_change(change) and not change.name.startswith("_")
