"""Runs a script, a module or a function in this process, as the `python` command would."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types


class ScriptRunner:
    def __init__(self, arguments: list[str]) -> None:
        """`arguments` is the command line after `boot.py`."""
        self._arguments = arguments
        self.module: str | None = None
        self._function = ""
        if arguments[0] in ("-m", "-f"):  # -f is elasticd's own option, and takes MODULE:FUNCTION
            self.module, _, self._function = arguments[1].partition(":")
        self.path = None if self.module else os.path.join(os.getcwd(), arguments[0])
        # Python runs the `__main__.py` in a zip file or a directory.
        self._is_archive = self.path is not None and pkgutil.get_importer(self.path) is not None

    def set_argv(self) -> None:
        sys.argv[:] = self._arguments[1:] if self.module else self._arguments
        if self.module and not self._function:
            sys.argv[0] = "-m"
        if hasattr(sys, "orig_argv"):
            sys.orig_argv[2:] = self._arguments

    def set_sys_path(self) -> None:
        if self.path and self._is_archive:
            sys.path.insert(0, self.path)
        elif not getattr(sys.flags, "safe_path", False):
            directory = os.path.dirname(os.path.realpath(self.path)) if self.path else os.getcwd()
            sys.path.insert(0, directory)

    def run(self) -> None:
        main = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.modules["__main__"] = main
        if "__mp_main__" in sys.modules:  # multiprocessing sets this alias when it is imported
            sys.modules["__mp_main__"] = main
        if self._function:  # call it as a console script would
            sys.exit(pkgutil.resolve_name(self._arguments[1])())
        if self.path is None or self._is_archive:
            # The interpreter itself calls this function for -m. `runpy.run_module` would restore
            # the old `__main__` before the script's threads and exit handlers have run.
            run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
            run_as_main(self.module or "__main__", alter_argv=self.module is not None)
            return
        loader: importlib.machinery.SourceFileLoader | importlib.machinery.SourcelessFileLoader
        if self.path.endswith(".pyc"):
            loader = importlib.machinery.SourcelessFileLoader("__main__", self.path)
            code = loader.get_code("__main__")
            assert code is not None
        else:
            loader = importlib.machinery.SourceFileLoader("__main__", self.path)
            code = compile(loader.get_data(self.path), self.path, "exec", dont_inherit=True)
        vars(main).update(__file__=self.path, __cached__=None, __loader__=loader)
        exec(code, vars(main))
