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

from . import fork_safety, reaper
from .ipc import framing, helper_messages
from .ipc.connection import IpcConnection
from .preload import global_settings, import_context, monkeypatches, origins
from .preload.finder import PreloadedImport, PreloadedImportFinder
from .preload.import_tracker import ImportBaseline, ImportTracker
from .preload.preloader import Preloader
from .script import ScriptRunner


class ForkServerRuntime:
    def __init__(self, script: ScriptRunner) -> None:
        self._script = script
        self._preloader = Preloader()
        self._patch_targets: list[monkeypatches.PatchTarget] = []
        self._baseline: ImportBaseline | None = None
        self._hidden_imports: list[PreloadedImport] = []
        self._fingerprinted_paths: set[str] = set()

    def serve(
        self, agent: IpcConnection, first: helper_messages.PreloadRequest
    ) -> helper_messages.SpawnProcess:
        """Returns only in a new worker."""
        # A scheduler sends these to every process of a job. The last save may need this one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
        order: framing.IpcMessage = first
        fds: list[int] = []
        try:
            while True:
                if isinstance(order, helper_messages.PreloadRequest):
                    agent.send(self._preload(order))
                elif isinstance(order, helper_messages.ForkServerPing):
                    _reap_children()
                    agent.send(helper_messages.ForkServerResult("", ""))
                elif isinstance(order, helper_messages.ForkRequest) and fork_safety.fork() == 0:
                    break
                framing.close_fds(fds)
                order, fds = agent.receive(None)
        except OSError:
            os._exit(0)  # the exit handlers of the imports belong to the workers
        gc.enable()
        agent.close()
        os.setsid()
        spawn = reaper.fork_under_reaper(fds[0])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._preloader.rng.reseed()
        return spawn

    def prepare_worker(self, script: ScriptRunner) -> ImportTracker:
        """Hides the preloaded imports from a new worker, and returns its log of further ones."""
        imports = self._preloader.imports
        shown = imports  # to a helper, such as the checkpoint writer
        if self._is_job_script(script):
            shown = list(itertools.takewhile(lambda one: one.is_leading, imports))
        self._hidden_imports = imports[len(shown) :]
        for preloaded in reversed(self._hidden_imports):
            preloaded.undo()
        with warnings.catch_warnings():  # this makes the interpreter read the filters again
            pass
        paths = [entry for preloaded in shown for entry in preloaded.added_paths.items]
        log = ImportTracker(script, self._baseline, paths)
        for preloaded in shown:
            import_context.apply(preloaded.env_changes)
        return log

    def create_finder(
        self, log: ImportTracker, on_mismatch: Callable[[str], None]
    ) -> PreloadedImportFinder:
        return PreloadedImportFinder(self._hidden_imports, self._patch_targets, log, on_mismatch)

    def _is_job_script(self, script: ScriptRunner) -> bool:
        return (script.path, script.module) == (self._script.path, self._script.module)

    def _preload(self, order: helper_messages.PreloadRequest) -> helper_messages.ForkServerResult:
        preloader, count = self._preloader, len(self._preloader.imports)
        files = self._fingerprint_new_files([*order.job_files, *origins.site_dirs()])
        gc.disable()  # it would take a sixth of the time, and one collection at the end will do
        if refusal := preloader.preload(order):
            return refusal
        known = frozenset([*order.left_out, *(module["name"] for module in order.modules)])
        self._baseline = ImportBaseline(preloader.attributes, global_settings.read(), known)
        made = [
            change for one in preloader.imports for change in [*one.code_changes, *one.data_changes]
        ]
        self._patch_targets = monkeypatches.find_patch_targets(
            order.job_files, preloader.attributes, made
        )
        if len(preloader.imports) == count:
            return helper_messages.ForkServerResult("", "", files)
        modules = [module for new in preloader.imports[count:] for module in new.modules.values()]
        installed = filter(None, map(origins.module_file, modules))
        files.update(
            self._fingerprint_new_files([file for file in installed if not origins.is_stdlib(file)])
        )
        # Otherwise a worker's first collection would touch, and so copy, every page.
        gc.collect()
        gc.freeze()
        with contextlib.suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)  # a fork takes longer the more pages there are
        return helper_messages.ForkServerResult(fork_safety.run_trial_fork(), "", files)

    def _fingerprint_new_files(self, paths: list[str]) -> dict[str, int]:
        stamps = {
            path: origins.file_fingerprint(path)
            for path in paths
            if path not in self._fingerprinted_paths
        }
        self._fingerprinted_paths.update(stamps)
        return stamps


def _reap_children() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
