"""Whether a process that has unwound is still as good as a fresh one."""

import contextlib
import os
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

_LIBRARY_PATHS = ("/site-packages/", "/dist-packages/", sysconfig.get_path("stdlib"))
_seen_modules: set[str] = set()
_source_mtimes_ns: dict[str, int] = {}  # the job's own files, and when they were written


@dataclass(frozen=True)
class ResourceUsage:
    memory: int
    threads: int
    descriptors: int
    gpu_memory: int = 0
    children: int = 0

    @classmethod
    def measure(cls) -> "ResourceUsage":
        lines = Path("/proc/self/status").read_text().splitlines()
        status = {name: rest.split() for name, _, rest in (line.partition(":") for line in lines)}
        return cls(
            memory=int(status.get("RssAnon", status["VmRSS"])[0]) << 10,
            threads=int(status["Threads"][0]),
            descriptors=len(os.listdir("/proc/self/fd")),
            gpu_memory=torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0,
            children=len(_child_pids()),
        )


class ReuseCheck:
    def __init__(self, growth: ResourceUsage) -> None:
        self._max_growth = growth
        self._baseline: ResourceUsage | None = (
            None  # after the first call, which starts pools and loads code
        )
        self._started_at_ns = (
            psutil.Process().create_time() + 1
        ) * 1e9  # the boot time is in seconds
        self._script_dir = os.path.join(os.path.abspath(sys.path[0]), "")

    def why_not_reusable(self) -> str | None:
        if torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                return f"its CUDA context is broken ({str(error).splitlines()[0][:200]})"
        track_source_files()
        if edited := next(filter(self._is_edited, list(_source_mtimes_ns)), None):
            return f"{edited} has changed"
        size = ResourceUsage.measure()
        self._baseline = first = self._baseline or size
        for name, limit in vars(self._max_growth).items():
            if (grown := vars(size)[name] - vars(first)[name]) > limit:
                amount = f"{grown >> 20} MiB" if "memory" in name else grown
                return f"its {name.replace('gpu_', 'GPU ')} had grown by {amount}"
        return None

    def _is_edited(self, file: str) -> bool:
        try:
            at = os.stat(file).st_mtime_ns
        except OSError:  # a generated module, which its maker has cleaned up
            return False
        # It may have been edited between its import and the note. Generated ones lie elsewhere.
        return at != _source_mtimes_ns[file] or (
            at > self._started_at_ns and file.startswith(self._script_dir)
        )


def track_source_files() -> None:
    for name in sys.modules.keys() - _seen_modules:
        _seen_modules.add(name)
        with contextlib.suppress(AttributeError, KeyError, OSError):
            # `getattr` would load a lazy module.
            file = object.__getattribute__(sys.modules[name], "__dict__")["__file__"]
            if isinstance(file, str) and not any(part in file for part in _LIBRARY_PATHS):
                _source_mtimes_ns.setdefault(file, os.stat(file).st_mtime_ns)


# So the template looks at its thousands of modules once, and no new worker has to.
os.register_at_fork(before=track_source_files)


def _child_pids() -> list[str]:
    pids = []
    for listing in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):  # that thread has ended
            pids += listing.read_text().split()
    return pids
