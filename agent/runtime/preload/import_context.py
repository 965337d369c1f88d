"""The import context: the process state that the fork server can reproduce for an import.

A context is one flat mapping. It holds the environment variables and, under keys that no variable
can have, the working directory, `sys.path` and torch's default dtype.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

from . import origins

CWD_KEY = "=working directory"
SYS_PATH_KEY = "=sys.path"
DTYPE_KEY = "=default dtype"
NON_ENV_KEYS = (CWD_KEY, SYS_PATH_KEY, DTYPE_KEY)
_DEFAULT_DTYPE = "float32"


def read(added_paths: Collection[object] = ()) -> dict[str, str]:
    """Returns the current context, without the `added_paths` that imports put on `sys.path`."""
    values = dict(os.environ)
    values[SYS_PATH_KEY] = json.dumps(
        [str(entry) for entry in sys.path if entry not in added_paths]
    )
    with contextlib.suppress(OSError):  # the directory has been removed
        values[CWD_KEY] = os.getcwd()
    torch = origins.loaded_torch()
    values[DTYPE_KEY] = (
        str(torch.get_default_dtype()).rpartition(".")[2] if torch else _DEFAULT_DTYPE
    )
    return values


def difference(before: Mapping[str, str | None], after: Mapping[str, str | None]) -> dict[str, Any]:
    """Returns the new values of the keys that differ, with None for those that were removed."""
    names = before.keys() | after.keys()
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


def apply(changes: Mapping[str, Any]) -> None:
    """Applies a result of `difference` to this process."""
    for name, value in changes.items():
        if name == CWD_KEY:
            os.chdir(value)
        elif name == SYS_PATH_KEY:
            sys.path[:] = json.loads(value)
        elif name == DTYPE_KEY:
            torch = sys.modules["torch"]
            torch.set_default_dtype(getattr(torch, value))
        elif value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def describe(name: str) -> str:
    """Returns a key's name for use in a message."""
    return name.removeprefix("=")
