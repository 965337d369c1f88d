"""Seconds from `kill -9` of a worker to the next step, with the launch time and the memory.

Each installed launcher runs the same unmodified DDP script on 2 ranks. The clock stops when every
rank has finished a step in a new process.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import peers, results
from tests.cluster import send

JOB = Path(__file__).with_name("ddp_job.py")
RANKS = 2
PATIENCE_S = 60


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
        time.sleep(0.2)
    raise TimeoutError(f"no step within {patience_s} s")


def tree(root: psutil.Process) -> dict[int, psutil.Process]:
    """By the pid that each knows itself by, which differs in a pid namespace."""
    found = {}
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            found[int(status.partition("NSpid:")[2].partition("\n")[0].split()[-1])] = process
    return found


def end(root: psutil.Popen) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        send(tree(root).values(), signal.SIGKILL)
    root.wait()


def measure(peer: peers.Peer, imports: list[str], kills: int, pause_s: float) -> Iterator[tuple]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        (log := Path(folder, "steps")).touch()
        flags = [f"--nproc-per-node={RANKS}", f"--max-restarts={kills}"]
        began = time.monotonic()
        launcher = psutil.Popen(
            list(map(str, [*peer.argv, *flags, JOB, log, *imports])),
            env={**os.environ, **peer.env, "XDG_STATE_HOME": folder, "TMPDIR": folder},
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        stack.callback(end, launcher)
        workers = first_steps(log, RANKS, old=set())
        yield "launch", max(workers.values()) - began
        old = set(workers)
        for kill in range(kills):
            time.sleep(pause_s if kill else 2 * pause_s)
            processes = tree(launcher)
            if not kill:
                others = [process for pid, process in processes.items() if pid not in workers]
                template = [p for p in others if "boot.py " + str(JOB) in " ".join(p.cmdline())]
                for name, group in (("memory", {*others} - {*template}), ("template", template)):
                    yield name, sum(process.memory_full_info().pss for process in group) / 2**20
            killed_at = time.monotonic()
            processes[sorted(workers)[kill % RANKS]].kill()
            workers = first_steps(log, RANKS, old)
            old |= set(workers)
            yield "later" if kill else "first", max(workers.values()) - killed_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=4, help="in each launch")
    parser.add_argument("--launches", type=int, default=1)
    parser.add_argument("--only", default="", help="launchers whose name has one of these, as a,b")
    args = parser.parse_args()
    chosen = {n: p for n, p in peers.installed().items() if any(map(n.count, args.only.split(",")))}
    for imports, pause_s in (([], 3), (["transformers.models.llama.modeling_llama"], 4)):
        found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        tuned = [(name, peer) for name, peer in chosen.items() if f"{name}, tuned" not in chosen]
        for name, peer in tuned if imports else [*chosen.items()] * args.launches:
            try:
                for what, value in measure(peer, imports, args.kills - len(imports), pause_s):
                    found[what][name].append(value)
            except TimeoutError as error:
                print(f"{name}: {error}")
        if imports:
            every = {name: found["first"][name] + found["later"][name] for name in found["first"]}
            results.record("Kill to next step, importing transformers", "s", every)
            return
        results.record("Kill to next step", "s", found["later"])
        results.record("The same, at a job's first restart", "s", found["first"])
        results.record("Launch to first step", "s", found["launch"])
        template = {"elasticd's template": found["template"]["elasticd"]}
        results.record("Memory without the workers (PSS)", "MiB", found["memory"] | template)


if __name__ == "__main__":
    main()
