"""Seconds from `kill -9` of one of 3 ranks to the next step: `restartable` beside NVIDIA's wrapper.

NVIDIA's goes on with 2 ranks, and so needs a new job for each kill. Ours brings the third back.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import results
from benchmarks.peers import BIN, NVIDIA
from benchmarks.restart import end
from tests.harness import free_port, wait_until

JOB = Path(__file__).with_name("in_process_job.py")
RANKS, KILLS, BETWEEN_S = 3, 5, 3.0


def calls(log: Path) -> dict[tuple[int, str], tuple[float, int]]:
    """By pid and call of the function: its first step's time, and its rank."""
    lines = [line.split() for line in log.read_text().split("\n")[:-1]]
    return {(int(pid), call): (float(at), int(rank)) for at, rank, pid, call in reversed(lines)}


@contextlib.contextmanager
def running(wrapper: str, set_up_s: float) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        (log := Path(folder, "steps")).touch()
        job, env = [JOB, log, wrapper, set_up_s], os.environ | {"XDG_STATE_HOME": folder}
        launches = [
            ([BIN / "elasticd", "run", f"--nproc-per-node={RANKS}", "--max-restarts=9", *job], env)
        ]
        if wrapper.startswith("nvidia"):  # a launcher would end the survivors
            env |= {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
            env["MASTER_PORT"] = str(free_port())
            ranks = (dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(RANKS))
            launches = [([NVIDIA / "python", *job], env | rank) for rank in ranks]
        for argv, env in launches:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = psutil.Popen(list(map(str, argv)), env=env, **quiet)
            stack.callback(end, process)
        wait_until(lambda: len(calls(log)) == RANKS, "the first step")
        time.sleep(BETWEEN_S)
        yield log


def kill(log: Path, then: int) -> float:
    time.sleep(BETWEEN_S)
    old = calls(log)
    pid = max((at, pid) for (pid, _), (at, rank) in old.items() if rank == RANKS - 1)[1]
    killed_at = time.monotonic()
    os.kill(pid, signal.SIGKILL)
    while len(calls(log)) < len(old) + then:
        time.sleep(0.5)  # looking takes a CPU
        assert time.monotonic() < killed_at + 30, "no step"
    return max(at for at, _ in calls(log).values()) - killed_at


def main() -> None:
    times: dict[str, list[float]] = {}
    with running("elasticd", 0) as log:
        times["elasticd"] = [kill(log, RANKS) for _ in range(KILLS)]
    for name, kills in (("nvidia, tuned", KILLS), ("nvidia", 2)) if NVIDIA.exists() else ():
        for _ in range(kills):
            with running(name, 0) as log:
                times.setdefault(name, []).append(kill(log, RANKS - 1))
    results.record("Kill to next step, in process", "s", times)
    times, set_ups = {}, {}
    for wrapper, name in (("elasticd", "elasticd"), ("none", "elasticd, full restart")):
        with running(wrapper, 10) as log:
            times[name] = [kill(log, RANKS)]
            set_ups[name] = [len(Path(f"{log}.set-ups").read_text().split()) - RANKS]
    results.record("The same, with a set-up of 10 s", "s", times)
    results.record("Set-ups that one fault repeats", "ranks", set_ups)


if __name__ == "__main__":
    main()
