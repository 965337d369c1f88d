"""Describes where in the script a training call is made, in a way that survives a restart.

A script may make several training calls with equal settings, as in cross-validation, and may skip
the finished ones after a restart. Counting the calls would then give one call another's snapshot.
The description has the script's functions, the variables of its `for` loops, and the position of
the call among similar calls. call_record.py compares the descriptions.
"""

import ast
import builtins
import contextlib
import enum
import functools
import hashlib
import inspect
import itertools
import json
import linecache
import reprlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple

# The frames of these packages lie between the script and our callback. They loop over callbacks.
_FRAMEWORK_PACKAGES = {
    "accelerate",
    "contextlib",
    "deepspeed",
    "elasticd",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "torch",
    "transformers",
    "trl",
}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAX_ITEMS = 100
_MAX_CHARS = 1000


class TrainingCall(NamedTuple):
    identity: str  # a digest of the trainer's settings
    site: str  # a digest of the place in the script, without line numbers
    source: str  # a digest of the files that lead to the call
    inputs: str  # a digest of the loops' variables and the trainer's directory
    may_repeat: bool  # the call is in a loop, or in code whose source cannot be read

    @classmethod
    def from_stack(cls, identity: Mapping[str, object]) -> "TrainingCall":
        parse = functools.cache(_parse)  # several frames may be in one large file
        try:
            frames = [_describe_frame(frame, parse) for frame in _script_frames()]
        except Exception:  # describing a variable can run the script's code
            frames = [_FrameSite("", "", [], may_repeat=True)]
        variables = [value for frame in frames for value in frame.variables]
        return cls(
            identity=_digest(identity),
            site=_digest([[frame.position for frame in frames], variables]),
            source=_digest(sorted({frame.source for frame in frames})),
            inputs=_digest(variables),
            may_repeat=any(frame.may_repeat for frame in frames),
        )

    def with_directory(self, directory: str) -> "TrainingCall":
        return self._replace(inputs=_digest([self.inputs, directory]))


class _FrameSite(NamedTuple):
    source: str
    position: str
    variables: list[str]
    may_repeat: bool


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _script_frames() -> Iterator[FrameType]:
    """Yields the frames up to the script's top level. Those beyond differ in a warm restart."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _FRAMEWORK_PACKAGES:
            yield frame
        if module == "__main__" and frame.f_code.co_name == "<module>":
            return
        frame = frame.f_back


def _describe_frame(frame: FrameType, parse: Callable[[str], ast.AST | None]) -> _FrameSite:
    function = frame.f_code.co_name
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    nodes = _enclosing_nodes(parse(source), frame.f_lineno)
    if not nodes:
        return _FrameSite(source, function, [], may_repeat=True)
    loops = [node for node in nodes if isinstance(node, (ast.For, ast.While, *_COMPREHENSIONS))]
    targets = [loop.target for loop in loops if isinstance(loop, ast.For)]
    for loop in loops:
        targets += [generator.target for generator in getattr(loop, "generators", ())]
    names = [
        node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)
    ]
    variables = _describe_variables(frame, names) if names else []
    return _FrameSite(source, f"{function} {_count_earlier_calls(nodes)}", variables, bool(loops))


def _parse(source: str) -> ast.AST | None:
    with warnings.catch_warnings(), contextlib.suppress(SyntaxError, ValueError):
        warnings.simplefilter("ignore")  # the interpreter has shown the script's warnings already
        return ast.parse(source) if source else None
    return None


def _enclosing_nodes(node: ast.AST | None, line: int) -> list[ast.AST]:
    """Returns the syntax nodes that contain the line, from its function inward."""
    nodes: list[ast.AST] = []
    while node:
        nodes = [node] if isinstance(node, ast.FunctionDef) else [*nodes, node]
        children = ast.iter_child_nodes(node)
        node = next((child for child in children if _has_line(child, line)), None)
    return nodes


def _has_line(node: ast.AST, line: int) -> bool:
    if not hasattr(node, "lineno"):  # as for the items of `with`, and the cases of `match`
        return any(_has_line(child, line) for child in ast.iter_child_nodes(node))
    return bool(node.lineno <= line <= node.end_lineno)  # type: ignore[attr-defined]


def _count_earlier_calls(nodes: list[ast.AST]) -> int:
    """Counts the statements that come before the call, and that call a function of the same name.

    The other branches of an `if` do not count, because a script often has one call that resumes
    and one that does not.
    """
    statements = [node for node in nodes if isinstance(node, ast.stmt)]
    called = _called_names(statements[-1]) if statements else set()
    count = 0
    for parent, child in itertools.pairwise(nodes):
        for _, block in ast.iter_fields(parent):
            if isinstance(block, list) and isinstance(child, ast.stmt) and child in block:
                earlier = block[: block.index(child)]
                count += sum(not called.isdisjoint(_called_names(node)) for node in earlier)
    return count


def _called_names(statement: ast.AST) -> set[str]:
    functions = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
    names = {getattr(function, "attr", getattr(function, "id", "")) for function in functions}
    return names - set(dir(builtins))


def _describe_variables(frame: FrameType, names: list[str]) -> list[str]:
    variables = frame.f_locals
    values = [_StableRepr().repr(variables.get(name)) for name in names]
    # Before Python 3.13, the frame keeps this copy of a function's variables, so `del model` would
    # free nothing. A fourth reference would be the script's own result of `locals()`.
    is_copy = isinstance(variables, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(variables) <= 3:
        variables.clear()
    return values


class _StableRepr(reprlib.Repr):
    """Shows only what is the same in each process. The text of an object may hold its address."""

    def __init__(self) -> None:
        super().__init__()
        self.maxtuple = self.maxlist = self.maxdict = self.maxset = _MAX_ITEMS
        self.maxstring = _MAX_CHARS
        self.maxlevel = 3

    def repr_instance(self, value: object, level: int) -> str:
        is_numpy = type(value).__module__.partition(".")[0] == "numpy"
        is_stable = isinstance(value, bool | float | enum.Enum | PurePath) or is_numpy
        return str(value)[:_MAX_CHARS] if is_stable else type(value).__name__
