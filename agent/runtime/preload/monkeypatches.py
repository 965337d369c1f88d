"""Finds the attributes of preloaded modules that the job's source code assigns to.

A script may patch a module only in some runs, such as when it resumes. A warm worker has no time
to compare all modules with the template's, so it compares these attributes.
"""

from __future__ import annotations

import ast
import functools
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import origins
from .attribute_tracker import MISSING, AttributeChange, AttributeTracker


@dataclass
class PatchTarget:
    path: str  # as in "torch.nn.Linear.forward"
    key: str  # as in `Change.key`
    namespace: Mapping[str, Any]
    name: str
    known_values: list[Any]  # those that the preloaded imports have given it

    def has_changed(self) -> bool:
        now = self.namespace.get(self.name, MISSING)
        return not any(now is value for value in self.known_values)


def find_patch_targets(
    files: Iterable[str], namespaces: AttributeTracker, made: list[AttributeChange]
) -> list[PatchTarget]:
    """`made` are the changes that the preloaded imports have made to each other."""
    found = []
    for path in sorted({path for file in files for path in _assigned_paths(file)}):
        package, *between, name = path.split(".")
        target: Any = sys.modules.get(package)
        for part in between:
            target = getattr(target, "__dict__", {}).get(part)
        if owner := namespaces.owner_of(target):
            namespace = vars(target) if isinstance(target, type) else origins.namespace_of(target)
            key = AttributeChange(owner, name).key
            values = [value for c in made if c.key == key for value in (c.before, c.after)]
            values.append(namespace.get(name, MISSING))
            found.append(PatchTarget(path, key, namespace, name, values))
    return found


@functools.cache
def _assigned_paths(file: str) -> set[str]:
    try:
        with open(file, "rb") as source, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(source.read())))
    except (OSError, SyntaxError, ValueError, RecursionError):  # it is not source code
        return set()
    imported = dict(_imported_names(nodes))
    paths = set()
    for value, name in _assignments(nodes):
        parts = [name]
        while isinstance(value, ast.Attribute):
            parts.insert(0, value.attr)
            value = value.value
        if isinstance(value, ast.Name) and value.id in imported:
            paths.add(".".join([imported[value.id], *parts]))
    return paths


def _imported_names(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    """Yields each name that an import binds, with the full path of what it stands for."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def _assignments(nodes: list[ast.AST]) -> Iterator[tuple[ast.expr, str]]:
    """Yields the object and the attribute's name of each assignment, `del` and `setattr`."""
    for node in nodes:
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            yield node.value, node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "setattr":
            name = getattr(node.args[1], "value", None) if len(node.args) == 3 else None
            if isinstance(name, str) and name.isidentifier():
                yield node.args[0], name
