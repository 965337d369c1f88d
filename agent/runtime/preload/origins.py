"""Tells where a module comes from: the standard library, an installed package, or the job."""

from __future__ import annotations

import csv
import functools
import importlib.machinery
import os
import re
import site
import stat
import sys
import sysconfig
import zlib
from typing import Any

from ..script import ScriptRunner

_SITE_DIR_NAMES = ("site-packages", "dist-packages")
# Any other package given to `-m` is the job's code, however it was installed: its modules may
# look for the latest checkpoint or read the clock as they are imported.
_RUNNABLE_LIBRARIES = ("trl",)
_METADATA_NAME = re.compile(r".+-\d.*\.(dist|egg)-info")
_ENTRY_SUFFIXES = ("", *importlib.machinery.all_suffixes())  # a package's or a module's
_STDLIB_DIRS = tuple(os.path.join(sysconfig.get_path(n), "") for n in ("stdlib", "platstdlib"))


def is_runtime_module(name: str | None) -> bool:
    """Returns whether a module or package name is in the runtime package.

    A worker loads that package under a private name: see `boot.py`.
    """
    runtime_package = __name__.rsplit(".", 2)[0]
    return f"{name}.".startswith(f"{runtime_package}.")


def namespace_of(value: object) -> dict[str, object]:
    """Returns an object's `__dict__`, without `getattr`, which would make a lazy module load."""
    try:
        namespace = object.__getattribute__(value, "__dict__")
        return namespace if isinstance(namespace, dict) else {}
    except Exception:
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
    main_module = script.module or ""
    if package == main_module.partition(".")[0] and (
        package not in _RUNNABLE_LIBRARIES or name.removesuffix(".__main__") == main_module
    ):
        return True
    if file.startswith((*site_dirs(), *_STDLIB_DIRS)):
        return False
    # Find the entry of `sys.path` that holds the top-level package, and the package's name there.
    is_package = os.path.basename(file).startswith("__init__.")
    depth = name.count(".") + is_package
    directory, entry = file.rsplit("/", depth + 1)[:2]
    return not _is_library_directory(directory) and entry not in _installed_entries(directory)


@functools.cache
def _is_library_directory(directory: str) -> bool:
    """Returns whether a directory holds only installed code.

    EasyBuild, Spack, Nix, conda and Debian all install into such directories, one for each prefix.
    """
    paths = directory, os.path.realpath(directory)
    return any(path.endswith((*_SITE_DIR_NAMES, ".egg")) for path in paths)


@functools.cache
def _installed_entries(directory: str) -> frozenset[str]:
    """Returns the directory's entries that an installer, such as `pip install --target`, created.

    A package lists its files in `RECORD`, where an editable install lists none of its code. Without
    that file, `top_level.txt` names the modules.
    """
    entries: set[str] = set()
    for name in _installed_metadata(directory):
        metadata = os.path.join(directory, name)
        if rows := _read_rows(os.path.join(metadata, "RECORD")):
            entries.update(row[0].partition("/")[0] for row in rows)
        else:
            rows = _read_rows(os.path.join(metadata, "top_level.txt"))
            modules = [row[0] for row in rows] or [name.partition("-")[0]]
            entries.update(module + suffix for module in modules for suffix in _ENTRY_SUFFIXES)
    return frozenset(entries)


def _installed_metadata(directory: str) -> list[str]:
    """Returns the names of the installed packages' metadata in a directory.

    An installer puts the version in the name. The `NAME.egg-info` that a build leaves in a checkout
    has none.
    """
    try:
        return list(filter(_METADATA_NAME.fullmatch, os.listdir(directory)))
    except OSError:
        return []


def _read_rows(path: str) -> list[list[str]]:
    try:
        with open(path, encoding="utf-8") as listing:
            return [row for row in csv.reader(listing) if row]
    except (OSError, ValueError, csv.Error):
        return []
