"""Errors that end a run with one message instead of a traceback. A restart would not fix them."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class InputError(Exception):
    """A flag or a file is wrong. The message names the cause and the fix."""


class RunError(Exception):
    """The run cannot continue, but its saved state is intact."""


def import_optional(module: str, extra: str, purpose: str) -> Any:
    """Imports `module`, or raises an InputError that names the package extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs {error.name}: pip install 'elasticd[{extra}]'") from None


@contextlib.contextmanager
def explain_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"cannot read {path} ({cause}): check the file name") from None


@contextlib.contextmanager
def explain_library_errors(problem: str) -> Iterator[None]:
    """Turns a library's error into an InputError that quotes the first line of its message."""
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"{problem} ({first_line[:300]})") from None


@contextlib.contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise RunError(
            f"cannot write {path} ({cause}): fix that, and run the same command to resume"
        ) from None
