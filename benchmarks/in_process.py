"""Seconds from `kill -9` of one of 3 ranks to the next step, where the survivors keep their
processes: `restartable` beside NVIDIA's wrapper and torchft.

Those two go on with 2 ranks, and so need a new job for each kill. Ours brings the third back.
"""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import results
from benchmarks.peers import BIN, NVIDIA, TORCHFT, launched
from tests.harness import free_port, wait_until

JOB = Path(__file__).with_name("in_process_job.py")
RANKS, KILLS, BETWEEN_S, PATIENCE_S = 3, 5, 3.0, 20
_TUNED_LIGHTHOUSE = ["--heartbeat_timeout_ms=50", "--quorum_tick_ms=10", "--join_timeout_ms=1000"]

Launch = tuple[list[object], dict[str, str]]


def calls(log: Path) -> dict[tuple[int, str], tuple[float, int]]:
    """By pid and call of the function: its first step's time, and its rank."""
    lines = [line.split() for line in log.read_text().split("\n")[:-1]]
    return {(int(pid), call): (float(at), int(rank)) for at, rank, pid, call in reversed(lines)}


def launches(wrapper: str, job: list[object]) -> Iterator[Launch]:
    """The peers' ranks are started by hand, since a launcher would end the survivors."""
    if wrapper in ("elasticd", "none"):
        yield [BIN / "elasticd", "run", f"--nproc-per-node={RANKS}", "--max-restarts=9", *job], {}
        return
    port, python = free_port(), (NVIDIA if "nvidia" in wrapper else TORCHFT) / "python"
    if "torchft" in wrapper:
        flags = [f"--bind=127.0.0.1:{port}", f"--min_replicas={RANKS - 1}"]
        yield (
            [TORCHFT / "torchft_lighthouse", *flags, *_TUNED_LIGHTHOUSE * ("tuned" in wrapper)],
            {},
        )
    env = {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    for rank in map(str, range(RANKS)):
        yield [python, *job], env | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def running(wrapper: str, set_up_s: float) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        (log := Path(folder, "steps")).touch()
        for argv, env in launches(wrapper, [JOB, log, wrapper, set_up_s]):
            stack.enter_context(launched(argv, env, log.parent))
        wait_until(lambda: len({pid for pid, _ in calls(log)}) == RANKS, "the first step")
        if wrapper in ("elasticd", "none"):
            time.sleep(BETWEEN_S)  # for the fork server
        yield log


def kill(log: Path, then: int) -> float:
    time.sleep(BETWEEN_S)
    old = calls(log)
    pid = max((at, pid) for (pid, _), (at, rank) in old.items() if rank == RANKS - 1)[1]
    killed_at, firsts = time.monotonic(), {}
    os.kill(pid, signal.SIGKILL)
    while len(firsts) < then:
        time.sleep(0.5)  # polling takes CPU time from the job
        if time.monotonic() > killed_at + PATIENCE_S:
            raise TimeoutError(f"no step within {PATIENCE_S} s")
        new = [(at, key[0]) for key, (at, _) in calls(log).items() if key not in old]
        firsts = {pid: at for at, pid in sorted(new, reverse=True)}
    return max(firsts.values()) - killed_at


def main() -> None:
    times: dict[str, list[float]] = {}
    with running("elasticd", 0) as log:
        times["elasticd"] = [kill(log, RANKS) for _ in range(KILLS)]
    installed = [n for n, folder in (("nvidia", NVIDIA), ("torchft", TORCHFT)) if folder.exists()]
    for peer in installed:
        for name in [f"{peer}, tuned"] * KILLS + [peer] * 2:
            with running(name, 0) as log:
                try:
                    times.setdefault(name, []).append(kill(log, RANKS - 1))
                except TimeoutError as error:
                    print(f"{name}: {error}")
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
