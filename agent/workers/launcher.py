"""Gets a generation ready on this node, and starts its workers unless it is called off first."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from elasticd.agent import net
from elasticd.agent.aio import run_in_thread, unix_time
from elasticd.agent.core import actions, events
from elasticd.agent.process.environment import nccl_variables
from elasticd.agent.spec import RankInfo
from elasticd.agent.workers import arguments
from elasticd.agent.workers.tcp_store import TCPStoreHost
from elasticd.agent.workers.worker import WorkerContext
from elasticd.agent.workers.worker_group import WorkerGroup

_LOG_DIRS_TIMEOUT_S = 2.0
_CODE_CHECK_INTERVAL_S = 1.0
_MAX_NAMED_FILES = 20


class WorkerLauncher:
    def __init__(
        self,
        services: WorkerContext,
        crew: WorkerGroup,
        stores: TCPStoreHost,
        host: str,
        on_end: Callable[[asyncio.Task[None]], None],
        on_note: Callable[[actions.LogEvent], None],
    ) -> None:
        self._context = services
        self._worker_group = crew
        self._store_host = stores
        self._host = host
        self._on_launch_done = on_end
        self._on_log_event = on_note
        self._code_changes = services.fork_server.code_changes
        self._code_watch_task: asyncio.Task[None] | None = None
        self._has_started = False  # and has not been told to stop since
        self._launch_task: asyncio.Task[None] | None = None
        self._preparing_task: asyncio.Task[None] | None = None  # that, until the workers start
        self._is_cancelled = False

    def prepare(self, generation: int) -> None:
        self._stop_code_watch()
        if self._worker_group.live_workers:
            self._code_watch_task = asyncio.create_task(self._watch_reused_workers(generation))
        else:
            self._open_store_port(generation)

    def start(self, order: actions.StartWorkers, has_gpus: bool) -> None:
        spec = self._context.spec
        where = (order.node_count * spec.local_world_size, order.node_rank, order.node_count)
        places = [
            RankInfo(order.generation, order.restarts, rank, local, *where)
            for local, rank in enumerate(spec.rendezvous.settings.ranks_of_node(order.node_rank))
        ]
        self._is_cancelled, self._has_started = False, True
        self._stop_code_watch()
        self._worker_group.reuse_workers(places, order.kept_local_ranks)
        fresh = [place for place in places if place.local_rank not in order.kept_local_ranks]
        self._launch_task = self._preparing_task = asyncio.create_task(
            self._start(order, places, has_gpus)
        )
        self._launch_task.add_done_callback(lambda launch: self._finish_launch(launch, fresh))

    def cancel(self) -> None:
        if self._has_started:
            self._has_started = False
            self._code_changes.invalidate()
            self._code_changes.start_check()
        if self._preparing_task:
            self._is_cancelled = True  # `wait_for` can swallow a cancellation
            self._preparing_task.cancel()

    def _open_store_port(self, generation: int) -> None:
        try:
            port = self._store_host.open_port(self._host, self._context.spec.master_port)
            self._context.emit(events.StorePortOpened(generation, port))
        except OSError as error:
            self._context.emit(events.LaunchFailed(str(error)))

    async def _watch_reused_workers(self, generation: int) -> None:
        """Has kept workers replaced if their code changes before the next generation starts."""
        await self._report_outdated_workers()
        self._open_store_port(generation)
        while self._worker_group.live_workers:
            await asyncio.sleep(_CODE_CHECK_INTERVAL_S)
            await self._report_outdated_workers()

    async def _report_outdated_workers(self) -> None:
        await self._code_changes.check()
        for worker in self._worker_group.live_workers if self._code_changes.changed_files else ():
            reason = f"{self._code_changes.changed_files[0]} has changed"
            self._context.emit(events.WorkerNotReusable(worker.rank_info.rank, reason))

    def _stop_code_watch(self) -> None:
        if self._code_watch_task:
            self._code_watch_task.cancel()

    async def _handle_code_changes(self, generation: int) -> str | None:
        """Returns why the workers have to start cold, if that is because of their code."""
        if not await self._code_changes.check():
            return "the job's files could not be checked for changes"
        paths, files = self._code_changes.changed_paths, self._code_changes.changed_files
        self._code_changes.clear_changes()
        if files:
            details = {"files": files[:_MAX_NAMED_FILES], "count": len(files)}
            self._on_log_event(actions.LogEvent(unix_time(), "code_changed", generation, details))
        if not paths:
            return None
        self._context.fork_server.reset(reason := f"{paths[0]} has changed")
        return reason

    async def _start(
        self, order: actions.StartWorkers, places: list[RankInfo], has_gpus: bool
    ) -> None:
        spec, logs, template = self._context.spec, self._context.logs, self._context.fork_server

        def make_folders() -> Path | None:
            logs.create_dirs(places)
            return logs.create_pipe_dir(places[0]) if has_gpus else None

        pipes = None
        with contextlib.suppress(TimeoutError):  # training matters more than its logs
            pipes = await run_in_thread(make_folders, _LOG_DIRS_TIMEOUT_S, "making log folders")
        if order.node_rank == 0:
            await self._store_host.serve_workers()
        needs_none = len(order.kept_local_ranks) == len(places)
        why_cold = await self._handle_code_changes(order.generation) or order.cold_reason
        fork = None if why_cold or needs_none else await template.get_launcher(for_workers=True)
        why_cold = why_cold or template.cold_reason or "the template is busy"
        self._context.emit(events.WorkersLaunched(None if fork or needs_none else why_cold))
        if self._is_cancelled:
            return
        self._preparing_task = None  # from here on, the workers report for themselves
        host, port = net.split_address(order.store_address)
        host = self._host if spec.rendezvous.is_standalone else host
        nccl = nccl_variables(spec.env, pipes) if has_gpus else {}
        args = arguments.generation_args(spec, order.external_checkpoint)
        await self._worker_group.start(order.run_id, args, places, (host, port), fork, nccl)

    def _finish_launch(self, launch: asyncio.Task[None], places: list[RankInfo]) -> None:
        never_started = launch is self._preparing_task
        if never_started:
            self._preparing_task = None
        self._on_launch_done(launch)
        if never_started:
            for place in places:
                self._context.emit(events.WorkerReaped(place.rank))
