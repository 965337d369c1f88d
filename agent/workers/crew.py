"""This node's workers: starts a generation's, keeps those that may stay, and signals them."""

import asyncio
import contextlib
import signal
from collections.abc import Collection
from dataclasses import replace

from elasticd.agent.guest import wire
from elasticd.agent.offload import in_thread
from elasticd.agent.workers import arguments, environment
from elasticd.agent.workers.environment import Place
from elasticd.agent.workers.process import Launcher
from elasticd.agent.workers.worker import FLUSH_S, Services, Worker


class Crew:
    def __init__(self, services: Services) -> None:
        self._services = services
        self.workers: list[Worker] = []

    @property
    def live(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.pid and not worker.exit]

    def carry_over(self, places: list[Place], local_ranks: Collection[int]) -> None:
        """From now on, what becomes of those processes happens in the new generation."""
        self.workers = [worker for worker in self.workers if worker.place.local_rank in local_ranks]
        for worker in self.workers:
            worker.place = places[worker.place.local_rank]
            worker.on_start(worker.pid or 0)

    async def start(
        self,
        run: str,
        args: list[str],
        places: list[Place],
        store: tuple[str, int],
        fork: Launcher | None,
        nccl: dict[str, str],
    ) -> None:
        """Every worker is reported gone in the end, even if this raises."""
        spec, logs = self._services.spec, self._services.logs
        kept, starts = {worker.place.local_rank: worker for worker in self.workers}, []
        health = spec.cluster.health
        can_have_peers = spec.workers * spec.cluster.settings.max_nodes > 1
        paces = bool(health and health.stragglers != "off") and can_have_peers
        for place, routes in zip(places, logs.worker_routes(places), strict=True):
            variables = (
                environment.rank_variables(spec, place, store, logs.error_file(place)) | nccl
            )
            assignment = wire.Assign(run, place.generation, variables, paces)
            if place.local_rank in kept:
                kept[place.local_rank].reassign(assignment, routes)
                continue
            self.workers.append(worker := Worker(self._services, place, assignment))
            routes = [replace(route, scan=worker.scan) for route in routes]
            argv = environment.argv(
                spec.command, arguments.of_worker(args, place.local_rank, variables)
            )
            env = environment.job_variables(spec) | variables
            starts.append(worker.start(argv, env, routes, fork))
        await asyncio.gather(*starts)

    def signal(self, number: int, kept_ranks: Collection[int] = ()) -> None:
        for worker in self.workers:
            if worker.place.rank in kept_ranks:
                worker.unwind()
            else:
                worker.signal(number)

    async def close(self) -> None:
        """Waits for the last of the workers' output."""
        self.signal(signal.SIGKILL)
        for worker in self.workers:
            if worker.gone.is_set():
                with contextlib.suppress(TimeoutError):
                    await in_thread(worker.wait_for_logs, FLUSH_S, "writing the logs")
