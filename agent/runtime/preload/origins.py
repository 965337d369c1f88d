"""Where a module comes from: the standard library, an installed package, or the job's own code."""

from __future__ import annotations

import contextlib
import csv
import functools
import os
import site
import sys
import sysconfig
import zlib
from typing import Any

from ..script import ScriptRunner

_SITE_DIR_NAMES = ("site-packages", "dist-packages")
_STDLIB_DIRS = tuple(os.path.join(sysconfig.get_path(n), "") for n in ("stdlib", "platstdlib"))


def is_runtime_module(name: str | None) -> bool:
    """Returns whether a module or package name lies in the runtime package.

    A worker loads that package under a private name: see `boot.py`.
    """
    runtime_package = __name__.rsplit(".", 2)[0]
    return f"{name}.".startswith(f"{runtime_package}.")


def namespace_of(value: object) -> dict[str, object]:
    """Returns the `__dict__` of an object. `getattr` would make a lazy module load itself."""
    with contextlib.suppress(Exception):
        namespace = object.__getattribute__(value, "__dict__")
        if isinstance(namespace, dict):
            return namespace
    return {}


def module_file(module: object) -> str | None:
    file = namespace_of(module).get("__file__")
    return file if isinstance(file, str) and os.path.isabs(file) else None


def loaded_torch() -> Any:
    """Returns torch once its import has ended, and None before that."""
    torch = sys.modules.get("torch")
    namespace = namespace_of(torch)
    is_loading = getattr(namespace.get("__spec__"), "_initializing", False)
    return torch if "_C" in namespace and not is_loading else None


def file_fingerprint(path: str) -> int:
    """Returns a number that changes when the file does, and 0 if there is no such file.

    A path that ends with a slash is a site folder, which changes when a package is installed.
    """
    try:
        if path.endswith("/"):
            names = sorted(set(os.listdir(path)) - {"__pycache__"})
            return 1 + zlib.crc32(os.fsencode("/".join(names)))
        status = os.stat(path)
    except OSError:
        return 0
    return status.st_mtime_ns + status.st_size


@functools.cache
def site_dirs() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), *(p for p in sys.path if p.endswith(_SITE_DIR_NAMES))]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_stdlib(file: str | None) -> bool:
    """Returns whether a module's file is the standard library's. A built-in module has none."""
    if file is None or file.startswith("<frozen"):
        return True
    return file.startswith(_STDLIB_DIRS) and not file.startswith(site_dirs())


def is_job_code(name: str, file: str, script: ScriptRunner) -> bool:
    """Returns whether a module is the job's own code, which is never preloaded."""
    package = name.partition(".")[0]
    if package == "elasticd":
        return False  # wherever it lies: torch imports its plug-in, and the trainer is a library
    if script.module and package == script.module.partition(".")[0]:
        return True
    if file.startswith((*site_dirs(), *_STDLIB_DIRS)):
        return False
    depth = name.count(".") + os.path.basename(file).startswith("__init__.")
    folder, entry, *_ = file.rsplit("/", depth + 1)
    return entry not in _installed_entries(folder)


@functools.cache
def _installed_entries(folder: str) -> frozenset[str]:
    """Returns the files and folders that an installer put there, as `pip install --target` does.

    Each installed package lists its files in a RECORD. An editable install lists none of its code.
    """
    entries: set[str] = set()
    with contextlib.suppress(OSError):
        for metadata in (name for name in os.listdir(folder) if name.endswith(".dist-info")):
            path = os.path.join(folder, metadata, "RECORD")
            with contextlib.suppress(OSError, ValueError, csv.Error), open(path) as record:
                entries.update(row[0].partition("/")[0] for row in csv.reader(record) if row)
    return frozenset(entries)
