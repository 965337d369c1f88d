"""New steps an hour of the DPO trainer through faults, as a share of plain torchrun's without any.

The tiny model has 2 ranks, seed 0 and 12 pairs a step, and each step also sleeps for 0.2 s. Steps
that only compute differ by a tenth between two runs on a shared host. The baseline runs twice.
"""

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import peers, results
from benchmarks.restart import end
from tests import dpo_runs
from tests.cluster import Job, c10d
from tests.harness import Launcher, wait_until

JOB = Path(__file__).with_name("dpo_job.py")
SETTLE_S = 8  # from the first step, for the template to warm up
Fault = Callable[[int], None]


def command(folder: Path, *more: object) -> list[object]:
    return [JOB, *dpo_runs.flags(folder / "run", "--max_iters", 10**5, *more)[2:]]


@contextlib.contextmanager
def torchrun(folder: Path, *more: object) -> Iterator[Fault]:
    flags = ["--standalone", "--nproc-per-node=2", "--max-restarts=99", "--monitor-interval=0.01"]
    argv = list(
        map(str, [peers.BIN / "torchrun", *flags[: 4 if more else 2], *command(folder, *more)])
    )
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    launcher = psutil.Popen(argv, env=os.environ | (peers.FRESH_STORE if more else {}), **quiet)
    try:
        yield lambda number: launcher.children()[number % 2].kill()
    finally:
        end(launcher)


@contextlib.contextmanager
def one_node(folder: Path) -> Iterator[Fault]:
    with Launcher(folder) as launcher:
        agent = launcher.start(*command(folder), workers=2)
        yield lambda number: os.kill(agent.running()[number % 2], signal.SIGKILL)


@contextlib.contextmanager
def two_nodes_and_a_spare(folder: Path) -> Iterator[Fault]:
    def fault(number: int) -> None:
        node = job["a"].status()["nodes"][1]
        if number % 3 < 2:
            os.kill(node["workers"][0]["pid"], (signal.SIGKILL, signal.SIGSTOP)[number % 3])
        else:
            job.kill(node["name"])
            job.start(node["name"], env=env)

    env = {"OMP_NUM_THREADS": "1"}
    with Launcher(folder) as launcher:
        job = Job(launcher, [*c10d(), "--nnodes", 2], command(folder))
        for name in "abc":
            job.start(name, env=env).status(lambda status: status["job"]["leader"])
        yield fault


def steps_an_hour(start: Callable, seconds: float, every_s: float | None = None) -> float:
    with tempfile.TemporaryDirectory() as name, start(folder := Path(name)) as fault:

        def reached() -> int:
            return max((line["step"] for line in dpo_runs.metrics(folder / "run")), default=0)

        wait_until(reached, "the first step")
        time.sleep(SETTLE_S)
        first, began = reached(), time.monotonic()
        for number in itertools.takewhile(lambda n: every_s and n * every_s < seconds, range(999)):
            time.sleep(max(0, began + (number + 0.1) * every_s - time.monotonic()))
            fault(number)
        time.sleep(max(0, began + seconds - time.monotonic()))
        return (reached() - first) * 3600 / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", default="", help="the cases with this in their name and title")
    args, plain = parser.parse_args(), [steps_an_hour(torchrun, 30)]
    rates: dict[str, dict[str, list[float]]] = {}
    cases = [
        ("no faults", "elasticd", one_node, 30, None),
        ("a worker killed every 15 s", "elasticd", one_node, 45, 15),
        (
            "a kill, a stopped rank or a lost node every 30 s",
            "elasticd",
            two_nodes_and_a_spare,
            90,
            30,
        ),
        (
            "a worker killed every 15 s",
            "torchrun, tuned",
            lambda f: torchrun(f, "--step_save_iters", 1),
            45,
            15,
        ),
    ]
    for title, name, start, seconds, every_s in cases * args.rounds:
        if args.only not in f"{name}, {title}":
            continue
        rate = steps_an_hour(start, seconds, every_s)
        print(f"{name}, {title}: {rate:.0f} steps an hour")
        rates.setdefault(title, {}).setdefault(name, []).append(rate)
    plain.append(steps_an_hour(torchrun, 30))
    print(f"torchrun, undisturbed: {plain[0]:.0f} and {plain[1]:.0f}")
    for title, runs in rates.items():
        shares = {n: [100 * rate / statistics.mean(plain) for rate in runs[n]] for n in runs}
        results.record(f"DPO steps, of undisturbed torchrun's: {title}", "%", shares)


if __name__ == "__main__":
    main()
