"""Checks that this process can still be forked into a worker of any rank after an import."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

GPU_DEVICE_PREFIX = "/dev/nvidia"
_TEST_FORK_TIMEOUT_S = 60
# jemalloc, which Arrow bundles, handles forks itself.
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}
_NATIVE_RANK_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
# If `os.getenv` returns "1" for this, `torch.cuda.is_available()` does not start CUDA.
_NVML_CHECK_VARIABLE = "PYTORCH_NVML_BASED_CUDA_CHECK"


@contextlib.contextmanager
def track_env_reads(is_exempt: Callable[[], bool]) -> Iterator[set[str]]:
    """Yields a set that collects the names of the environment variables that Python code reads.

    `is_exempt` is called during each read. The block also has torch check for GPUs through NVML.
    It does not set torch's variable for that, which would hide that an import sets it too, as
    Lightning and DeepSpeed do.
    """
    names: set[str] = set()
    original_class: Any = type(os.environ)

    def get_item(environ: object, name: str) -> Any:
        if not is_exempt():
            names.add(name)
        return original_class.__getitem__(environ, name)

    def get(environ: object, key: str, default: object = None) -> Any:
        return "1" if key == _NVML_CHECK_VARIABLE else original_class.get(environ, key, default)

    os.environ.__class__ = type(
        original_class.__name__, (original_class,), {"__getitem__": get_item, "get": get}
    )
    try:
        yield names
    finally:
        os.environ.__class__ = original_class


@contextlib.contextmanager
def track_argv_reads() -> Iterator[set[str]]:
    """Yields a set that afterwards holds "sys.argv" if code read the list or kept a reference."""
    names: set[str] = set()

    def tracking_method(method: str) -> Any:
        def call(arguments: list[str], *args: Any) -> Any:
            if (method, *args) != ("__getitem__", 0):  # the script's name is always the same
                names.add("sys.argv")
            return getattr(list, method)(arguments, *args)

        return call

    methods = {name: tracking_method(name) for name in ("__getitem__", "__iter__", "__contains__")}
    original = sys.argv
    sys.argv = type("list", (list,), methods)(original)
    tracked_list = weakref.ref(sys.argv)
    try:
        yield names
    finally:
        sys.argv = original
        if tracked_list() is not None:
            names.add("sys.argv")


def native_libraries() -> set[str]:
    """Returns the paths of the shared libraries that this process has loaded."""
    with open("/proc/self/maps") as maps:
        return {line.split(None, 5)[5].rstrip("\n") for line in maps if ".so" in line}


def find_native_rank_variable(libraries: Iterable[str], aliases: list[str]) -> str | None:
    """Returns a rank variable that one of the libraries may have read while it was loaded.

    Reads by native code cannot be observed, so this searches each file for `getenv` and the
    variable's name. torch's and NVIDIA's libraries are skipped: they read these variables only when
    a process group is created.
    """
    for path in libraries:
        if "/torch/" in path or "/nvidia/" in path:
            continue
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            if data.find(b"getenv\0") < 0:
                continue
            for name in (*_NATIVE_RANK_NAMES, *aliases):
                if data.find(f"\0{name}\0".encode()) >= 0:
                    return name
    return None


def unshareable_fds() -> set[str]:
    """Returns the open sockets, pipes and CUDA devices, which forks cannot share."""
    return {t for t in _open_files() if t.startswith(("socket:", "pipe:", "/dev/nvidia-uvm"))}


def open_gpus() -> set[str]:
    """Returns the device files of the GPUs that this process has open."""
    return {
        path
        for path in _open_files()
        if path.startswith(GPU_DEVICE_PREFIX) and path[len(GPU_DEVICE_PREFIX) :].isdigit()
    }


def find_problem(descriptors_before: set[str]) -> str:
    """Returns why the last import made forking unsafe, or an empty string.

    `descriptors_before` is the result of `unshareable_fds` before that import.
    """
    opened = unshareable_fds() - descriptors_before
    cuda = sys.modules.get("torch.cuda")
    if "/dev/nvidia-uvm" in opened or (cuda is not None and cuda.is_initialized()):
        return "starts CUDA"
    if opened:
        return "opens a socket or a pipe"
    if _has_other_threads():
        # A BLAS thread pool is safe: it stops when the process forks, and restarts on demand. Fork
        # once, to see which threads remain.
        if (pid := fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
        if _has_other_threads():
            return "starts a thread"
    return ""


def run_test_fork() -> str:
    """Runs a parallel torch operation and starts CUDA in a fork. Returns what failed, or ""."""
    torch = sys.modules.get("torch")
    if torch is None:
        return ""
    if (pid := fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_TEST_FORK_TIMEOUT_S)  # a thread pool that the fork broke would hang
            torch.ones(1 << 17).sum()
            if torch.cuda.device_count():
                torch.cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code == -signal.SIGALRM:
        return "a test fork hung in torch"
    return "a test fork could not use torch or start CUDA" if code else ""


def fork() -> int:
    with warnings.catch_warnings():
        # Python warns of forking with threads, for which `find_problem` has checked.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _open_files() -> set[str]:
    targets = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            targets.add(os.readlink(f"/proc/self/fd/{fd}"))
    return targets


def _has_other_threads() -> bool:
    for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/stat") as stat:
            name, _, rest = stat.read().partition("(")[2].rpartition(")")
            exiting = int(rest.split()[6]) & 0x4  # PF_EXITING: joined, but still listed
            if name not in _FORK_SAFE_THREADS and not exiting:
                return True
    return False
