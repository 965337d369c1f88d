"""Finds out whether an import uses anything that the script changes before it.

The template records all Python code that an import runs. The import uses an attribute if that
code has the attribute's name and can reach its owner, or if the attribute is a function that ran.
This errs on the safe side: a name in a branch that is not taken counts too.
"""

from __future__ import annotations

import builtins
import contextlib
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from . import global_settings, origins
from .import_tracker import SYS_MODULES_OWNER
from .origins import is_runtime_module

_TracedCode = tuple[CodeType, dict[str, Any]]  # code that has run, with its globals


class UsageTracer:
    """What one import has run, loaded and set."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.changed_settings: Collection[str] = ()
        self.is_traced = False
        # torch imports parts of itself late, and is built not to depend on its own state then.
        self._torch_code: dict[int, _TracedCode] = {}
        self._other_code: dict[int, _TracedCode] = {}

    @contextlib.contextmanager
    def trace(self) -> Iterator[None]:
        """This makes an import about half as slow again."""
        stack = [self._other_code]  # one entry for each module whose body is running

        def on_call(frame: FrameType, event: str, argument: object) -> Any:
            code = frame.f_code
            if is_body := code.co_name == "<module>":
                package = str(frame.f_globals.get("__name__")).partition(".")[0]
                stack.append(self._torch_code if package == "torch" else self._other_code)
                frame.f_trace_lines = False
            if id(code) not in stack[-1]:
                stack[-1][id(code)] = code, frame.f_globals
            return in_body if is_body else None

        def in_body(frame: FrameType, event: str, argument: object) -> Any:
            if event == "return":
                stack.pop()
            return in_body

        self.is_traced = True
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(None)

    def find_used_change(self, changes: Collection[str]) -> str | None:
        """Takes the keys of changes, and describes the first that the import uses."""
        if not changes:
            return None
        others = _with_names(self._other_code)
        everything = others + _with_names(self._torch_code)
        for change in changes:
            owner, _, name = change.partition(" ")
            if owner == global_settings.SETTING_OWNER:
                if self._uses_setting(name, others):
                    return name
            elif owner == SYS_MODULES_OWNER:
                if name in self.modules or any(name in run.names for run in everything):
                    return f"sys.modules[{name!r}]"
            elif self._uses_attribute(owner, name, others, everything):
                return f"{owner.replace(':', '.')}.{name}"
        return None

    def _uses_setting(self, name: str, runs: list[_CodeWithNames]) -> bool:
        if global_settings.affects_every_import(name):
            return True
        if name in self.changed_settings and name.startswith(global_settings.LOGGER_PREFIX):
            return True
        readers = global_settings.READER_NAMES.get(name, set())
        for run in runs:
            if global_settings.is_torch_setting(name) and "torch" not in run.names:
                continue
            defined = {item.co_name for item in run.code.co_consts if type(item) is CodeType}
            if (readers & run.names) - defined and not origins.is_stdlib(run.code.co_filename):
                return True
        return False

    def _uses_attribute(
        self, owner: str, name: str, others: list[_CodeWithNames], everything: list[_CodeWithNames]
    ) -> bool:
        module_name, _, class_name = owner.partition(":")
        package = module_name.partition(".")[0]
        module = sys.modules.get(module_name)
        if module is None or module_name in self.modules:  # it cannot have been changed before
            return False
        namespace = origins.namespace_of(module)
        target = namespace.get(class_name) if class_name else module
        homes = target.__mro__ if isinstance(target, type) else [target]
        original = next((vars(h)[name] for h in homes if name in getattr(h, "__dict__", ())), None)
        is_function = isinstance(original, FunctionType)
        is_special = name.startswith("__")  # the interpreter calls these without their name
        is_private_data = name.startswith("_") and not is_special and not callable(original)
        runs = others if package == "torch" and is_private_data else everything
        own_code = _unwrapped_code(original)
        if own_code and any(run.code is own_code for run in runs):
            return True
        if module is builtins:
            return is_special or any(name in run.names for run in runs)
        if class_name and not is_function:  # any instance leads to it
            is_common = class_name in origins.namespace_of(sys.modules.get(package))
            sign = name if not is_special else package if is_common else class_name
            return any(sign in run.names for run in runs)
        module_names = [alias for alias, other in sys.modules.items() if other is module]
        labels = {class_name or alias.rpartition(".")[2] for alias in module_names}
        for _, scope, names in runs:
            if name in names or ("*" in names and scope.get(name, self) is original):
                has_alias = any(scope.get(alias) is target for alias in names)
                if has_alias or not labels.isdisjoint(names) or scope is namespace:
                    return True
        return False


class _CodeWithNames(NamedTuple):
    code: CodeType
    scope: dict[str, Any]
    names: set[str]


def _unwrapped_code(function: object) -> CodeType | None:
    """Returns the code inside a function's decorators, which other functions have too."""
    while isinstance(function, FunctionType) and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    return function.__code__ if isinstance(function, FunctionType) else None


def _with_names(runs: dict[int, _TracedCode]) -> list[_CodeWithNames]:
    return [
        _CodeWithNames(code, scope, _referenced_names(code))
        for code, scope in runs.values()
        if not is_runtime_module(scope.get("__package__"))
    ]


def _referenced_names(code: CodeType) -> set[str]:
    """Returns the names that code has in its instructions, its imports and its strings."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if type(constant) is str:
            names.add(constant)
        elif constant.__class__ is tuple and constant[:1] and type(constant[0]) is str:
            names.update(item for item in constant if type(item) is str)  # as in `from x import`
    names.update([name.rpartition(".")[2] for name in code.co_names if "." in name])
    return names
