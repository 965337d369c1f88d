"""Inspects workers from outside, through /proc and py-spy. Reading either can block."""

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
# py-spy knows a thread only by its frames. These files identify the probe's and the main thread.
_PROBE_FILE = "/runtime/probe/thread.py"
_BOOT_FILE = "/runtime/boot.py"


def sample_process_trees(pids: Mapping[int, int]) -> list[WorkerSampled]:
    """Returns the CPU time, I/O and state of each rank's process tree. `pids` is by rank."""
    children = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(OSError, IndexError):
            stat = Path(f"/proc/{pid}/stat").read_bytes()
            parent_pid = int(stat.rpartition(b")")[2].split()[1])
            children[parent_pid].append(pid)
    traffic = socket_stats.bytes_by_socket()
    samples = []
    for rank, root in pids.items():
        tree = [root]
        for pid in tree:
            tree += children.pop(pid, [])
        samples.append(_sample_tree(rank, tree, traffic))
    return samples


def _sample_tree(rank: int, tree: list[int], traffic: Mapping[str, int]) -> WorkerSampled:
    cpu_s = 0.0
    io_bytes = 0
    is_traced = False
    states = {}
    for pid in tree:
        # psutil raises AttributeError if the kernel has no I/O accounting.
        with contextlib.suppress(psutil.Error, OSError, AttributeError):
            process = psutil.Process(pid)
            with process.oneshot():
                states[pid] = process.status()
                cpu_s += sum(process.cpu_times()[:4])  # includes the children that it has reaped
            if not is_traced:
                is_traced = "TracerPid:\t0\n" not in Path(f"/proc/{pid}/status").read_text()
            io = process.io_counters()
            socket_bytes = socket_stats.bytes_for_process(pid, traffic)
            io_bytes += io.read_chars + io.write_chars + socket_bytes
    is_in_io = psutil.STATUS_DISK_SLEEP in states.values()
    is_stopped = states.get(tree[0]) == psutil.STATUS_STOPPED
    return WorkerSampled(rank, cpu_s, io_bytes, is_in_io, is_stopped, is_traced)


def read_stacks(pid: int) -> list[dict[str, Any]]:
    """Returns a process's stacks from py-spy, the main thread first and without the probe's.

    Raises OSError.
    """
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    argv = [program, "dump", "--json", "--nonblocking", "--full-filenames", "--pid", str(pid)]
    try:
        result = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=PY_SPY_TIMEOUT_S
        )
        if result.returncode:
            first_line = result.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise OSError(_explain_py_spy_error(first_line[:200]))
        traces = [trace for trace in json.loads(result.stdout) if not _runs(trace, _PROBE_FILE)]
        # py-spy may not learn the thread ids without pausing the process.
        traces.sort(key=lambda trace: not _runs(trace, _BOOT_FILE))
        return [_convert_trace(trace) for trace in traces[:MAX_THREADS]]
    except (subprocess.TimeoutExpired, ValueError, KeyError, TypeError) as error:
        raise OSError(f"py-spy failed: {type(error).__name__}") from None


def read_child_stacks(pid: int) -> list[dict[str, Any]]:
    """Returns the main thread's stack of each child process, such as a data loader's workers.

    A child that py-spy cannot read has no frames, and a `problem` that says why.
    """

    def main_thread(child: psutil.Process) -> list[dict[str, Any]]:
        name = f"process {child.pid}"
        try:
            return [{**thread, "name": name} for thread in read_stacks(child.pid)[:1]]
        except OSError as error:
            return [unreadable_thread(name, error)]

    with contextlib.suppress(psutil.Error), ThreadPoolExecutor(_MAX_CHILDREN) as pool:
        children = psutil.Process(pid).children()[:_MAX_CHILDREN]
        return [thread for found in pool.map(main_thread, children) for thread in found]
    return []


def unreadable_thread(name: str, error: OSError) -> dict[str, Any]:
    return {"name": name, "frames": [], "problem": f"py-spy cannot read it ({error})"}


def yama_ptrace_scope(proc_dir: Path = Path("/proc")) -> int:
    """Returns `kernel.yama.ptrace_scope`. It is 0, which restricts nothing, without Yama."""
    with contextlib.suppress(OSError):
        return int((proc_dir / "sys/kernel/yama/ptrace_scope").read_text())
    return 0


def source_location(frames: Sequence[Sequence[Any]]) -> str:
    """Returns the innermost line of the job's own code, and the function that is running.

    Each frame is a file, a line and a function, and the innermost comes first.
    """
    if not frames:
        return ""
    in_job_code = (f for f in frames if not any(path in f[0] for path in _LIBRARY_PATHS))
    # A job that is an installed module has only library frames. Prefer one with a real file.
    in_any_file = (f for f in frames if not f[0].startswith("<"))
    innermost = frames[0]
    frame = next(in_job_code, None) or next(in_any_file, innermost)
    location = f"{Path(frame[0]).name}:{frame[1]}"
    if frame is not innermost:
        location += f" (in {innermost[2]})"
    return location[:200]


def _explain_py_spy_error(message: str) -> str:
    if "permission denied" in message.lower() and (scope := yama_ptrace_scope()):
        return f"kernel.yama.ptrace_scope is {scope}: set it to 0 to read every process"
    return message


def _runs(trace: dict[str, Any], file_suffix: str) -> bool:
    return any(frame["filename"].endswith(file_suffix) for frame in trace["frames"])


def _convert_trace(trace: dict[str, Any]) -> dict[str, Any]:
    """Converts a thread from py-spy's format to the probe's."""
    frames = [[f["filename"], f["line"], f["name"]] for f in trace["frames"][:MAX_FRAMES]]
    return {"name": trace["thread_name"] or "MainThread", "frames": frames}
