"""The agent's loop: observe, let the core decide, act."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path

from elasticd.agent.channel import Switchboard
from elasticd.agent.core import events
from elasticd.agent.core import node as core
from elasticd.agent.core.actions import Action, Record, SignalWorkers, StartWorkers
from elasticd.agent.core.job import Job, Verdict
from elasticd.agent.guest import wire
from elasticd.agent.health.gpus import job_gpus
from elasticd.agent.offload import happens, in_thread, unix_time
from elasticd.agent.snapshots.writer import Writer
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers.crew import Crew, Services
from elasticd.agent.workers.environment import Place, job_variables
from elasticd.agent.workers.logs import Consoles, Logs
from elasticd.agent.workers.store import WorkerStore
from elasticd.agent.workers.template import Template

log = logging.getLogger(__name__)

_FOLDERS_S = 2.0
_NVML_S = 60.0


class Engine:
    def __init__(
        self,
        spec: JobSpec,
        job: Job,
        log_root: Path,
        consoles: Consoles,
        on_record: Callable[[Record], None],
        on_job: Callable[[Job], None],
    ) -> None:
        self.spec = spec
        restart_grace_s = min(spec.shutdown_timeout_s, core.Policy.restart_grace_s)
        policy = core.Policy(
            spec.node_name,
            spec.workers,
            spec.max_restarts,
            spec.shutdown_timeout_s,
            restart_grace_s,
        )
        self.node = core.Node(policy, job)
        self.gpus: list[str] | None = None
        self._on_record = on_record
        self._on_job = on_job
        self._switchboard = switchboard = Switchboard()
        self._logs = logs = Logs(spec, log_root, consoles)
        self.template = Template(spec, switchboard, logs)
        self._writer = Writer(job_variables(spec), switchboard, logs, self._on_saved)
        self._store = WorkerStore(
            switchboard, logs, lambda why: self.emit(events.LaunchFailed(why))
        )
        self._crew = Crew(Services(spec, switchboard, logs, self.template, self._writer, self.emit))
        self._events: deque[events.Event] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._preparing: asyncio.Task[None] | None = None
        self._launch: asyncio.Task[None] | None = None
        self._finished: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._hurry = asyncio.Event()
        self._failed_save: int | None = None

    async def run(self) -> Verdict:
        inventory = asyncio.create_task(self._list_gpus())
        try:
            self.emit(events.Tick())
            verdict = await self._finished
            await self._finish_saves()
            return verdict
        finally:
            inventory.cancel()
            helpers = (self._crew, self.template, self._store, self._writer)
            await asyncio.gather(*(helper.close() for helper in helpers))
            self._switchboard.close()

    def emit(self, event: events.Event) -> None:
        if self.node.finished and isinstance(event, events.StopRequested):
            self._hurry.set()
        self._events.append(event)
        if len(self._events) > 1:
            return  # an action caused it, and the loop below is still at work
        try:
            while self._events:
                self._handle(self._events[0])
                self._events.popleft()
        except Exception as error:
            self._crash(error)

    def _handle(self, event: events.Event) -> None:
        before = self.node
        self.node, actions = core.step(before, event, unix_time())
        if self.node.job != before.job:
            self._on_job(self.node.job)
        for action in actions:
            self._act(action)
        if self._timer:
            self._timer.cancel()
        if self.node.finished:
            if self.node.job.verdict and not self._finished.done():
                self._finished.set_result(self.node.job.verdict)
        elif (deadline := self.node.deadline) is not None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(deadline - unix_time(), self.emit, events.Tick())

    def _act(self, action: Action) -> None:
        match action:
            case StartWorkers():
                self._launch = self._preparing = asyncio.create_task(self._start(action))
                self._launch.add_done_callback(self._check_launch)
            case SignalWorkers(number):
                if self._preparing:
                    self._preparing.cancel()
                self._crew.signal(number)
            case Record():
                self._on_record(action)

    async def _start(self, order: StartWorkers) -> None:
        spec = self.spec
        places = [
            Place(order.generation, order.restarts, rank, rank, spec.workers)
            for rank in range(spec.workers)
        ]
        with contextlib.suppress(TimeoutError):  # training matters more than its logs
            await in_thread(lambda: self._logs.prepare(places), _FOLDERS_S, "making log folders")
        port = await self._store.open(spec.master_addr, spec.master_port)
        fork = None if order.cold_reason else await self.template.launcher()
        self._preparing = None  # from here on, the workers report for themselves
        why_cold = order.cold_reason or self.template.cold_reason or "the template is busy"
        self.emit(events.Launched(None if fork else why_cold))
        await self._crew.start(self.node.job.run, places, (spec.master_addr, port), fork)

    def _check_launch(self, launch: asyncio.Task[None]) -> None:
        error = None if launch.cancelled() else launch.exception()
        never_started = launch is self._preparing
        if never_started:
            self._preparing = None
        if isinstance(error, OSError):
            self.emit(events.LaunchFailed(f"cannot start the workers: {error}"))
        elif error:
            self._crash(error)
        if never_started:
            for rank in range(self.spec.workers):
                self.emit(events.WorkerGone(rank))

    def _crash(self, error: BaseException) -> None:
        """A bug in the loop must end the agent, or the job would go on unwatched."""
        if not self._finished.done():
            self._finished.set_exception(error)

    def _on_saved(self, result: wire.Saved) -> None:
        if result.committed:
            self.emit(events.Committed(result.step))
        elif result.error:
            if self._failed_save == result.step:
                return  # every rank's part fails alike
            self._failed_save = result.step
            details = {"step": result.step, "reason": result.error}
            self._on_record(Record("checkpoint_failed", self.node.job.generation, details))

    async def _finish_saves(self) -> None:
        if self._writer.busy:
            log.info("finishing a checkpoint; a further signal skips it")
            draining = asyncio.create_task(self._writer.drain())
            draining.add_done_callback(lambda _: self._hurry.set())
            await happens(self._hurry, within_s=wire.TIMEOUT_S)

    async def _list_gpus(self) -> None:
        visible = self.spec.env.get("CUDA_VISIBLE_DEVICES")
        with contextlib.suppress(TimeoutError):
            self.gpus = await in_thread(lambda: job_gpus(visible), _NVML_S, "asking NVML")
