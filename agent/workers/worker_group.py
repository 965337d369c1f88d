"""This node's workers: starts a generation's, keeps those that may stay, and signals them."""

import asyncio
import contextlib
import signal
from collections.abc import Collection

from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.model import replace
from elasticd.agent.process import environment
from elasticd.agent.process.process import ReaperLauncher
from elasticd.agent.runtime.ipc import worker_messages
from elasticd.agent.spec import RankInfo
from elasticd.agent.workers import arguments
from elasticd.agent.workers.worker import LOG_FLUSH_TIMEOUT_S, Worker, WorkerContext


class WorkerGroup:
    def __init__(self, services: WorkerContext) -> None:
        self._context = services
        self.workers: list[Worker] = []

    @property
    def live_workers(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.pid and not worker.exit_info]

    def reuse_workers(self, places: list[RankInfo], local_ranks: Collection[int]) -> None:
        """From now on, what becomes of those processes happens in the new generation."""
        self.workers = [
            worker for worker in self.workers if worker.rank_info.local_rank in local_ranks
        ]
        for worker in self.workers:
            worker.rank_info = places[worker.rank_info.local_rank]
            worker.on_start(worker.pid or 0)

    async def start(
        self,
        run: str,
        args: list[str],
        places: list[RankInfo],
        store: tuple[str, int],
        fork: ReaperLauncher | None,
        nccl: dict[str, str],
    ) -> None:
        """Every worker is reported gone in the end, even if this raises."""
        spec, logs = self._context.spec, self._context.logs
        kept, starts = {worker.rank_info.local_rank: worker for worker in self.workers}, []
        health = spec.rendezvous.health
        can_have_peers = spec.local_world_size * spec.rendezvous.settings.max_nodes > 1
        paces = bool(health and health.stragglers != "off") and can_have_peers
        for place, routes in zip(places, logs.worker_routes(places), strict=True):
            variables = (
                environment.rank_variables(spec, place, store, logs.error_file(place)) | nccl
            )
            assignment = worker_messages.RankAssignment(run, place.generation, variables, paces)
            if place.local_rank in kept:
                kept[place.local_rank].reassign(assignment, routes)
                continue
            self.workers.append(worker := Worker(self._context, place, assignment))
            routes = [replace(route, scan=worker.scan_output) for route in routes]
            argv = environment.worker_argv(
                spec.entrypoint, arguments.worker_args(args, place.local_rank, variables)
            )
            env = environment.job_variables(spec) | variables
            starts.append(worker.start(argv, env, routes, fork))
        await asyncio.gather(*starts)

    def signal_workers(self, number: int, kept_ranks: Collection[int] = ()) -> None:
        for worker in self.workers:
            if worker.rank_info.rank in kept_ranks:
                worker.interrupt()
            else:
                worker.signal_tree(number)

    async def close(self) -> None:
        """Waits for the last of the workers' output."""
        self.signal_workers(signal.SIGKILL)
        for worker in self.workers:
            if worker.gone.is_set():
                with contextlib.suppress(TimeoutError):
                    await run_in_thread(
                        worker.wait_for_logs, LOG_FLUSH_TIMEOUT_S, "writing the logs"
                    )
