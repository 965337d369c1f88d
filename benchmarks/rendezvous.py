"""Measures the time to re-form a group of rendezvous clients without workers, against torch.

All the clients of a group share one process. For elasticd, a round lasts from one client's report
of a failed worker until all clients have their new ranks. For torch, it lasts from the clients'
calls of `next_rendezvous` until all have returned, so it excludes the time to detect the failure.
"""

import argparse
import asyncio
import resource
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

from elasticd.agent import net
from elasticd.agent.aio import unix_time
from elasticd.agent.core import actions, events
from elasticd.agent.core.model import cluster_state
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.rendezvous.client import RendezvousClient, create_identity
from elasticd.agent.runtime.ipc.worker_messages import CollectiveProgress
from elasticd.agent.spec import RendezvousSpec
from elasticd.agent.workers.tcp_store_server import start_tcp_store
from tests.cluster import Etcd
from tests.simulation.checker import Checker
from tests.simulation.world import World

TIMEOUT_S = 300
Round = tuple[float, int, int]  # seconds, backend operations, messages


class Member:
    """A node whose one worker starts and stops in no time."""

    def __init__(self, spec: RendezvousSpec, started: asyncio.Queue[int]) -> None:
        self.client = RendezvousClient(
            spec, create_identity(spec), cluster_state.PersistentState(), self._act
        )
        self._started = started
        self._rank = 0

    def end_worker(self) -> None:
        self.client.emit(events.WorkerExited(self._rank, unix_time(), 1))
        self.client.emit(events.WorkerReaped(self._rank))

    def _act(self, action: actions.LocalAction) -> None:
        match action:
            case actions.OpenStorePort(generation):
                self.client.emit(events.StorePortOpened(generation, 1))
            case actions.StartWorkers(node_rank=rank):
                self._rank = rank
                self.client.emit(events.WorkerStarted(rank, 1))
                self.client.emit(events.WorkerMessage(rank, CollectiveProgress(True)))
                self._started.put_nowait(rank)
            case actions.SignalWorkers():
                self.end_worker()


async def measure_elasticd(backend: str, address: str, size: int, rounds: int) -> list[Round]:
    settings = JobSettings((size, size), max_restarts=rounds, node_timeout=30, rdzv_backend=backend)
    endpoints, started = (net.split_address(address),), asyncio.Queue[int]()
    specs = [
        RendezvousSpec(f"job{size}", f"n{n}", settings, endpoints=endpoints) for n in range(size)
    ]
    members = [Member(spec, started) for spec in specs]
    members[0].client.emit(events.EndpointHosted())
    tasks = [asyncio.create_task(member.client.run()) for member in members]

    async def formed() -> None:
        ranks = [await asyncio.wait_for(started.get(), TIMEOUT_S) for _ in members]
        assert sorted(ranks) == list(range(size))

    def totals() -> Round:
        operations = sum(member.client.watchers[0].operation_count for member in members)
        return (
            time.monotonic(),
            operations,
            sum(member.client.transport.sent_count for member in members),
        )

    await formed()
    results = []
    for _ in range(rounds):
        await asyncio.sleep(2)
        before = totals()
        members[-1].end_worker()
        await formed()
        results.append(tuple(new - old for new, old in zip(totals(), before, strict=True)))
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return results


def measure_torch(port: int, size: int, rounds: int) -> list[Round]:
    calls: Counter[str] = Counter()

    class Counted(C10dRendezvousBackend):
        def _call_store(self, operation, *args, **kwargs):
            calls[operation] += 1
            return super()._call_store(operation, *args, **kwargs)

    handlers = []
    for _ in range(size):
        store, job = TCPStore("127.0.0.1", port), f"torch{size}"
        handlers.append(
            DynamicRendezvousHandler.from_backend(
                job, store, Counted(store, job), size, size, local_addr="127.0.0.1"
            )
        )
    results = []
    with ThreadPoolExecutor(size) as pool:
        for _ in range(1 + rounds):
            began, before = time.monotonic(), calls.total()
            list(pool.map(DynamicRendezvousHandler.next_rendezvous, handlers, timeout=TIMEOUT_S))
            results.append((time.monotonic() - began, calls.total() - before, 0))
    for handler in handlers:
        handler.shutdown()
    return results[1:]


def simulated(backend: str, size: int) -> dict[str, int]:
    settings = JobSettings((size - 1, size), rdzv_backend=backend)
    world = World(0, settings, Checker(), external=backend == "etcd")
    machines = [world.add(f"n{number}") for number in range(size)]
    world.endpoints = machines[:1] if backend == "c10d" else []
    machines[0].start()
    world.run(1.5)
    for machine in machines[1:]:
        machine.start()
    assert world.run(60, world.training)
    world.run(0.2)
    return world.cost_of_losing(machines[-1])


def report(name: str, size: int, rounds: list[Round]) -> None:
    seconds, operations, messages = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:<18}{size:>6}{seconds:>10.3f}{operations:>18.0f}{messages:>10.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[16, 64, 256])
    parser.add_argument("--torch-sizes", type=int, nargs="*", default=[16, 64])
    parser.add_argument("--simulated", type=int, nargs="*", default=[2048])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    listener = net.listen("127.0.0.1", 0)
    server = start_tcp_store(TCPStore, listener.getsockname()[1], listener.detach())
    print(f"{'':<18}{'nodes':>6}{'seconds':>10}{'backend calls':>18}{'messages':>10}")
    with tempfile.TemporaryDirectory() as directory, Etcd(Path(directory)) as etcd:
        for backend, address in (("c10d", f"127.0.0.1:{server.port}"), ("etcd", etcd.endpoints)):
            for size in args.sizes:
                rounds = asyncio.run(measure_elasticd(backend, address, size, args.rounds))
                report(f"elasticd, {backend}", size, rounds)
    for size in args.torch_sizes:
        report("torch, c10d", size, measure_torch(server.port, size, args.rounds))
    for size in args.simulated:
        for backend in ("c10d", "etcd"):
            cost = simulated(backend, size)
            print(
                f"{'simulated, ' + backend:<18}{size:>6}{cost['backend']:>28}{cost['messages']:>10}"
            )


if __name__ == "__main__":
    main()
