"""Seconds from `kill -9` of a worker to the next step: elasticd beside torchrun.

Each launcher runs the same unmodified DDP script on 2 ranks. The clock stops when every rank has
finished a step in a new process.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BIN = Path(sys.executable).parent
JOB = Path(__file__).with_name("ddp_job.py")
RANKS = 2
PATIENCE_S = 120

# Without this, torchrun's restarted workers find the last generation's keys and get stuck.
FRESH_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
FORK = ["--run-path", "--start-method=fork", "--monitor-interval=0.01"]
LAUNCHERS = {
    "torchrun": ([BIN / "torchrun"], FRESH_STORE),
    "torchrun, fork mode": ([BIN / "torchrun", *FORK], FRESH_STORE),
    "elasticd --cold": ([BIN / "elasticd", "run", "--cold"], {}),
    "elasticd": ([BIN / "elasticd", "run"], {}),
}


def first_steps(
    log: Path, ranks: int, old: set[int], patience_s: float = PATIENCE_S
) -> dict[int, float]:
    """Waits until so many new processes have stepped. Returns when each first did."""
    deadline = time.monotonic() + patience_s
    while time.monotonic() < deadline:
        firsts: dict[int, float] = {}
        for line in log.read_text().split("\n")[:-1]:
            at, _, pid = line.split()
            if int(pid) not in old:
                firsts.setdefault(int(pid), float(at))
        if len(firsts) >= ranks:
            return firsts
        time.sleep(0.05)
    raise TimeoutError(f"no step within {patience_s} s")


def measure(name: str, kills: int, between_s: float) -> dict[str, object]:
    command, env = LAUNCHERS[name]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "steps")
        log.touch()
        flags = ["--standalone", f"--nproc-per-node={RANKS}", f"--max-restarts={kills}"]
        began = time.monotonic()
        launcher = subprocess.Popen(
            [*command, *flags, JOB, log],
            env={**os.environ, **env, "XDG_STATE_HOME": folder, "TMPDIR": folder},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            workers = first_steps(log, RANKS, old=set())
            launch_s, old, restarts_s = max(workers.values()) - began, set(workers), []
            for kill in range(kills):
                time.sleep(between_s)
                killed_at = time.monotonic()
                os.kill(sorted(workers)[kill % RANKS], signal.SIGKILL)
                workers = first_steps(log, RANKS, old)
                old |= set(workers)
                restarts_s.append(max(workers.values()) - killed_at)
        finally:
            launcher.terminate()
            launcher.wait()
    return {
        "launch_s": launch_s,
        "restarts_s": restarts_s,
        "median_s": statistics.median(restarts_s),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=7)
    parser.add_argument(
        "--between", type=float, default=5, help="seconds of training before a kill"
    )
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    results = {name: measure(name, args.kills, args.between) for name in LAUNCHERS}
    print(f"{'':<20}{'launch':>8}{'first':>8}{'median':>8}{'min':>8}{'max':>8}{'ratio':>8}")
    for name, result in results.items():
        times = result["restarts_s"]
        result["ratio"] = result["median_s"] / results["torchrun"]["median_s"]
        row = (
            result["launch_s"],
            times[0],
            result["median_s"],
            min(times),
            max(times),
            result["ratio"],
        )
        print(f"{name:<20}" + "".join(f"{value:>8.3f}" for value in row))
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
