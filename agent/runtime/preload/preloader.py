"""Makes the job's imports in the template, and refuses those that forks could not share."""

from __future__ import annotations

import contextlib
import importlib
import sys
import warnings
from typing import Any

from .. import fork_safety
from ..ipc import helper_messages
from . import global_settings, import_context, origins
from .attribute_tracker import (
    MAIN_MODULE_NAMES,
    AttributeChange,
    AttributeTracker,
    modules_loaded_since,
)
from .finder import ListAdditions, PreloadedImport
from .rng import RngTracker
from .usage_tracer import UsageTracer

# Lets `torch.cuda.is_available()` answer without starting CUDA.
_IMPORT_ENV = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class _NotPreloadable(Exception):
    """Says what an import does that keeps it out of the template."""


class Preloader:
    def __init__(self) -> None:
        self.imports: list[PreloadedImport] = []
        self.rng = RngTracker()
        self.attributes = AttributeTracker(keeps_values=True)
        self.attributes.watch_modules(list(sys.modules))
        self._launch_context = import_context.read()
        self._env_changes: dict[str, Any] = {}  # what the imports have done to the environment
        self._changed_keys: set[str] = set()  # the keys of all else that they have changed
        self._by_module: dict[str, tuple[PreloadedImport, UsageTracer]] = {}

    def preload(
        self, order: helper_messages.PreloadRequest
    ) -> helper_messages.ForkServerResult | None:
        """Returns what went wrong. An import cannot be undone, so this template is then lost."""
        for module in order.modules:
            # Another node's plan names variables but gives no values. It is followed only where
            # the imports so far have set them, and not the script.
            if not set(module.get("expects", ())) <= self._env_changes.keys():
                continue
            try:
                if module["name"] not in sys.modules:
                    self._import(module, order)
                if module["name"] in self._by_module:
                    self._check_changes(module)
            except _NotPreloadable as unfit:
                return helper_messages.ForkServerResult(str(unfit), module["name"])
        self._set_context({})
        return None

    def _set_context(self, changes: dict[str, Any]) -> None:
        """Sets up the context that the template began with, and those changes to it."""
        wanted = {**self._launch_context, **changes}
        wanted = {name: value for name, value in wanted.items() if value is not None}
        import_context.apply(import_context.difference(import_context.read(), wanted))
        for preloaded in self.imports:
            preloaded.added_paths.redo(sys.path)

    def _import(self, module: dict[str, Any], order: helper_messages.PreloadRequest) -> None:
        changes = {**self._env_changes, **module["context"]}
        usage = UsageTracer()
        descriptors, libraries = fork_safety.unshareable_fds(), fork_safety.native_libraries()
        try:
            self._set_context({**changes, **_IMPORT_ENV})
            before = _PreImportState()
            with contextlib.ExitStack() as stack:
                variables = stack.enter_context(fork_safety.track_env_reads())
                arguments = stack.enter_context(fork_safety.track_argv_reads())
                stack.enter_context(self.rng.track())
                if module["changes"] or module["inherited"]:
                    stack.enter_context(usage.trace())
                loaded = importlib.import_module(module["name"])
        except BaseException as error:
            raise _NotPreloadable(f"raises {type(error).__name__} outside the script") from None
        usage.modules = sys.modules.keys() - before.modules.keys()
        usage.changed_settings = global_settings.changed_names(
            before.settings, global_settings.read()
        )
        effects = import_context.difference(before.context, import_context.read())
        effects.pop(import_context.SYS_PATH_KEY, None)

        if read := variables.intersection(order.rank_variables) | arguments:
            raise _NotPreloadable(f"reads {min(read)}")
        if name := fork_safety.find_native_rank_variable(
            fork_safety.native_libraries() - libraries
        ):
            raise _NotPreloadable(f"loads native code that may read {name}")
        if module["file"] and origins.module_file(loaded) != module["file"]:
            raise _NotPreloadable("is another file in the script")
        if own := usage.modules.intersection(order.job_modules):
            raise _NotPreloadable(f"imports the job's own module {min(own)}")
        if unfit := usage.modules.intersection(order.left_out):
            raise _NotPreloadable(f"imports {min(unfit)}")
        if problem := fork_safety.find_problem(descriptors) or self.rng.find_problem(usage.modules):
            raise _NotPreloadable(problem)
        lasting = [
            name for name in usage.changed_settings if not global_settings.is_shareable(name)
        ]
        lasting += [
            import_context.describe(name) for name in effects if name in import_context.NON_ENV_KEYS
        ]
        if lasting:
            raise _NotPreloadable(f"changes {lasting[0]}")

        is_standard = all(
            origins.is_stdlib(origins.module_file(sys.modules[n])) for n in usage.modules
        )
        needed = variables - _IMPORT_ENV.keys()
        needed.update(() if is_standard else import_context.NON_ENV_KEYS)
        self._register_import(
            module["name"], before, usage, {n: changes.get(n) for n in needed}, effects
        )

    def _register_import(
        self,
        name: str,
        before: _PreImportState,
        usage: UsageTracer,
        needs: dict[str, Any],
        variables: dict[str, Any],
    ) -> None:
        made = [change for change in self.attributes.take_changes() if change.target is not None]
        names = modules_loaded_since(before.modules)
        self.attributes.watch_modules(names)
        modules = {n: m for n, m in sys.modules.items() if n in usage.modules and m is not None}
        replaced = {n: (before.modules[n], sys.modules[n]) for n in names & before.modules.keys()}
        limit = sys.getrecursionlimit()
        preloaded = PreloadedImport(
            name=name,
            modules={name: modules[name] for name in modules if name not in MAIN_MODULE_NAMES},
            replaced_modules=replaced,
            required_context=needs,
            env_changes=variables,
            code_changes=[change for change in made if _is_code_change(change)],
            data_changes=[c for c in made if not _is_code_change(c) and not c.name.startswith("_")],
            added_paths=ListAdditions.between(before.paths, sys.path),
            added_filters=ListAdditions.between(before.filters, list(warnings.filters)),
            recursion_limit=limit if limit != before.recursion_limit else None,
            random_words=self.rng.words_drawn - sum(i.random_words for i in self.imports),
        )
        self.imports.append(preloaded)
        self._env_changes.update(variables)
        self._changed_keys.update(
            [change.key for change in made], map(global_settings.change_key, usage.changed_settings)
        )
        self._by_module.update(dict.fromkeys(usage.modules, (preloaded, usage)))

    def _check_changes(self, module: dict[str, Any]) -> None:
        """Runs for each order, since a later report can tell of more changes before an import."""
        preloaded, usage = self._by_module[module["name"]]
        preloaded.is_leading |= module["is_opening"] and preloaded.name == module["name"]
        # An import that is left out may have made these, or the preloaded ones within it may have.
        inherited = set(module["inherited"]) - self._changed_keys
        changes = inherited.union(module["changes"]) - preloaded.harmless_changes
        if changes and not usage.is_traced:
            raise _NotPreloadable(helper_messages.NEEDS_REIMPORT)
        if used := usage.find_used_change(sorted(changes)):
            raise _NotPreloadable(f"uses {used}, which the job changes before importing it")
        preloaded.harmless_changes.update(module["changes"], module["inherited"])


class _PreImportState:
    """The state of the process before an import."""

    def __init__(self) -> None:
        self.modules = dict(sys.modules)
        self.context = import_context.read()
        self.settings = global_settings.read()
        self.paths = list(sys.path)
        self.filters = list(warnings.filters)
        self.recursion_limit = sys.getrecursionlimit()


def _is_code_change(change: AttributeChange) -> bool:
    return change.is_submodule or (callable(change.before) and callable(change.after))
