"""Finds out whether an import leaves this process fit to be forked into any rank."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

_TRIAL_TIMEOUT_S = 60
# jemalloc, which Arrow bundles, handles a fork itself.
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}
_NATIVE_RANK_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_LOCALID")


@contextlib.contextmanager
def track_env_reads() -> Iterator[set[str]]:
    """Collects the environment variables that Python code asks for by name."""
    read: set[str] = set()
    plain: Any = type(os.environ)

    def spy(environ: object, name: str) -> Any:
        read.add(name)
        return plain.__getitem__(environ, name)

    os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": spy})
    try:
        yield read
    finally:
        os.environ.__class__ = plain


@contextlib.contextmanager
def track_argv_reads() -> Iterator[set[str]]:
    """Yields a set that has "sys.argv" afterwards if the script's arguments were read or kept."""
    read: set[str] = set()

    def spy(method: str) -> Any:
        def call(arguments: list[str], *args: Any) -> Any:
            if (method, *args) != ("__getitem__", 0):  # the script's name is always the same
                read.add("sys.argv")
            return getattr(list, method)(arguments, *args)

        return call

    methods = {name: spy(name) for name in ("__getitem__", "__iter__", "__contains__")}
    plain, sys.argv = sys.argv, type("list", (list,), methods)(sys.argv)
    watched = weakref.ref(sys.argv)
    try:
        yield read
    finally:
        sys.argv = plain
        if watched() is not None:
            read.add("sys.argv")


def native_libraries() -> set[str]:
    with open("/proc/self/maps") as maps:
        return {line.split(None, 5)[5].rstrip("\n") for line in maps if ".so" in line}


def find_native_rank_variable(libraries: Iterable[str]) -> str | None:
    """Returns a rank variable that one of the libraries may have read as it was loaded.

    Reads by native code cannot be watched, so the variable's name in the file has to do. torch
    and NVIDIA's libraries read theirs later, when a process group is made.
    """
    for path in libraries:
        if "/torch/" in path or "/nvidia/" in path:
            continue
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            for name in _NATIVE_RANK_NAMES if data.find(b"getenv\0") >= 0 else ():
                if data.find(f"\0{name}\0".encode()) >= 0:
                    return name
    return None


def unshareable_fds() -> set[str]:
    """The open descriptors that forks could not share: sockets, pipes and CUDA's."""
    targets = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            targets.add(os.readlink(f"/proc/self/fd/{fd}"))
    return {t for t in targets if t.startswith(("socket:", "pipe:", "/dev/nvidia-uvm"))}


def find_problem(descriptors_before: set[str]) -> str:
    opened = unshareable_fds() - descriptors_before
    cuda = sys.modules.get("torch.cuda")
    if "/dev/nvidia-uvm" in opened or (cuda is not None and cuda.is_initialized()):
        return "starts CUDA"
    if opened:
        return "opens a socket or a pipe"
    if _has_other_threads():
        # A BLAS pool stands down when the process forks, and comes back on demand.
        if (pid := fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
        if _has_other_threads():
            return "starts a thread"
    return ""


def run_trial_fork() -> str:
    """Has a child compute in parallel and start CUDA. Returns what went wrong."""
    torch = sys.modules.get("torch")
    if torch is None:
        return ""
    if (pid := fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_TRIAL_TIMEOUT_S)  # a thread pool that did not survive the fork hangs
            torch.ones(1 << 17).sum()
            if torch.cuda.device_count():
                torch.cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code == -signal.SIGALRM:
        return "a trial fork hung in torch"
    return "a trial fork could not use torch or start CUDA" if code else ""


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which we do check
        return os.fork()


def _has_other_threads() -> bool:
    for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/stat") as stat:
            name, _, rest = stat.read().partition("(")[2].rpartition(")")
            exiting = int(rest.split()[6]) & 0x4  # PF_EXITING: joined, but still listed
            if name not in _FORK_SAFE_THREADS and not exiting:
                return True
    return False
