"""New steps an hour of the DPO trainer through faults, as a share of plain torchrun's without any.

The tiny model has 2 ranks, seed 0 and 12 pairs a step, and each step also sleeps for 0.2 s. A
shared host's speed drifts by a tenth within minutes, so the base and the job take short turns.
"""

import argparse
import contextlib
import json
import os
import random
import signal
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
# The number of turns in a run, and the seconds of each. A turn has one fault.
SCHEDULES = {NO_FAULTS: (10, 3), KILLS: (4, 15), MIX: (3, 30)}
BASE_S = 3
_DICE = random.Random(0)

Fault = Callable[[int], None]
Start = Callable[[Path], contextlib.AbstractContextManager[Fault]]


def command(folder: Path, *more: object) -> list[object]:
    return [JOB, *dpo_runs.flags(folder / "run", "--max_iters", 10**5, *more)[2:]]


def saving_command(folder: Path) -> list[object]:
    """Without an agent there are no snapshots, and a checkpoint at each step loses the least."""
    return command(folder, "--step_save_iters", 1)


def one_node(peer: peers.Peer, job: Callable[[Path], list[object]] = command) -> Start:
    @contextlib.contextmanager
    def start(folder: Path) -> Iterator[Fault]:
        def kill(number: int) -> None:
            peers.tree(launcher)[int((folder / f"pid{number % 2}").read_text())].kill()

        argv = [*peer.argv, "--nproc-per-node=2", "--max-restarts=99", *job(folder)]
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


class Trainer:
    """It steps only in its turn."""

    def __init__(self, folder: Path, fault: Fault) -> None:
        self._hold, self._metrics = folder / "hold", folder / "run" / "metrics.jsonl"
        self._fault = fault
        self._next_step()
        time.sleep(SETTLE_S)
        self._hold.touch()

    def turn(self, seconds: float, fault: int | None = None) -> tuple[int, float]:
        """Returns the new steps and their time. It opens and closes as a step ends."""
        self._hold.unlink()
        first, began = self._next_step()
        if fault is not None:
            time.sleep(seconds / 10 + _DICE.random() / 4)  # to land anywhere within a step
            self._fault(fault)
        time.sleep(max(0, began + seconds - time.monotonic()))
        last, ended = self._next_step()
        self._hold.touch()
        return last - first, ended - began

    def _reached(self) -> int:
        """From the last line alone, since reading takes the CPU from the step that is timed."""
        with contextlib.suppress(OSError, IndexError), self._metrics.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
            return json.loads(file.read().split(b"\n")[-2])["step"]
        return 0

    def _next_step(self) -> tuple[int, float]:
        """The file's time says when it ended, however late this looks."""
        last = self._reached()
        step = wait_until(lambda: (step := self._reached()) > last and step, "a step")
        age_s = time.time() - self._metrics.stat().st_mtime
        return step, time.monotonic() - age_s


@contextlib.contextmanager
def started(start: Start) -> Iterator[Trainer]:
    with tempfile.TemporaryDirectory() as path, start(folder := Path(path)) as fault:
        yield Trainer(folder, fault)


def share(start: Start, title: str, base: Trainer) -> float:
    """In percent."""
    turns, seconds = SCHEDULES[title]
    with started(start) as trainer:
        own, plain = [], [base.turn(BASE_S)]
        for number in range(turns):
            own.append(trainer.turn(seconds, None if title == NO_FAULTS else number))
            plain.append(base.turn(BASE_S))
    return 100 * rate(own) / rate(plain)


def rate(turns: list[tuple[int, float]]) -> float:
    steps, seconds = map(sum, zip(*turns, strict=True))
    return steps / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="of elasticd. Each peer runs once")
    parser.add_argument("--only", default="", help="the peers whose name has one of these, as a,b")
    args = parser.parse_args()
    launchers = peers.installed(args.only)
    ours = one_node(launchers.pop("elasticd"))
    own_round = [("elasticd", ours, NO_FAULTS), ("elasticd", ours, KILLS)]
    own_round += [("elasticd", two_nodes_and_a_spare, MIX)]
    theirs = [(name, one_node(peer, saving_command), KILLS) for name, peer in launchers.items()]

    shares: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with started(one_node(peers.PLAIN_TORCHRUN)) as base:
        for name, start, title in own_round * args.rounds + theirs:
            shares[title][name].append(share(start, title, base))
            print(f"{name}, {title}: {shares[title][name][-1]:.1f}%", flush=True)
    for title, runs in shares.items():
        results.record(f"DPO steps, of undisturbed torchrun's: {title}", "%", runs)


if __name__ == "__main__":
    main()
