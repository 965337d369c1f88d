"""Decides whether an import uses anything that the script changes before making it.

The fork server traces all Python code that the import runs. The import uses an attribute if that
code mentions the attribute's name and can reach its owner, or if the attribute is a function that
ran. The test is conservative: a name in a branch that is not taken counts too.
"""

from __future__ import annotations

import builtins
import contextlib
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from . import global_settings, import_events, origins
from .attribute_tracker import MISSING
from .import_tracker import SYS_MODULES_OWNER

_TracedCode = tuple[CodeType, dict[str, Any]]  # code that has run, with its globals
_MAX_ITEMS = 100
# The first progress bar of each tqdm class sets these. Other code often uses the same names.
_TQDM_CACHES = ("_lock", "monitor")
_BASES = vars(type)["__mro__"].__get__  # does not call the metaclass


class UsageTracer:
    """Holds the code that one import ran, the modules it loaded and the settings it changed."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.changed_settings: Collection[str] = ()
        self.is_traced = False
        # torch's own code is kept apart. torch imports some of its submodules late, and those
        # imports are designed not to depend on its settings or private state.
        self._torch_code: dict[int, _TracedCode] = {}
        self._other_code: dict[int, _TracedCode] = {}

    @contextlib.contextmanager
    def trace(self) -> Iterator[None]:
        """Collects the code that runs within the block. Tracing slows an import by about 50%."""
        stack = [self._other_code]  # one entry for each module whose body is running

        def on_call(frame: FrameType, event: str, argument: object) -> Any:
            code = frame.f_code
            if is_body := code.co_name == "<module>":
                package = str(frame.f_globals.get("__name__")).partition(".")[0]
                stack.append(self._torch_code if package == "torch" else self._other_code)
                frame.f_trace_lines = False
            if id(code) not in stack[-1] and not _is_harmless_call(frame):
                stack[-1][id(code)] = code, frame.f_globals
            return on_body_event if is_body else None

        def on_body_event(frame: FrameType, event: str, argument: object) -> Any:
            if event == "return":
                stack.pop()
            return on_body_event

        self.is_traced = True
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(None)

    def find_used_change(self, changes: Collection[str]) -> str | None:
        """Describes the first of these changes, given by key, that the import uses."""
        if not changes:
            return None
        outside_torch = _with_names(self._other_code)
        all_code = outside_torch + _with_names(self._torch_code)
        for change in changes:
            owner, _, name = change.partition(" ")
            if owner == global_settings.SETTING_OWNER:
                if self._uses_setting(name, outside_torch):
                    return name
            elif owner == SYS_MODULES_OWNER:
                if name in self.modules or any(name in run.names for run in all_code):
                    return f"sys.modules[{name!r}]"
            elif self._uses_attribute(owner, name, outside_torch, all_code):
                return f"{owner.replace(':', '.')}.{name}"
        return None

    def _uses_setting(self, name: str, runs: list[_CodeWithNames]) -> bool:
        if global_settings.affects_every_import(name):
            return True
        if name in self.changed_settings and name.startswith(global_settings.LOGGER_PREFIX):
            return True
        reader_names = global_settings.READER_NAMES.get(name, set())
        for run in runs:
            if global_settings.is_torch_setting(name) and "torch" not in run.names:
                continue
            defined_names = {item.co_name for item in run.code.co_consts if type(item) is CodeType}
            if (reader_names & run.names) - defined_names and not origins.is_stdlib(
                run.code.co_filename
            ):
                return True
        return False

    def _uses_attribute(
        self,
        owner: str,
        name: str,
        outside_torch: list[_CodeWithNames],
        all_code: list[_CodeWithNames],
    ) -> bool:
        module_name, _, class_name = owner.partition(":")
        package = module_name.partition(".")[0]
        module = sys.modules.get(module_name)
        # The script cannot have changed a module that was not loaded before this import.
        if module is None or module_name in self.modules:
            return False
        namespace = origins.namespace_of(module)
        target = namespace.get(class_name) if class_name else module
        original = _find_attribute(target, name)
        is_special = name.startswith("__")  # the interpreter calls these implicitly
        is_private_data = name.startswith("_") and not is_special and not callable(original)
        runs = outside_torch if package == "torch" and is_private_data else all_code
        original_code = _unwrapped_code(original)
        if original_code and any(run.code is original_code for run in runs):
            return True
        if module is builtins:
            return is_special or any(name in run.names for run in runs)
        if class_name and not isinstance(original, FunctionType):
            if "tqdm" in owner and name in _TQDM_CACHES:
                return False
            # Code can reach such a class attribute through any instance, without naming the class.
            if not is_special:
                evidence = name
            elif class_name in origins.namespace_of(sys.modules.get(package)):
                evidence = package  # any use of the package may involve a top-level class
            else:
                evidence = class_name
            is_named = any(evidence in run.names for run in runs)
            return is_named and any(_may_reach_class(run, package, target) for run in all_code)
        module_names = [alias for alias, other in sys.modules.items() if other is module]
        target_names = {class_name or alias.rpartition(".")[2] for alias in module_names}
        packages = {alias.partition(".")[0] for alias in module_names}
        for run in runs:
            is_star_imported = "*" in run.names and run.scope.get(name, MISSING) is original
            if name in run.names or is_star_imported:
                is_named = not target_names.isdisjoint(run.names) and _involves(run, packages)
                if is_named or run.scope is namespace or id(target) in _reachable_values(run):
                    return True
        return False


class _CodeWithNames(NamedTuple):
    code: CodeType
    scope: dict[str, Any]  # its globals
    names: set[str]  # all that it refers to


def _is_harmless_call(frame: FrameType) -> bool:
    """Returns whether DeepSpeed is reading the default process group for a default argument.

    In the fork server that yields None, as in any script that imports DeepSpeed at its top, and the
    methods replace None with the default group. Accelerate imports DeepSpeed late in every job.
    """
    if frame.f_code.co_name not in ("WORLD", "default_pg"):
        return False
    module = import_events.module_frame(frame)
    return module is not None and module.f_globals.get("__name__") == "deepspeed.comm.torch"


def _involves(run: _CodeWithNames, packages: set[str]) -> bool:
    """Returns whether the code belongs to one of these top-level packages, or mentions one."""
    own_package = str(run.scope.get("__name__")).partition(".")[0]
    return own_package in packages or not packages.isdisjoint(run.names)


def _may_reach_class(run: _CodeWithNames, package: str, target: object) -> bool:
    """Returns whether the code may get hold of a package's class, a subclass or an instance."""
    if _involves(run, {package}):
        return True
    values = _reachable_values(run).values()
    classes = (value if issubclass(type(value), type) else type(value) for value in values)
    return any(base is target for kind in classes for base in _BASES(kind))


def _reachable_values(run: _CodeWithNames) -> dict[int, Any]:
    """Returns, by id, the globals that the code names, their named attributes, and so on.

    The items of small containers count too.
    """
    found: dict[int, Any] = {}
    pending = [run.scope[name] for name in run.scope.keys() & run.names]
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found[id(value)] = value
            namespace = origins.namespace_of(value)
            pending += [namespace[name] for name in namespace.keys() & run.names]
            if type(value) in (dict, list, tuple) and len(value) <= _MAX_ITEMS:
                pending += value.values() if type(value) is dict else value
    return found


def _find_attribute(target: object, name: str) -> object:
    """Returns an attribute of a module, or of a class or its bases, without running any code."""
    holders = target.__mro__ if isinstance(target, type) else [target]
    for holder in holders:
        if name in getattr(holder, "__dict__", ()):
            return vars(holder)[name]
    return None


def _unwrapped_code(function: object) -> CodeType | None:
    """Returns a function's undecorated code, since a decorator's code is shared by many."""
    while isinstance(function, FunctionType) and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    return function.__code__ if isinstance(function, FunctionType) else None


def _with_names(runs: dict[int, _TracedCode]) -> list[_CodeWithNames]:
    return [
        _CodeWithNames(code, scope, _referenced_names(code))
        for code, scope in runs.values()
        if not origins.is_runtime_module(scope.get("__package__"))
    ]


def _referenced_names(code: CodeType) -> set[str]:
    """Returns the names in a code object's instructions, imports and string constants."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if type(constant) is str:
            names.add(constant)
        elif constant.__class__ is tuple and constant[:1] and type(constant[0]) is str:
            names.update(item for item in constant if type(item) is str)  # as in `from x import`
    names.update([part for name in code.co_names if "." in name for part in name.split(".")])
    return names
