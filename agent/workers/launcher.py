"""Prepares this node for a generation and starts its workers, unless the launch is cancelled."""

import asyncio
import contextlib
import functools
from collections.abc import Callable

from elasticd.agent import net
from elasticd.agent.aio import run_in_thread, unix_time
from elasticd.agent.core import actions, events
from elasticd.agent.core.journal_events import CodeChangedEntry
from elasticd.agent.process import environment
from elasticd.agent.process.process import ReaperLauncher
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
        context: WorkerContext,
        worker_group: WorkerGroup,
        store_host: TCPStoreHost,
        host: str,
        on_launch_done: Callable[[asyncio.Task[None]], None],
        on_log_event: Callable[[actions.LogEvent], None],
    ) -> None:
        self._context = context
        self._worker_group = worker_group
        self._store_host = store_host
        self._host = host
        self._on_launch_done = on_launch_done
        self._on_log_event = on_log_event
        self._code_changes = context.fork_server.code_changes
        self._code_watch_task: asyncio.Task[None] | None = None
        self._has_started = False  # `start` has been called, and `cancel` has not since
        self._launch_task: asyncio.Task[None] | None = None
        # The launch task, until it starts the workers.
        self._preparing_task: asyncio.Task[None] | None = None
        self._is_cancelled = False

    def set_host(self, host: str) -> None:
        """Changes the address on which later generations' stores listen."""
        self._host = host

    def prepare(self, generation: int) -> None:
        """Opens the next store's port, after checking the code of any workers that still run."""
        self._stop_code_watch()
        if self._worker_group.live_workers:
            self._code_watch_task = asyncio.create_task(self._watch_reused_workers(generation))
        else:
            self._open_store_port(generation)

    def start(self, action: actions.StartWorkers) -> None:
        spec = self._context.spec
        ranks = spec.rendezvous.settings.ranks_of_node(action.node_rank)
        rank_infos = [
            RankInfo(
                generation=action.generation,
                restarts=action.restarts,
                rank=rank,
                local_rank=local_rank,
                world_size=action.node_count * spec.local_world_size,
                node_rank=action.node_rank,
                node_count=action.node_count,
            )
            for local_rank, rank in enumerate(ranks)
        ]
        self._is_cancelled = False
        self._has_started = True
        self._stop_code_watch()
        self._worker_group.reuse_workers(rank_infos, action.kept_local_ranks)
        new_ranks = [
            info.rank for info in rank_infos if info.local_rank not in action.kept_local_ranks
        ]
        launch = asyncio.create_task(self._start(action, rank_infos))
        launch.add_done_callback(lambda _: self._finish_launch(launch, new_ranks))
        self._launch_task = self._preparing_task = launch

    def cancel(self) -> None:
        """Cancels a launch that has not started its workers yet. Every stop calls this."""
        if self._has_started:
            self._has_started = False
            # Check the code while the workers are stopping, so that the restart need not wait.
            self._code_changes.invalidate()
            self._code_changes.start_check()
        if self._preparing_task:
            self._is_cancelled = True  # `asyncio.wait_for` can swallow a cancellation
            self._preparing_task.cancel()

    def _open_store_port(self, generation: int) -> None:
        try:
            port = self._store_host.open_port(self._host, self._context.spec.master_port)
            self._context.emit(events.StorePortOpened(generation, port))
        except OSError as error:
            self._context.emit(events.LaunchFailed(str(error)))

    async def _watch_reused_workers(self, generation: int) -> None:
        """Reports reused workers as outdated if their code changes before the next generation."""
        await self._report_outdated_workers()
        self._open_store_port(generation)
        while self._worker_group.live_workers:
            await asyncio.sleep(_CODE_CHECK_INTERVAL_S)
            await self._report_outdated_workers()

    async def _report_outdated_workers(self) -> None:
        await self._code_changes.check()
        if files := self._code_changes.changed_files:
            reason = f"{files[0]} has changed"
            for worker in self._worker_group.live_workers:
                self._context.emit(events.WorkerNotReusable(worker.rank_info.rank, reason))

    def _stop_code_watch(self) -> None:
        if self._code_watch_task:
            self._code_watch_task.cancel()

    async def _handle_code_changes(self, generation: int) -> str | None:
        """Checks the job's code for changes, and returns the reason for a cold start, or None."""
        if not await self._code_changes.check():
            return "the job's files could not be checked for changes"
        paths = self._code_changes.changed_paths
        files = self._code_changes.changed_files
        self._code_changes.clear_changes()
        if files:
            entry = CodeChangedEntry(
                type="code_changed", files=files[:_MAX_NAMED_FILES], count=len(files)
            )
            self._on_log_event(actions.LogEvent.create(entry, generation, unix_time()))
        if not paths:
            return None
        reason = f"{paths[0]} has changed"
        self._context.fork_server.reset(reason)
        return reason

    async def _start(self, action: actions.StartWorkers, rank_infos: list[RankInfo]) -> None:
        spec = self._context.spec
        await self._create_log_dirs(rank_infos)
        if action.node_rank == 0:
            await self._store_host.serve_workers()
        needs_processes = len(action.kept_local_ranks) != len(rank_infos)
        fork = await self._choose_start_method(action, needs_processes)
        if self._is_cancelled:
            return
        self._preparing_task = None  # from here on, each worker reports its own exit
        host, port = net.split_address(action.store_address)
        if spec.rendezvous.is_standalone:
            host = self._host
        checkpoint, launch = action.external_checkpoint, action.trainer_launch
        await self._worker_group.start(
            run_id=action.run_id,
            args=arguments.generation_args(spec, checkpoint, launch.omits_flags),
            resume_variables=environment.resume_variables(spec, checkpoint, launch),
            rank_infos=rank_infos,
            store_address=(host, port),
            fork=fork,
            detects_stragglers=action.detects_stragglers,
        )

    async def _create_log_dirs(self, rank_infos: list[RankInfo]) -> None:
        create = functools.partial(self._context.logs.create_dirs, rank_infos)
        with contextlib.suppress(TimeoutError):  # a slow log directory must not delay training
            await run_in_thread(create, _LOG_DIRS_TIMEOUT_S, "creating log directories")

    async def _choose_start_method(
        self, action: actions.StartWorkers, needs_processes: bool
    ) -> ReaperLauncher | None:
        """Returns the function that forks workers, or None for a cold start. Reports the choice."""
        fork_server = self._context.fork_server
        cold_reason = await self._handle_code_changes(action.generation) or action.cold_reason
        fork = None
        if not needs_processes:
            cold_reason = None
        elif not cold_reason:
            fork = await fork_server.get_launcher(for_workers=True)
            if fork is None:
                cold_reason = fork_server.cold_reason or "the fork server is busy"
        self._context.emit(events.WorkersLaunched(cold_reason))
        return fork

    def _finish_launch(self, launch: asyncio.Task[None], new_ranks: list[int]) -> None:
        never_started = launch is self._preparing_task
        if never_started:
            self._preparing_task = None
        self._on_launch_done(launch)
        if never_started:  # the core waits until every worker is reaped
            for rank in new_ranks:
                self._context.emit(events.WorkerReaped(rank))
