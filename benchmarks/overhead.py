"""What supervision costs a job of 2 ranks with steps of 50 ms: elasticd beside torchrun.

Both jobs run at the same time, since their ranks mostly sleep, so they share the machine's noise.
A sleeping rank hides work on other threads, so the CPU time of those is counted too.
"""

import argparse
import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.cluster import WAITS
from tests.hardware import Hardware
from tests.harness import BIN, JOBS, Launcher, set_pace, wait_until


def cpu_s(pid: int, thread: int | str = "*") -> float:
    files = Path(f"/proc/{pid}/task").glob(f"{thread}/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def last_step(folder: Path) -> tuple[int, float]:
    path = folder / "step-0"
    seen = wait_until(lambda: path.exists() and path.read_text())
    step = wait_until(lambda: (now := path.read_text()) != seen and now)
    return int(step), path.stat().st_mtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        ours, theirs = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        launcher = stack.enter_context(Launcher(ours))
        set_pace(ours)
        set_pace(theirs)
        argv = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", JOBS / "paced.py"]
        torchrun = stack.enter_context(
            subprocess.Popen(argv, cwd=theirs, stderr=subprocess.DEVNULL)
        )
        stack.callback(torchrun.terminate)
        agent = launcher.start(JOBS / "paced.py", workers=2)
        idle = launcher.start(launcher.script(WAITS), env=Hardware(ours, "a", gpus=8).env)
        agent.warm()
        time.sleep(10)
        worker = psutil.Process(agent.running()[0])
        probe = sorted(thread.id for thread in worker.threads())[1]  # it starts first
        (nvml_helper,) = (
            child.pid
            for child in psutil.Process(idle.process.pid).children(recursive=True)
            if "health.nvml_server" in str(child.cmdline())
        )
        clocks = {
            "a worker's probe": (worker.pid, probe),
            "the agent": (agent.process.pid,),
            "an agent whose job is idle": (idle.process.pid,),
            "its NVML helper, 8 stand-in GPUs": (nvml_helper,),
            "torchrun": (torchrun.pid,),
        }
        first = [last_step(folder) for folder in (ours, theirs)]
        began, before = time.monotonic(), {name: cpu_s(*who) for name, who in clocks.items()}
        time.sleep(args.seconds)
        for name, who in clocks.items():
            share = (cpu_s(*who) - before[name]) / (time.monotonic() - began)
            print(f"{name:<32}{share:.2%} of a core")
        last = [last_step(folder) for folder in (ours, theirs)]
        step_s = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in zip(first, last, strict=True)]
        print(f"a step takes {step_s[0] * 1000:.2f} ms, {step_s[0] / step_s[1]:.4f} of torchrun's")


if __name__ == "__main__":
    main()
