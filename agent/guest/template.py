"""The template: a process that holds the job's installed imports, from which workers fork."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import sys
from typing import Any

from . import fork_safety, imports, keeper, wire
from .connection import Connection

# Lets `torch.cuda.is_available()` answer without starting CUDA.
_WHILE_IMPORTING = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def serve(agent: Connection, first: wire.Preload) -> tuple[wire.Spawn, dict[str, Any]]:
    """Returns only in a new worker, with what the imports would have done to its environment."""
    template = _Template()
    # A scheduler sends these to every process of a job. The last save may need this one.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
    order: wire.Message = first
    fds: list[int] = []
    try:
        while True:
            if isinstance(order, wire.Preload):
                agent.send(template.preload(order))
            elif isinstance(order, wire.Check):
                _reap_keepers()
                agent.send(template.check())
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
    _reseed()
    return spawn, template.import_effects


def apply_changes(changes: dict[str, Any]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class _Template:
    def __init__(self) -> None:
        self._launch_env = dict(os.environ)
        self._watched: dict[str, int] = {}
        self.import_effects: dict[str, Any] = {}

    def preload(self, order: wire.Preload) -> wire.Verdict:
        for path, mtime_ns in order.watched.items():
            self._watched.setdefault(path, imports.mtime_ns(path) if mtime_ns < 0 else mtime_ns)
        loaded = len(sys.modules)
        gc.disable()  # it would take a sixth of the time, and one collection at the end will do
        for module in order.modules:
            # Another node's report names variables but gives no values. It is followed only where
            # the imports so far have set them, and not the script.
            is_fit = set(module.get("expects", ())) <= self.import_effects.keys()
            if is_fit and module["name"] not in sys.modules:
                problem = self._import(module, order)
                if problem:
                    return wire.Verdict(problem, module["name"])
        if len(sys.modules) == loaded:
            return wire.Verdict("", "")
        # Otherwise a worker's first collection would touch, and so copy, every page.
        gc.collect()
        gc.freeze()
        return wire.Verdict(fork_safety.trial(), "")

    def check(self) -> wire.Verdict:
        # An edit can change what is imported, and the environment that it is imported under.
        for path, mtime_ns in self._watched.items():
            if imports.mtime_ns(path) != mtime_ns:
                return wire.Verdict(f"{path} has changed", "")
        return wire.Verdict("", "")

    def _import(self, module: dict[str, Any], order: wire.Preload) -> str:
        apply_changes(imports.changes(os.environ, self._launch_env))
        apply_changes({**self.import_effects, **module["env"], **_WHILE_IMPORTING})
        env, names = dict(os.environ), set(sys.modules)
        descriptors = fork_safety.shared_descriptors()
        try:
            with fork_safety.watch_reads(frozenset(order.rank_variables)) as read:
                loaded = importlib.import_module(module["name"])
        except BaseException as error:
            return f"raises {type(error).__name__} outside the script"
        self.import_effects.update(imports.changes(env, os.environ))
        if read:
            return f"reads {min(read)}"
        if module["file"] and imports.file_of(loaded) != module["file"]:
            return "is another file in the script"
        new = sys.modules.keys() - names
        if own := new.intersection(order.own_modules):
            return f"imports the job's own module {min(own)}"
        if unfit := new.intersection(order.left_out):
            return f"imports {min(unfit)}"
        return fork_safety.problem(descriptors)


def _reap_keepers() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _reseed() -> None:
    """Python's own generator reseeds itself after a fork. These two do not."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
