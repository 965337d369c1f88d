"""The template: a process that holds the job's installed imports, from which workers fork."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import os
import signal
import warnings
from collections.abc import Callable

from . import assignments, context, fork_safety, keeper, origins, settings, wire
from .connection import Connection
from .imports import Baseline, ImportLog
from .preloaded import PreloadedImport, PreloadedImports
from .preloader import Preloader
from .script import Script


class Template:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._preloader = Preloader()
        self._assignable: list[assignments.Assignable] = []
        self._baseline: Baseline | None = None
        self._hidden: list[PreloadedImport] = []
        self._stamped: set[str] = set()

    def serve(self, agent: Connection, first: wire.Preload) -> wire.Spawn:
        """Returns only in a new worker."""
        # A scheduler sends these to every process of a job. The last save may need this one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
        order: wire.Message = first
        fds: list[int] = []
        try:
            while True:
                if isinstance(order, wire.Preload):
                    agent.send(self._preload(order))
                elif isinstance(order, wire.Check):
                    _reap_keepers()
                    agent.send(wire.Verdict("", ""))
                elif isinstance(order, wire.Fork) and fork_safety.fork() == 0:
                    break
                wire.close_all(fds)
                order, fds = agent.receive(None)
        except OSError:
            os._exit(0)  # the exit handlers of the imports belong to the workers
        gc.enable()
        agent.close()
        os.setsid()
        spawn = keeper.fork_kept(fds[0])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._preloader.generators.reseed()
        return spawn

    def prepare_worker(self, script: Script) -> ImportLog:
        """Hides the preloaded imports from a new worker, and returns its log of further ones."""
        imports = self._preloader.imports
        shown = imports  # to a helper, such as the checkpoint writer
        if self._is_the_job(script):
            shown = list(itertools.takewhile(lambda one: one.is_opening, imports))
        self._hidden = imports[len(shown) :]
        for preloaded in reversed(self._hidden):
            preloaded.undo()
        with warnings.catch_warnings():  # this makes the interpreter read the filters again
            pass
        paths = [entry for preloaded in shown for entry in preloaded.paths.items]
        log = ImportLog(script, self._baseline, paths)
        for preloaded in shown:
            context.apply(preloaded.variables)
        return log

    def finder(self, log: ImportLog, on_mismatch: Callable[[str], None]) -> PreloadedImports:
        return PreloadedImports(self._hidden, self._assignable, log, on_mismatch)

    def _is_the_job(self, script: Script) -> bool:
        return (script.path, script.module) == (self._script.path, self._script.module)

    def _preload(self, order: wire.Preload) -> wire.Verdict:
        preloader, count = self._preloader, len(self._preloader.imports)
        files = self._stamp([*order.own_files, *origins.site_folders()])
        gc.disable()  # it would take a sixth of the time, and one collection at the end will do
        if refusal := preloader.load(order):
            return refusal
        known = frozenset([*order.left_out, *(module["name"] for module in order.modules)])
        self._baseline = Baseline(preloader.namespaces, settings.read(), known)
        made = [change for one in preloader.imports for change in [*one.code, *one.data]]
        self._assignable = assignments.find(order.own_files, preloader.namespaces, made)
        if len(preloader.imports) == count:
            return wire.Verdict("", "", files)
        modules = [module for new in preloader.imports[count:] for module in new.modules.values()]
        installed = filter(None, map(origins.file_of, modules))
        files.update(self._stamp([file for file in installed if not origins.is_standard(file)]))
        # Otherwise a worker's first collection would touch, and so copy, every page.
        gc.collect()
        gc.freeze()
        with contextlib.suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)  # a fork takes longer the more pages there are
        return wire.Verdict(fork_safety.trial(), "", files)

    def _stamp(self, paths: list[str]) -> dict[str, int]:
        stamps = {path: origins.stamp(path) for path in paths if path not in self._stamped}
        self._stamped.update(stamps)
        return stamps


def _reap_keepers() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
