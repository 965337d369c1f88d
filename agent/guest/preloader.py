"""Makes the job's imports in the template, and refuses those that forks could not share."""

from __future__ import annotations

import contextlib
import importlib
import sys
import warnings
from typing import Any

from . import context, fork_safety, origins, settings, wire
from .generators import Generators
from .namespaces import MAIN_NAMES, Change, Namespaces, loaded_since
from .preloaded import Additions, PreloadedImport
from .usage import Usage

# Lets `torch.cuda.is_available()` answer without starting CUDA.
_WHILE_IMPORTING = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class _Unfit(Exception):
    """Says what an import does that keeps it out of the template."""


class Preloader:
    def __init__(self) -> None:
        self.imports: list[PreloadedImport] = []
        self.generators = Generators()
        self.namespaces = Namespaces(keeps_values=True)
        self.namespaces.add(list(sys.modules))
        self._launch_context = context.read()
        self._variables: dict[str, Any] = {}  # what the imports have done to the environment
        self._made: set[str] = set()  # the keys of all else that they have changed
        self._by_module: dict[str, tuple[PreloadedImport, Usage]] = {}

    def load(self, order: wire.Preload) -> wire.Verdict | None:
        """Returns what went wrong. An import cannot be undone, so this template is then lost."""
        for module in order.modules:
            # Another node's plan names variables but gives no values. It is followed only where
            # the imports so far have set them, and not the script.
            if not set(module.get("expects", ())) <= self._variables.keys():
                continue
            try:
                if module["name"] not in sys.modules:
                    self._import(module, order)
                if module["name"] in self._by_module:
                    self._check_changes(module)
            except _Unfit as unfit:
                return wire.Verdict(str(unfit), module["name"])
        self._enter({})
        return None

    def _enter(self, changes: dict[str, Any]) -> None:
        """Sets up the context that the template began with, and those changes to it."""
        wanted = {**self._launch_context, **changes}
        wanted = {name: value for name, value in wanted.items() if value is not None}
        context.apply(context.difference(context.read(), wanted))
        for preloaded in self.imports:
            preloaded.paths.redo(sys.path)

    def _import(self, module: dict[str, Any], order: wire.Preload) -> None:
        changes = {**self._variables, **module["context"]}
        usage = Usage()
        descriptors, libraries = fork_safety.shared_descriptors(), fork_safety.native_libraries()
        try:
            self._enter({**changes, **_WHILE_IMPORTING})
            before = _Before()
            with contextlib.ExitStack() as stack:
                variables = stack.enter_context(fork_safety.watch_variables())
                arguments = stack.enter_context(fork_safety.watch_arguments())
                stack.enter_context(self.generators.watch())
                if module["changes"] or module["inherited"]:
                    stack.enter_context(usage.record())
                loaded = importlib.import_module(module["name"])
        except BaseException as error:
            raise _Unfit(f"raises {type(error).__name__} outside the script") from None
        usage.modules = sys.modules.keys() - before.modules.keys()
        usage.settings = settings.changed(before.settings, settings.read())
        effects = context.difference(before.context, context.read())
        effects.pop(context.PATH, None)

        if read := variables.intersection(order.rank_variables) | arguments:
            raise _Unfit(f"reads {min(read)}")
        if name := fork_safety.native_rank_variable(fork_safety.native_libraries() - libraries):
            raise _Unfit(f"loads native code that may read {name}")
        if module["file"] and origins.file_of(loaded) != module["file"]:
            raise _Unfit("is another file in the script")
        if own := usage.modules.intersection(order.own_modules):
            raise _Unfit(f"imports the job's own module {min(own)}")
        if unfit := usage.modules.intersection(order.left_out):
            raise _Unfit(f"imports {min(unfit)}")
        if problem := fork_safety.problem(descriptors) or self.generators.problem(usage.modules):
            raise _Unfit(problem)
        lasting = [name for name in usage.settings if not settings.is_shareable(name)]
        lasting += [context.describe(name) for name in effects if name in context.NOT_VARIABLES]
        if lasting:
            raise _Unfit(f"changes {lasting[0]}")

        is_standard = all(
            origins.is_standard(origins.file_of(sys.modules[n])) for n in usage.modules
        )
        needed = variables - _WHILE_IMPORTING.keys()
        needed.update(() if is_standard else context.NOT_VARIABLES)
        self._keep(module["name"], before, usage, {n: changes.get(n) for n in needed}, effects)

    def _keep(
        self,
        name: str,
        before: _Before,
        usage: Usage,
        needs: dict[str, Any],
        variables: dict[str, Any],
    ) -> None:
        made = [change for change in self.namespaces.changes() if change.target is not None]
        names = loaded_since(before.modules)
        self.namespaces.add(names)
        modules = {n: m for n, m in sys.modules.items() if n in usage.modules and m is not None}
        replaced = {n: (before.modules[n], sys.modules[n]) for n in names & before.modules.keys()}
        limit = sys.getrecursionlimit()
        preloaded = PreloadedImport(
            name=name,
            modules={name: modules[name] for name in modules if name not in MAIN_NAMES},
            replaced=replaced,
            needs=needs,
            variables=variables,
            code=[change for change in made if _is_code(change)],
            data=[c for c in made if not _is_code(c) and not c.name.startswith("_")],
            paths=Additions.between(before.paths, sys.path),
            filters=Additions.between(before.filters, list(warnings.filters)),
            recursion_limit=limit if limit != before.recursion_limit else None,
            random_words=self.generators.words_drawn - sum(i.random_words for i in self.imports),
        )
        self.imports.append(preloaded)
        self._variables.update(variables)
        self._made.update([change.key for change in made], map(settings.key, usage.settings))
        self._by_module.update(dict.fromkeys(usage.modules, (preloaded, usage)))

    def _check_changes(self, module: dict[str, Any]) -> None:
        """Runs for each order, since a later report can tell of more changes before an import."""
        preloaded, usage = self._by_module[module["name"]]
        preloaded.is_opening |= module["is_opening"] and preloaded.name == module["name"]
        # An import that is left out may have made these, or the preloaded ones within it may have.
        inherited = set(module["inherited"]) - self._made
        changes = inherited.union(module["changes"]) - preloaded.harmless_changes
        if changes and not usage.is_recorded:
            raise _Unfit(wire.IMPORT_AGAIN)
        if used := usage.first_used(sorted(changes)):
            raise _Unfit(f"uses {used}, which the job changes before importing it")
        preloaded.harmless_changes.update(module["changes"], module["inherited"])


class _Before:
    """The state of the process before an import."""

    def __init__(self) -> None:
        self.modules = dict(sys.modules)
        self.context = context.read()
        self.settings = settings.read()
        self.paths = list(sys.path)
        self.filters = list(warnings.filters)
        self.recursion_limit = sys.getrecursionlimit()


def _is_code(change: Change) -> bool:
    return change.is_submodule or (callable(change.before) and callable(change.after))
