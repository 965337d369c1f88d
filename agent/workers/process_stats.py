"""Looks at workers from outside: through the kernel, and through py-spy. All of it blocks."""

import contextlib
import json
import shutil
import subprocess
import sysconfig
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from elasticd.agent.core.events import WorkerSampled
from elasticd.agent.runtime.probe.stacks import MAX_FRAMES, MAX_THREADS
from elasticd.agent.workers import socket_stats

PY_SPY_TIMEOUT_S = 2.0
_MAX_CHILDREN = 8
_LIBRARY_PATHS = (
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/agent/runtime/",
    "<frozen",
)


def sample_process_trees(pids: Mapping[int, int]) -> list[WorkerSampled]:
    """Takes each rank's process id, and sums up its tree."""
    children = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(OSError, IndexError):
            stat = Path(f"/proc/{pid}/stat").read_bytes()
            children[int(stat.rpartition(b")")[2].split()[1])].append(pid)
    samples, traffic = [], socket_stats.bytes_by_socket()
    for rank, root in pids.items():
        tree, cpu_s, io_bytes, states, traced = [root], 0.0, 0, {}, False
        for pid in tree:
            tree += children.pop(pid, [])
            with contextlib.suppress(psutil.Error, OSError, AttributeError):  # I/O may be uncounted
                process = psutil.Process(pid)
                with process.oneshot():
                    states[pid] = process.status()
                    cpu_s += sum(process.cpu_times()[:4])  # with the children that it has reaped
                traced = traced or "TracerPid:\t0\n" not in Path(f"/proc/{pid}/status").read_text()
                io = process.io_counters()
                io_bytes += (
                    io.read_chars + io.write_chars + socket_stats.bytes_for_process(pid, traffic)
                )
        in_io = psutil.STATUS_DISK_SLEEP in states.values()
        stopped = states.get(root) == psutil.STATUS_STOPPED
        samples.append(WorkerSampled(rank, cpu_s, io_bytes, in_io, stopped, traced))
    return samples


def read_stacks(pid: int) -> list[dict[str, Any]]:
    """The stacks of a process that cannot answer. Raises OSError."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    argv = [program, "dump", "--json", "--nonblocking", "--full-filenames", "--pid", str(pid)]
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=PY_SPY_TIMEOUT_S
        )
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace").strip().partition("\n")[0][:200])
        return [
            {
                "name": trace["thread_name"] or "MainThread",
                "frames": [
                    [f["filename"], f["line"], f["name"]] for f in trace["frames"][:MAX_FRAMES]
                ],
            }
            for trace in sorted(json.loads(done.stdout), key=_is_background_thread)
            if not any(
                frame["filename"].endswith("/runtime/probe/thread.py") for frame in trace["frames"]
            )
        ][:MAX_THREADS]
    except (subprocess.TimeoutExpired, ValueError, KeyError, TypeError) as error:
        raise OSError(f"py-spy failed: {type(error).__name__}") from None


def read_child_stacks(pid: int) -> list[dict[str, Any]]:
    """The main thread of each, as of a data loader's workers."""

    def main_thread(child: psutil.Process) -> list[dict[str, Any]]:
        with contextlib.suppress(OSError):
            return [
                {**thread, "name": f"process {child.pid}"} for thread in read_stacks(child.pid)[:1]
            ]
        return []

    with contextlib.suppress(psutil.Error), ThreadPoolExecutor(_MAX_CHILDREN) as pool:
        children = psutil.Process(pid).children()[:_MAX_CHILDREN]
        return [thread for found in pool.map(main_thread, children) for thread in found]
    return []


def source_location(frames: Sequence[Sequence[Any]]) -> str:
    """The innermost line of the job's own code, and what that has called."""
    own = next((f for f in frames if not any(part in f[0] for part in _LIBRARY_PATHS)), None)
    # A job that is an installed module has no file of its own. A frozen one tells its reader least.
    on_disk = next((f for f in frames if not f[0].startswith("<")), None)
    frame = own or on_disk or (frames[0] if frames else None)
    if frame is None:
        return ""
    place = f"{Path(frame[0]).name}:{frame[1]}"
    return (place if frame is frames[0] else f"{place} (in {frames[0][2]})")[:200]


def _is_background_thread(trace: dict[str, Any]) -> bool:
    """Without pausing a process, py-spy may not learn thread ids. The main one began in us."""
    return not any(frame["filename"].endswith("/runtime/boot.py") for frame in trace["frames"])
