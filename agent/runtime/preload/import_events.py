"""What a finder on `sys.meta_path` can learn about the import that it is asked about."""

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
_lock_refs: set[weakref.ref[object]] = set()


def is_import(finder_frame: FrameType) -> bool:
    """Returns False if the caller only looks whether a module exists, as `find_spec` does."""
    asker = finder_frame.f_back and finder_frame.f_back.f_back
    return asker is not None and asker.f_code.co_name == "_find_and_load_unlocked"


def call_after_import(name: str, callback: Callable[[], None]) -> None:
    """Calls back when the running import of a module has ended, with or without an error.

    Python has no hook for that, but it frees the module's lock just then. Wrapping the loader
    instead would show in tracebacks, in warnings and in the module's `__spec__`.
    """

    def done(reference: weakref.ref[object]) -> None:
        _lock_refs.discard(reference)
        callback()

    lock = sys.modules[importlib.__name__]._bootstrap._get_module_lock(name)
    _lock_refs.add(weakref.ref(lock, done))


def importing_package(frame: FrameType | None) -> str:
    """Returns the top-level package of the innermost module whose body is running."""
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""


def current_import_statement(frame: FrameType | None) -> tuple[CodeType, int] | None:
    """Returns the code and the offset of the `import` statement that is running, if one is."""
    while frame is not None:
        if frame.f_code.co_code[frame.f_lasti] in _IMPORT_OPCODES:
            return frame.f_code, frame.f_lasti
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return None


def are_adjacent(first: tuple[CodeType, int] | None, second: tuple[CodeType, int] | None) -> bool:
    """Returns whether there is nothing but imports from one statement to the other."""
    if first is None or second is None or first[0] is not second[0] or first[1] > second[1]:
        return False
    return _IMPORT_STATEMENT_OPCODES.issuperset(first[0].co_code[first[1] : second[1] : 2])


def is_leading_import(script_path: str | None, running: tuple[CodeType, int] | None) -> bool:
    """Returns whether a statement is among the imports that a script begins with."""
    if running is None or (running[0].co_filename, running[0].co_name) != (script_path, "<module>"):
        return False
    return are_adjacent((running[0], 0), running)
