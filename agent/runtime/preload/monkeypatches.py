"""Finds the attributes of preloaded modules that the job's source code assigns to.

A script may patch a module only in some runs, such as when it resumes. Comparing all modules with
the fork server's would slow a warm start, so a warm worker compares only these attributes.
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
    key: str  # as in `AttributeChange.key`
    namespace: Mapping[str, Any]
    name: str
    known_values: list[Any]  # the values that it has had in the fork server

    def has_changed(self) -> bool:
        current = self.namespace.get(self.name, MISSING)
        return not any(current is value for value in self.known_values)


def find_patch_targets(
    files: Iterable[str], attributes: AttributeTracker, import_changes: list[AttributeChange]
) -> list[PatchTarget]:
    """Returns the watched attributes that the source files assign to.

    `import_changes` are the changes that the preloaded imports have made to one another.
    """
    targets = []
    for path in sorted({path for file in files for path in _assigned_paths(file)}):
        package, *parents, name = path.split(".")
        holder: Any = sys.modules.get(package)
        for parent in parents:
            holder = getattr(holder, "__dict__", {}).get(parent)
        if owner := attributes.owner_of(holder):
            namespace = vars(holder) if isinstance(holder, type) else origins.namespace_of(holder)
            key = AttributeChange(owner, name).key
            known_values = [namespace.get(name, MISSING)]
            for change in import_changes:
                if change.key == key:
                    known_values += [change.before, change.after]
            targets.append(PatchTarget(path, key, namespace, name, known_values))
    return targets


@functools.cache
def _assigned_paths(file: str) -> set[str]:
    """Returns the dotted paths of the attributes of imported objects that a file assigns to."""
    try:
        with open(file, "rb") as source, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(source.read())))
    except (OSError, SyntaxError, ValueError, RecursionError):  # not readable as Python source
        return set()
    imported = dict(_imported_names(nodes))
    paths = set()
    for value, name in _assignments(nodes):
        names = [name]
        while isinstance(value, ast.Attribute):
            names.insert(0, value.attr)
            value = value.value
        if isinstance(value, ast.Name) and value.id in imported:
            paths.add(".".join([imported[value.id], *names]))
    return paths


def _imported_names(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    """Yields each name that an import statement binds, with the dotted path that it refers to."""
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
