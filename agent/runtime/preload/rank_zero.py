"""Lets the fork server preload Lightning and torchmetrics, although their imports read the rank.

Each reads it in one statement, which assigns to `rank_zero_only.rank`. The fork server stores a
placeholder there, and each worker runs the package's own statement again. An import that uses the
placeholder is left out, like any other that depends on the rank.
"""

from __future__ import annotations

import ast
import functools
import sys
from dataclasses import dataclass
from types import CodeType
from typing import Any

from . import import_events

_FUNCTION = "rank_zero_only"
_TARGET = f"{_FUNCTION}.rank"


@dataclass
class RankStatement:
    """A module's assignment to `rank_zero_only.rank`."""

    code: CodeType
    scope: dict[str, Any]

    def undo(self) -> None:
        vars(self.scope[_FUNCTION]).pop("rank", None)

    def redo(self) -> None:
        exec(self.code, self.scope)


class _RankPlaceholder:
    """Behaves like rank 0, and remembers that it was used."""

    is_used = False

    def _use(self, *arguments: object, method: str) -> Any:
        self.is_used = True
        return getattr(0, method)(*arguments)


# Any other operation raises, which also leaves the import out.
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "index", "repr", "format"):
    _method = functools.partialmethod(_RankPlaceholder._use, method=f"__{_name}__")
    setattr(_RankPlaceholder, f"__{_name}__", _method)


class RankZeroTracker:
    """Finds these statements as the fork server runs them."""

    def __init__(self) -> None:
        self._statements: dict[str, RankStatement] = {}  # by file, in the order in which they ran
        self._taken_count = 0
        self._placeholder = _RankPlaceholder()
        self._own_references = sys.getrefcount(self._placeholder)

    def claim_read(self) -> bool:
        """Returns whether the environment is being read by such a statement, and notes it if so."""
        frame = import_events.module_frame(sys._getframe())
        if frame is None or not hasattr(frame.f_globals.get(_FUNCTION), "__dict__"):
            return False
        file = frame.f_code.co_filename
        node = _find_assignment(file)
        if node is None or not node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
            return False
        code = compile(ast.Module([node], []), file, "exec", dont_inherit=True)
        self._statements[file] = RankStatement(code, frame.f_globals)
        # The statement keeps a rank that is already set.
        frame.f_globals[_FUNCTION].rank = self._placeholder
        return True

    def take_statements(self) -> list[RankStatement]:
        """Returns the statements that have run since the last call."""
        statements = list(self._statements.values())[self._taken_count :]
        self._taken_count += len(statements)
        return statements

    def find_problem(self) -> str:
        """Returns a reason if an import has used, copied or replaced the placeholder."""
        functions = {statement.scope.get(_FUNCTION) for statement in self._statements.values()}
        is_in_place = all(getattr(f, "rank", None) is self._placeholder for f in functions)
        is_copied = sys.getrefcount(self._placeholder) > self._own_references + len(functions)
        if self._placeholder.is_used or is_copied or not is_in_place:
            return f"uses {_TARGET}"
        return ""


@functools.cache
def _find_assignment(file: str) -> ast.Assign | None:
    """Returns the file's first top-level assignment to `rank_zero_only.rank` and nothing else."""
    try:
        with open(file, "rb") as source:
            nodes = ast.parse(source.read()).body
    except (OSError, SyntaxError, ValueError):
        return None
    assignments = (node for node in nodes if isinstance(node, ast.Assign))
    return next((a for a in assignments if list(map(ast.unparse, a.targets)) == [_TARGET]), None)
