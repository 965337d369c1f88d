"""This node's workers: starts new ones, reassigns those that are reused, and signals them."""

import asyncio
import contextlib
import signal
from collections.abc import Collection

from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.model import replace
from elasticd.agent.process import environment, nccl_defaults
from elasticd.agent.process.process import ReaperLauncher
from elasticd.agent.runtime.ipc import worker_messages
from elasticd.agent.spec import RankInfo, WorkerStoreServer
from elasticd.agent.workers import arguments
from elasticd.agent.workers.worker import LOG_FLUSH_TIMEOUT_S, Worker, WorkerContext


class WorkerGroup:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self.workers: list[Worker] = []

    @property
    def live_workers(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.pid and not worker.exit_info]

    def reuse_workers(self, rank_infos: list[RankInfo], local_ranks: Collection[int]) -> None:
        """Moves these local ranks' processes into the new generation, and drops the others."""
        self.workers = [
            worker for worker in self.workers if worker.rank_info.local_rank in local_ranks
        ]
        for worker in self.workers:
            worker.rank_info = rank_infos[worker.rank_info.local_rank]
            worker.on_start(worker.pid or 0)

    async def start(
        self,
        run_id: str,
        args: list[str],
        resume_variables: dict[str, str],
        rank_infos: list[RankInfo],
        store_address: tuple[str, int],
        fork: ReaperLauncher | None,
        detects_stragglers: bool,
    ) -> None:
        """Gives each rank a process, reused or new.

        Every new worker is eventually reported as reaped, even if this raises.
        """
        spec = self._context.spec
        logs = self._context.logs
        reused = {worker.rank_info.local_rank: worker for worker in self.workers}
        can_have_peers = spec.local_world_size * spec.rendezvous.settings.max_nodes > 1
        starts = []
        for info, routes in zip(rank_infos, logs.worker_routes(rank_infos), strict=True):
            variables = environment.rank_variables(spec, info, store_address, logs.error_file(info))
            variables |= resume_variables
            dump_prefix = logs.rank_dir(info).with_name("nccl-trace-")  # torch appends the rank
            variables |= nccl_defaults.dump_defaults(spec.env, str(dump_prefix))
            if spec.entrypoint.store_server is WorkerStoreServer.RANK_0:
                variables["TORCHELASTIC_USE_AGENT_STORE"] = "False"
            assignment = worker_messages.RankAssignment(
                run_id,
                info.generation,
                variables,
                measure_busy_share=detects_stragglers and can_have_peers,
            )
            if info.local_rank in reused:
                reused[info.local_rank].reassign(assignment, routes)
                continue
            worker = Worker(self._context, info, assignment)
            self.workers.append(worker)
            routes = [replace(route, scan=worker.scan_output) for route in routes]
            worker_args = arguments.worker_args(args, info.local_rank, variables)
            argv = environment.worker_argv(spec.entrypoint, worker_args)
            env = environment.job_variables(spec) | variables
            starts.append(worker.start(argv, env, routes, fork))
        await asyncio.gather(*starts)

    def signal_workers(self, number: int, kept_ranks: Collection[int] = ()) -> None:
        """Signals all workers except `kept_ranks`, whose restartable functions are interrupted."""
        for worker in self.workers:
            if worker.rank_info.rank in kept_ranks:
                worker.interrupt()
            else:
                worker.signal_tree(number)

    async def close(self) -> None:
        """Kills the workers, and waits for the output of those that have already exited."""
        self.signal_workers(signal.SIGKILL)
        for worker in self.workers:
            if worker.gone.is_set():
                with contextlib.suppress(TimeoutError):
                    await run_in_thread(
                        worker.wait_for_logs, LOG_FLUSH_TIMEOUT_S, "writing the logs"
                    )
