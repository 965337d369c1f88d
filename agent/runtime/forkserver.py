"""The fork server: a process that preloads the job's installed imports, and forks workers.

The agent's side is in `process/forkserver.py`.
"""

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
from .preload import global_settings, monkeypatches, origins
from .preload.finder import PreloadedImport, PreloadedImportFinder
from .preload.import_tracker import ImportBaseline, ImportTracker
from .preload.preloader import NotPreloadable, Preloader
from .script import ScriptRunner


class ForkServerRuntime:
    def __init__(self, script: ScriptRunner) -> None:
        self._script = script
        self._preloader = Preloader()
        self._patch_targets: list[monkeypatches.PatchTarget] = []
        self._baseline: ImportBaseline | None = None
        self._hidden_imports: list[PreloadedImport] = []
        self._fingerprinted_paths: set[str] = set()
        self._finished_count = 0  # the imports that have passed the test fork

    def serve(
        self, agent: IpcConnection, first_request: helper_messages.PreloadRequest
    ) -> helper_messages.SpawnProcess:
        """Handles the agent's requests. Returns only in a newly forked worker or helper."""
        # A scheduler sends these signals to every process of a job. The fork server has to survive
        # them, because the last save may need to fork a checkpoint writer.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
        request: framing.IpcMessage = first_request
        fds: list[int] = []
        try:
            while True:
                if isinstance(request, helper_messages.PreloadRequest):
                    self._handle_preload(agent, request)
                elif isinstance(request, helper_messages.ForkServerPing):
                    _reap_children()
                    agent.send(helper_messages.ForkServerResult(request.request_id))
                elif isinstance(request, helper_messages.ForkRequest) and fork_safety.fork() == 0:
                    break
                framing.close_fds(fds)
                request, fds = agent.receive(None)
        except OSError:
            os._exit(0)  # skips the imports' exit handlers, which only workers should run
        gc.enable()
        agent.close()
        os.setsid()
        spawn = reaper.fork_under_reaper(fds[0])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._preloader.rng.reseed()
        return spawn

    def prepare_worker(self, script: ScriptRunner) -> ImportTracker:
        """Hides the preloaded imports from a new worker, and returns a tracker for its imports.

        The imports that a script begins with stay visible, since nothing runs before them. For a
        helper, such as the checkpoint writer, all of them do.
        """
        imports = self._preloader.imports
        for preloaded in imports:
            for statement in preloaded.rank_statements:
                statement.undo()
        visible = imports
        if self._is_job_script(script):
            self._preloader.nvml.restore()
            visible = list(itertools.takewhile(lambda preloaded: preloaded.is_leading, imports))
        self._hidden_imports = imports[len(visible) :]
        for preloaded in reversed(self._hidden_imports):
            preloaded.undo()
        with warnings.catch_warnings():  # makes the interpreter read the changed filters again
            pass
        added_paths = [entry for preloaded in visible for entry in preloaded.added_paths.items]
        tracker = ImportTracker(script, self._baseline, added_paths)
        for preloaded in visible:
            preloaded.redo_for_process()
        return tracker

    def create_finder(
        self, tracker: ImportTracker, on_mismatch: Callable[[str], None]
    ) -> PreloadedImportFinder:
        return PreloadedImportFinder(
            self._hidden_imports, self._patch_targets, tracker, on_mismatch
        )

    def _is_job_script(self, script: ScriptRunner) -> bool:
        return (script.path, script.module) == (self._script.path, self._script.module)

    def _handle_preload(
        self, agent: IpcConnection, request: helper_messages.PreloadRequest
    ) -> None:
        fingerprints = self._fingerprint_new_files([*request.job_files, *origins.site_dirs()])
        gc.disable()  # collections would take a sixth of the time, and one at the end is enough
        try:
            is_complete = self._preloader.preload(request)
        except NotPreloadable as error:
            backup = self._preloader.backup
            can_continue = not error.needs_reimport and backup.predates(error.module)
            agent.send(
                helper_messages.ForkServerResult(
                    request.request_id,
                    problem=error.reason,
                    module=error.module,
                    needs_reimport=error.needs_reimport,
                    can_continue=can_continue,
                    fingerprints=fingerprints,
                )
            )
            if can_continue:
                backup.hand_over()
            return
        self._update_worker_baseline(request)
        if is_complete:  # otherwise this is the backup, and the agent has its reply
            problem = self._finish_new_imports(fingerprints)
            agent.send(
                helper_messages.ForkServerResult(
                    request.request_id, problem=problem, fingerprints=fingerprints
                )
            )

    def _finish_new_imports(self, fingerprints: dict[str, int]) -> str:
        """Adds their files to `fingerprints`, and returns why a fork fails, if it does."""
        new_imports = self._preloader.imports[self._finished_count :]
        if not new_imports:
            return ""
        self._finished_count += len(new_imports)
        modules = [module for new in new_imports for module in new.modules.values()]
        files = filter(None, map(origins.module_file, modules))
        installed_files = [file for file in files if not origins.is_stdlib(file)]
        fingerprints.update(self._fingerprint_new_files(installed_files))
        _compact_heap()
        return fork_safety.run_test_fork()

    def _update_worker_baseline(self, request: helper_messages.PreloadRequest) -> None:
        """Computes, once for all forks, the state with which a worker compares its own."""
        attributes = self._preloader.attributes
        attributes.take_content_changes()  # the imports have made these
        planned_names = [planned["name"] for planned in request.modules]
        known_imports = frozenset([*request.left_out, *planned_names])
        self._baseline = ImportBaseline(attributes, global_settings.read(), known_imports)
        import_changes = [
            change
            for preloaded in self._preloader.imports
            for change in [*preloaded.code_changes, *preloaded.data_changes]
        ]
        self._patch_targets = monkeypatches.find_patch_targets(
            request.job_files, attributes, import_changes
        )

    def _fingerprint_new_files(self, paths: list[str]) -> dict[str, int]:
        fingerprints = {
            path: origins.file_fingerprint(path)
            for path in paths
            if path not in self._fingerprinted_paths
        }
        self._fingerprinted_paths.update(fingerprints)
        return fingerprints


def _compact_heap() -> None:
    # Without the freeze, a worker's first collection would write to, and so copy, every page.
    gc.collect()
    gc.freeze()
    # Return free pages to the kernel, since a fork takes longer the more pages there are.
    with contextlib.suppress(AttributeError):  # only glibc has `malloc_trim`
        ctypes.CDLL(None).malloc_trim(0)


def _reap_children() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
