"""Gets a generation ready on this node, and starts its workers unless it is called off first."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from elasticd.agent.cluster import network
from elasticd.agent.core import actions, events
from elasticd.agent.offload import in_thread, unix_time
from elasticd.agent.workers import arguments
from elasticd.agent.workers.crew import Crew
from elasticd.agent.workers.environment import Place, nccl_variables
from elasticd.agent.workers.store import Stores
from elasticd.agent.workers.worker import Services

_FOLDERS_S = 2.0
_RECHECK_S = 1.0
_MAX_NAMED_FILES = 20


class Launches:
    def __init__(
        self,
        services: Services,
        crew: Crew,
        stores: Stores,
        host: str,
        on_end: Callable[[asyncio.Task[None]], None],
        on_note: Callable[[actions.Note], None],
    ) -> None:
        self._services = services
        self._crew = crew
        self._stores = stores
        self._host = host
        self._on_end = on_end
        self._on_note = on_note
        self._code = services.template.code
        self._guarding: asyncio.Task[None] | None = None
        self._has_started = False  # and has not been told to stop since
        self._launch: asyncio.Task[None] | None = None
        self._preparing: asyncio.Task[None] | None = None  # that, until the workers start
        self._called_off = False

    def prepare(self, generation: int) -> None:
        self._stop_guarding()
        if self._crew.live:
            self._guarding = asyncio.create_task(self._guard_kept_workers(generation))
        else:
            self._offer_port(generation)

    def start(self, order: actions.StartWorkers, has_gpus: bool) -> None:
        spec = self._services.spec
        where = (order.size * spec.workers, order.seat, order.size)
        places = [
            Place(order.generation, order.restarts, rank, local, *where)
            for local, rank in enumerate(spec.cluster.settings.ranks_at(order.seat))
        ]
        self._called_off, self._has_started = False, True
        self._stop_guarding()
        self._crew.carry_over(places, order.kept)
        fresh = [place for place in places if place.local_rank not in order.kept]
        self._launch = self._preparing = asyncio.create_task(self._start(order, places, has_gpus))
        self._launch.add_done_callback(lambda launch: self._end(launch, fresh))

    def call_off(self) -> None:
        if self._has_started:
            self._has_started = False
            self._code.expire()
            self._code.begin_check()
        if self._preparing:
            self._called_off = True  # `wait_for` can swallow a cancellation
            self._preparing.cancel()

    def _offer_port(self, generation: int) -> None:
        try:
            port = self._stores.offer(self._host, self._services.spec.master_port)
            self._services.emit(events.Prepared(generation, port))
        except OSError as error:
            self._services.emit(events.LaunchFailed(str(error)))

    async def _guard_kept_workers(self, generation: int) -> None:
        """Has kept workers replaced if their code changes before the next generation starts."""
        await self._dismiss_outdated_workers()
        self._offer_port(generation)
        while self._crew.live:
            await asyncio.sleep(_RECHECK_S)
            await self._dismiss_outdated_workers()

    async def _dismiss_outdated_workers(self) -> None:
        await self._code.check()
        for worker in self._crew.live if self._code.files else ():
            reason = f"{self._code.files[0]} has changed"
            self._services.emit(events.WorkerUnfit(worker.place.rank, reason))

    def _stop_guarding(self) -> None:
        if self._guarding:
            self._guarding.cancel()

    async def _note_code_changes(self, generation: int) -> str | None:
        """Returns why the workers have to start cold, if that is because of their code."""
        if not await self._code.check():
            return "the job's files could not be checked for changes"
        paths, files = self._code.paths, self._code.files
        self._code.accept()
        if files:
            details = {"files": files[:_MAX_NAMED_FILES], "count": len(files)}
            self._on_note(actions.Note(unix_time(), "code_changed", generation, details))
        if not paths:
            return None
        self._services.template.start_over(reason := f"{paths[0]} has changed")
        return reason

    async def _start(
        self, order: actions.StartWorkers, places: list[Place], has_gpus: bool
    ) -> None:
        spec, logs, template = self._services.spec, self._services.logs, self._services.template

        def make_folders() -> Path | None:
            logs.prepare(places)
            return logs.pipe_folder(places[0]) if has_gpus else None

        pipes = None
        with contextlib.suppress(TimeoutError):  # training matters more than its logs
            pipes = await in_thread(make_folders, _FOLDERS_S, "making log folders")
        if order.seat == 0:
            await self._stores.serve_workers()
        needs_none = len(order.kept) == len(places)
        why_cold = await self._note_code_changes(order.generation) or order.cold_reason
        fork = None if why_cold or needs_none else await template.launcher(for_workers=True)
        why_cold = why_cold or template.cold_reason or "the template is busy"
        self._services.emit(events.Launched(None if fork or needs_none else why_cold))
        if self._called_off:
            return
        self._preparing = None  # from here on, the workers report for themselves
        host, port = network.split(order.master)
        host = self._host if spec.cluster.is_alone else host
        nccl = nccl_variables(spec.env, pipes) if has_gpus else {}
        args = arguments.of_generation(spec, order.resume)
        await self._crew.start(order.run, args, places, (host, port), fork, nccl)

    def _end(self, launch: asyncio.Task[None], places: list[Place]) -> None:
        never_started = launch is self._preparing
        if never_started:
            self._preparing = None
        self._on_end(launch)
        if never_started:
            for place in places:
                self._services.emit(events.WorkerGone(place.rank))
