"""Measures what a job of many nodes costs its leader.

The leader is a real `elasticd run`, with its journal, job file and control socket. It is
quarantined, so that it runs no workers. The other nodes are in `stand_in_nodes.py`.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import psutil

from benchmarks import stand_in_nodes
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.rendezvous import descriptions
from elasticd.agent.spec import RendezvousSpec
from tests.harness import Agent, Launcher, free_port, wait_until

SECRET = b"the secret of this benchmark"
MIN_JOIN_BATCH = 128


class Followers:
    def __init__(self, process_count: int) -> None:
        self._pipes, self._processes = [], []
        self.received_bytes = Counter()  # by the index of the cluster state, or None for the rest
        for _ in range(process_count):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.Process(target=stand_in_nodes.serve, args=[theirs])
            process.start()
            self._pipes.append(ours)
            self._processes.append(process)

    def ask(
        self,
        start: Sequence[RendezvousSpec] = (),
        lose: Collection[str] = (),
        snapshots: bool = False,
    ) -> Counter:
        """Starts and ends nodes. Counts the nodes that have each view of the job."""
        for number, pipe in enumerate(self._pipes):
            pipe.send((start[number :: len(self._pipes)], lose, snapshots))
        views, received_bytes = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
        self.received_bytes = sum(received_bytes, self.received_bytes)
        return sum(views, Counter())

    def wait_for(self, generation: int, incident_count: int) -> int:
        """Waits until all nodes run the generation and have its incidents. Returns the term."""

        def common_view() -> stand_in_nodes.NodeView | None:
            view, *others = self.ask()
            return (
                view if view and view[:2] == (generation, incident_count) and not others else None
            )

        return wait_until(common_view, f"generation {generation}").term

    def close(self) -> None:
        for process in self._processes:
            process.kill()


def cpu_s(agent: Agent) -> float:
    times = psutil.Process(agent.process.pid).cpu_times()
    return times.user + times.system


def core_share(agent: Agent, seconds: float) -> float:
    began, before = time.monotonic(), cpu_s(agent)
    time.sleep(seconds)
    return (cpu_s(agent) - before) / (time.monotonic() - began)


def report(name: str, value: float) -> None:
    print(f"  {name:<44}{value:10.3f}", flush=True)


def measure(size: int, args: argparse.Namespace, launcher: Launcher, followers: Followers) -> None:
    port, secret_file = free_port(), launcher.folder / "secret"
    secret_file.write_bytes(SECRET)
    secret_file.chmod(0o600)
    losses = (1, min(64, size // 16))
    nnodes = (size - sum(losses), size)
    leader = launcher.start(
        *("--nnodes", "{}:{}".format(*nnodes), "--node-name", "leader", "--cold"),
        *("--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-id", "large"),
        *("--local-addr", "127.0.0.1", "--rdzv-conf", "last_call_timeout=600,join_timeout=3600"),
        *("--secret-file", secret_file, "--max-restarts", 9, "--node-timeout", args.node_timeout),
        launcher.script("signal.pause()"),
        workers=stand_in_nodes.RANKS,
    )
    leader.status(lambda status: status["job"]["leader"])
    leader.ctl("quarantine", "leader")
    settings = JobSettings(nnodes, (), stand_in_nodes.RANKS, 9, args.node_timeout, "c10d")
    common = {"endpoints": (("127.0.0.1", port),), "local_addr": "127.0.0.1", "secret": SECRET}
    names = [f"gpu-node-{number:04d}" for number in range(size)]
    specs = [
        RendezvousSpec("large", name, settings, join_timeout_s=3600, **common) for name in names
    ]
    batch = max(MIN_JOIN_BATCH, size // 8)
    for first in range(0, size, batch):
        followers.ask(specs[first : first + batch])
        wait_until(lambda: None not in followers.ask(), "the nodes to join")
    first_term = followers.wait_for(generation=1, incident_count=0)
    time.sleep(3)

    report("idle: % of a core", 100 * core_share(leader, args.seconds))
    followers.ask(snapshots=True)
    leader.status(lambda status: time.sleep(1) or status["checkpoint"]["replica_step"])
    report("with snapshots: % of a core", 100 * core_share(leader, args.seconds))
    report("status s", statistics.median(time_status(leader, size) for _ in range(5)))

    lost_count = 0
    for generation, count in enumerate(losses, 2):
        followers.ask()
        followers.received_bytes.clear()
        before = cpu_s(leader)
        followers.ask(lose=names[lost_count : lost_count + count])
        lost_count += count
        term = followers.wait_for(generation, lost_count)
        report(f"lose {count}: CPU s", cpu_s(leader) - before)
        per_node = {key: n / (size - lost_count) for key, n in followers.received_bytes.items()}
        report(f"lose {count}: bytes a node in all", sum(per_node.values()))
        del per_node[None]
        report(f"lose {count}: bytes a node, largest commit", max(per_node.values()))
        time.sleep(3)
    report("elections", term - first_term)


def time_status(leader: Agent, size: int) -> float:
    time.sleep(1 + descriptions._REUSE_TABLE_S * size)  # so that no answer is reused
    began = time.monotonic()
    output = leader.ctl("status", "--json")
    took_s = time.monotonic() - began
    assert sum(bool(node["workers"]) for node in json.loads(output)["nodes"]) == size
    return took_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--seconds", type=float, default=30, help="how long to measure when idle")
    parser.add_argument("--node-timeout", type=float, default=5.0)
    parser.add_argument("--processes", type=int, default=1, help="for the followers")
    args = parser.parse_args()
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    for size in args.sizes:
        print(f"{size} nodes", flush=True)
        followers = Followers(args.processes)
        try:
            with tempfile.TemporaryDirectory() as folder, Launcher(Path(folder)) as launcher:
                measure(size, args, launcher, followers)
        finally:
            followers.close()


if __name__ == "__main__":
    main()
