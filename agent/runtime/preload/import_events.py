"""Helpers with which a finder on `sys.meta_path` learns about the import in progress."""

from __future__ import annotations

import importlib
import opcode
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType

_IMPORT_OPCODES = {opcode.opmap["IMPORT_NAME"], opcode.opmap["IMPORT_FROM"]}
_IMPORT_STATEMENT_OPCODES = _IMPORT_OPCODES | {
    number
    for name, number in opcode.opmap.items()
    if name in ("LOAD_CONST", "LOAD_SMALL_INT", "STORE_NAME", "STORE_FAST", "POP_TOP")
    or name in ("SWAP", "ROT_TWO", "EXTENDED_ARG", "CACHE", "NOP", "RESUME")
}
_callbacks: dict[weakref.ref[object], list[Callable[[], None]]] = {}  # by the module's lock


def is_import(finder_frame: FrameType) -> bool:
    """Returns False if the finder was called only to look a module up, as by `util.find_spec`."""
    caller = finder_frame.f_back and finder_frame.f_back.f_back
    return caller is not None and caller.f_code.co_name == "_find_and_load_unlocked"


def call_after_import(name: str, callback: Callable[[], None]) -> None:
    """Calls `callback` when the running import of a module ends, whether or not it raises.

    Python has no hook for this, but it frees the module's lock at that moment. Wrapping the loader
    instead would be visible in tracebacks, in warnings and in the module's `__spec__`.

    The callbacks of one import run in the order in which they were added.
    """

    def done(reference: weakref.ref[object]) -> None:
        for added in _callbacks.pop(reference):
            added()

    lock = sys.modules[importlib.__name__]._bootstrap._get_module_lock(name)
    _callbacks.setdefault(weakref.ref(lock, done), []).append(callback)


def module_frame(frame: FrameType | None) -> FrameType | None:
    """Returns the frame of the innermost module whose body is running."""
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame


def importing_package(frame: FrameType | None) -> str:
    """Returns the top-level package of that module."""
    frame = module_frame(frame)
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""


def current_import_statement(frame: FrameType | None) -> tuple[CodeType, int] | None:
    """Returns the code and the offset of the `import` statement that is running, if one is."""
    while frame is not None:
        if frame.f_code.co_code[frame.f_lasti] in _IMPORT_OPCODES:
            return frame.f_code, frame.f_lasti
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return None


def are_adjacent(first: tuple[CodeType, int] | None, second: tuple[CodeType, int] | None) -> bool:
    """Returns whether there are only import statements from the first statement to the second."""
    if first is None or second is None:
        return False
    code, start = first
    second_code, end = second
    if code is not second_code or start > end:
        return False
    opcodes = code.co_code[start:end:2]  # an instruction is an opcode and an argument
    return _IMPORT_STATEMENT_OPCODES.issuperset(opcodes)


def is_leading_import(script_path: str | None, statement: tuple[CodeType, int] | None) -> bool:
    """Returns whether a statement is one of the imports that the script begins with."""
    if statement is None:
        return False
    code, _ = statement
    is_script_body = code.co_filename == script_path and code.co_name == "<module>"
    return is_script_body and are_adjacent((code, 0), statement)
