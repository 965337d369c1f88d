"""Tells where a module comes from: the standard library, an installed package, or the job."""

from __future__ import annotations

import contextlib
import csv
import functools
import os
import site
import stat
import sys
import sysconfig
import zlib
from typing import Any

from ..script import ScriptRunner

_SITE_DIR_NAMES = ("site-packages", "dist-packages")
_STDLIB_DIRS = tuple(os.path.join(sysconfig.get_path(n), "") for n in ("stdlib", "platstdlib"))


def is_runtime_module(name: str | None) -> bool:
    """Returns whether a module or package name is in the runtime package.

    A worker loads that package under a private name: see `boot.py`.
    """
    runtime_package = __name__.rsplit(".", 2)[0]
    return f"{name}.".startswith(f"{runtime_package}.")


def namespace_of(value: object) -> dict[str, object]:
    """Returns an object's `__dict__`, without `getattr`, which would make a lazy module load."""
    with contextlib.suppress(Exception):
        namespace = object.__getattribute__(value, "__dict__")
        if isinstance(namespace, dict):
            return namespace
    return {}


def module_file(module: object) -> str | None:
    file = namespace_of(module).get("__file__")
    return file if isinstance(file, str) and os.path.isabs(file) else None


def is_loading(name: str) -> bool:
    """Returns whether a module's import has begun and not yet ended."""
    spec = namespace_of(sys.modules.get(name)).get("__spec__")
    return getattr(spec, "_initializing", False)


def loaded_torch() -> Any:
    """Returns the torch module if its import has completed, and otherwise None."""
    torch = sys.modules.get("torch")
    return torch if "_C" in namespace_of(torch) and not is_loading("torch") else None


def file_fingerprint(path: str) -> int:
    """Returns a number that changes when the file does, or 0 if the file does not exist.

    The fingerprint of a directory changes with its listing, as when a package is installed.
    """
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            names = sorted(set(os.listdir(path)) - {"__pycache__"})
            return 1 + zlib.crc32(os.fsencode("/".join(names)))
    except OSError:
        return 0
    return status.st_mtime_ns + status.st_size


@functools.cache
def site_dirs() -> tuple[str, ...]:
    """Returns the directories of installed packages, each with a trailing slash."""
    directories = [*site.getsitepackages(), *(p for p in sys.path if p.endswith(_SITE_DIR_NAMES))]
    return tuple(os.path.join(directory, "") for directory in directories)


def is_stdlib(file: str | None) -> bool:
    """Returns whether a file is in the standard library. None stands for a built-in module."""
    if file is None or file.startswith("<frozen"):
        return True
    return file.startswith(_STDLIB_DIRS) and not file.startswith(site_dirs())


def is_job_code(name: str, file: str, script: ScriptRunner) -> bool:
    """Returns whether a module is the job's own code, which is never preloaded."""
    package = name.partition(".")[0]
    # elasticd is a library even in an editable install, because torch imports its plug-in.
    if package == "elasticd":
        return False
    if script.module and package == script.module.partition(".")[0]:
        return True
    if file.startswith((*site_dirs(), *_STDLIB_DIRS)):
        return False
    # Find the entry of `sys.path` that holds the top-level package, and the package's name there.
    is_package = os.path.basename(file).startswith("__init__.")
    depth = name.count(".") + is_package
    directory, entry = file.rsplit("/", depth + 1)[:2]
    return entry not in _installed_entries(directory)


@functools.cache
def _installed_entries(directory: str) -> frozenset[str]:
    """Returns the directory's entries that an installer, such as `pip install --target`, created.

    Each installed package lists its files in `RECORD`. An editable install lists none of its code.
    """
    entries: set[str] = set()
    with contextlib.suppress(OSError):
        for metadata in (name for name in os.listdir(directory) if name.endswith(".dist-info")):
            path = os.path.join(directory, metadata, "RECORD")
            with contextlib.suppress(OSError, ValueError, csv.Error), open(path) as listing:
                entries.update(row[0].partition("/")[0] for row in csv.reader(listing) if row)
    return frozenset(entries)
