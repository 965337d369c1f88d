"""New steps an hour of the DPO trainer through faults, as a share of plain torchrun's without any.

The tiny model has 2 ranks, seed 0 and 12 pairs a step, and each step also sleeps for 0.2 s. Steps
that only compute differ by a tenth between two runs on a shared host. The base is measured before
and after each round.
"""

import argparse
import contextlib
import functools
import os
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import peers, results
from tests import dpo_runs
from tests.cluster import Job, c10d
from tests.harness import Launcher, wait_until

JOB = Path(__file__).with_name("dpo_job.py")
SETTLE_S = 6  # from the first step, for what a launcher prepares in the background
NO_FAULTS, KILLS = "no faults", "a worker killed every 15 s"
MIX = "a kill, a stopped rank or a lost node every 30 s"
# The number of faults in a run, and the seconds for each.
SCHEDULES = {NO_FAULTS: (0, 20), KILLS: (4, 15), MIX: (3, 30)}

Fault = Callable[[int], None]
Start = Callable[[Path], contextlib.AbstractContextManager[Fault]]


def command(folder: Path, *more: object) -> list[object]:
    return [JOB, *dpo_runs.flags(folder / "run", "--max_iters", 10**5, *more)[2:]]


def one_node(peer: peers.Peer, *more: object) -> Start:
    @contextlib.contextmanager
    def start(folder: Path) -> Iterator[Fault]:
        def kill(number: int) -> None:
            peers.tree(launcher)[int((folder / f"pid{number % 2}").read_text())].kill()

        argv = [*peer.argv, "--nproc-per-node=2", "--max-restarts=99", *command(folder, *more)]
        with peers.launched(argv, peer.env, folder) as launcher:
            yield kill

    return start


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


def steps_an_hour(name: str, start: Start, title: str) -> float:
    faults, every_s = SCHEDULES[title]
    with tempfile.TemporaryDirectory() as path, start(folder := Path(path)) as fault:

        def reached() -> int:
            return max((line["step"] for line in dpo_runs.metrics(folder / "run")), default=0)

        def next_step() -> tuple[int, float]:
            """The window opens and closes as a step ends, so that none is counted in part."""
            last = reached()
            return wait_until(lambda: (step := reached()) > last and (step, time.monotonic()))

        next_step()
        time.sleep(SETTLE_S)
        first, began = next_step()
        for number in range(faults):
            time.sleep(max(0, began + (number + 0.1) * every_s - time.monotonic()))
            fault(number)
        time.sleep(max(0, began + max(1, faults) * every_s - time.monotonic()))
        last, ended = next_step()
    rate = (last - first) * 3600 / (ended - began)
    print(f"{name}, {title}: {rate:.0f} steps an hour", flush=True)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of elasticd. Each peer runs once")
    parser.add_argument("--only", default="", help="the peers whose name has one of these, as a,b")
    args = parser.parse_args()
    launchers = peers.installed(args.only)
    ours = one_node(launchers.pop("elasticd"))
    own_round = [("elasticd", ours, NO_FAULTS), ("elasticd", ours, KILLS)]
    own_round += [("elasticd", two_nodes_and_a_spare, MIX)]
    # Without an agent there are no snapshots, and a checkpoint at each step loses the least.
    theirs = [(n, one_node(p, "--step_save_iters", 1), KILLS) for n, p in launchers.items()]

    base = functools.partial(steps_an_hour, "base", one_node(peers.PLAIN_TORCHRUN), NO_FAULTS)
    shares: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    before = base()
    for cases in filter(None, [*[own_round] * args.rounds, theirs]):
        rates, after = [steps_an_hour(*case) for case in cases], base()
        for (name, _, title), rate in zip(cases, rates, strict=True):
            shares[title][name].append(100 * rate / statistics.mean([before, after]))
        before = after
    for title, runs in shares.items():
        results.record(f"DPO steps, of undisturbed torchrun's: {title}", "%", runs)


if __name__ == "__main__":
    main()
