"""Notes which installed modules a script imports, in what order and under what environment."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import site
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Mapping
from types import FrameType
from typing import Any

from . import wire
from .script import Script

_PAUSE_S = 0.2
_MAX_NOTES = 20_000
_MAX_WATCHED = 5_000
# Imports make many objects and little garbage. Collecting it takes a fifth of torch's import.
_WHILE_IMPORTING = (200_000, 10, 10)


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, Any]:
    """The variables that differ, with None for those that were removed."""
    names = before.keys() | after.keys()
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


def file_of(module: object) -> str | None:
    # `getattr` would make a lazy module load itself.
    with contextlib.suppress(AttributeError):
        file = object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(file, str) and os.path.isabs(file):
            return file
    return None


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["platstdlib"], *site.getsitepackages()]
    folders += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return tuple(os.path.join(folder, "") for folder in folders)


def _is_own(name: str, file: str, script: Script) -> bool:
    """Is this the job's own code, which may be edited while it runs?"""
    if name.partition(".")[0] == "elasticd":
        return False  # wherever it lies: torch imports its plug-in, and the trainer is a library
    if script.module and name.partition(".")[0] == script.module.partition(".")[0]:
        return True
    return not file.startswith(_library_folders())


def mtime_ns(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


class ImportLog:
    """A finder for `sys.meta_path` that finds nothing and remembers what it was asked."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._launch_env = dict(os.environ)
        self._notes: deque[tuple[str, dict[str, Any] | None]] = deque(maxlen=_MAX_NOTES)
        self._watched: set[str] = set()
        self._main_thread = threading.get_ident()
        self._last_import_at = time.monotonic()
        self._pid, self._thresholds = os.getpid(), gc.get_threshold()
        os.register_at_fork(after_in_child=self._collect_as_usual)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self._last_import_at = time.monotonic()
        if gc.get_threshold() == self._thresholds and os.getpid() == self._pid:
            gc.set_threshold(*_WHILE_IMPORTING)
        # What a package imports of itself follows from importing it, and is not worth a request.
        crosses = _importing_package(sys._getframe(1)) != name.partition(".")[0]
        self._notes.append((name, changes(self._launch_env, os.environ) if crosses else None))

    def has_news(self) -> bool:
        return bool(self._notes)

    def is_paused(self) -> bool:
        """A slow import, such as that of a large native library, is not a pause."""
        if time.monotonic() - self._last_import_at < _PAUSE_S:
            return False
        frame = sys._current_frames().get(self._main_thread)
        while frame is not None and frame.f_code.co_name != "_find_and_load":
            frame = frame.f_back
        return frame is None

    def report(self) -> wire.Imported:
        modules, own_modules = [], []
        # Installing or removing a package touches its site folder.
        paths = [*_library_folders(), self._script.path or file_of(sys.modules["__main__"])]
        self._collect_as_usual()  # after that, which imports too. A later import is news again
        notes: dict[str, dict[str, Any] | None] = {}
        while self._notes:
            name, env = self._notes.popleft()
            notes.pop(name, None)  # that was only a look whether it is installed
            notes[name] = env
        for name, env in notes.items():
            file = file_of(sys.modules.get(name))
            if file and _is_own(name, file, self._script):
                own_modules.append(name)
                paths.append(file)
                continue
            if file and name.startswith("elasticd."):
                paths.append(file)
            if file and (env is not None or name.startswith("elasticd.trainer.")):
                modules.append({"name": name, "file": file, "env": env or {}})
        new = [path for path in paths if path and path not in self._watched]
        new = new[: _MAX_WATCHED - len(self._watched)]
        self._watched.update(new)
        return wire.Imported(modules, own_modules, {path: mtime_ns(path) for path in new})

    def _collect_as_usual(self) -> None:
        if gc.get_threshold() == _WHILE_IMPORTING:  # else the script has its own
            gc.set_threshold(*self._thresholds)


def _importing_package(frame: FrameType | None) -> str:
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""
