"""The agent of one node: carries out what the core decides about workers, and tells it of them."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

from elasticd.agent.channel import Switchboard
from elasticd.agent.cluster import network, script_digest
from elasticd.agent.cluster.client import Client, Identity
from elasticd.agent.core import actions, events
from elasticd.agent.core.actions import Memory, Note
from elasticd.agent.core.leader import Leader
from elasticd.agent.core.record import JobState, Verdict
from elasticd.agent.core.scout import Purpose, Survey, purpose_at_the_end
from elasticd.agent.foreign.surveyor import Surveyor
from elasticd.agent.health.inspector import Inspector
from elasticd.agent.health.monitor import Monitor
from elasticd.agent.hook import Hook
from elasticd.agent.inquiry import Inquiry
from elasticd.agent.offload import Tasks, happens, in_thread, unix_time
from elasticd.agent.snapshots.depot import Depot
from elasticd.agent.snapshots.lease_renewer import LeaseRenewer
from elasticd.agent.snapshots.rescuer import Rescuer
from elasticd.agent.snapshots.steward import Steward
from elasticd.agent.snapshots.writer import Writer
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers.crew import Crew
from elasticd.agent.workers.launch import Launches
from elasticd.agent.workers.logs import Consoles, Logs
from elasticd.agent.workers.store import Stores
from elasticd.agent.workers.template import Template
from elasticd.agent.workers.worker import Services

log = logging.getLogger(__name__)

_DNS_S = 30.0
_SURVEY_S = 120.0
_LAST_PART_S = 60.0
_ENDPOINT_RETRY_S = 1.0
_TASK_RETRY_S = 10.0
_STALE_S = 10.0  # the core ticks at least once a second
_STANDBY_S, _BORROW_AGAIN_S = 0.25, 20.0


class Engine:
    def __init__(
        self,
        spec: JobSpec,
        identity: Identity,
        memory: Memory,
        log_root: Path,
        consoles: Consoles,
        on_note: Callable[[Note], None],
        remember: Callable[[Memory], Awaitable[None]],
        depot: Depot | None = None,
    ) -> None:
        self.spec = spec
        self._on_note = on_note
        self._client = client = Client(spec.cluster, identity, memory, self._act, remember)
        self.node = client.node
        self._switchboard = switchboard = Switchboard()
        logs = Logs(spec, log_root, consoles)
        self._template = template = Template(spec, switchboard, logs)
        self._writer = Writer(spec, switchboard, logs, template)
        self._steward = steward = Steward(spec, client, self._writer, self._spawn)
        self._lease = LeaseRenewer(client)
        self.rescuer = Rescuer(client, log_root.parent)
        self._stores = Stores(switchboard, logs, lambda why: self.emit(events.LaunchFailed(why)))
        services = Services(spec, switchboard, logs, template, steward, self.emit)
        self._crew = crew = Crew(services)
        self.monitor = monitor = Monitor(spec, switchboard, logs, self.emit)
        self._inspector = Inspector(spec, crew, logs, monitor.is_busy, self.emit)
        self._hook = Hook(services, crew, monitor)
        rules = spec.resumption
        self._surveyor = rules and Surveyor(rules, spec.command.args, log_root.parent)
        self.inquiry = Inquiry(client, services, monitor, self._inspector)
        self.gather = client.gather
        host = spec.master_addr if spec.cluster.is_alone else identity.host
        self._launches = Launches(services, crew, self._stores, host, self._check_launch, on_note)
        self._chores = Tasks()
        self._hurry = asyncio.Event()
        if depot:
            steward.vault.inherit(depot, memory.record.job.generation if memory.record else 0)

    @property
    def is_alive(self) -> bool:
        """Is the core deciding? All that follows its last decision has a deadline."""
        ticked_at = self._client.ticked_at
        return self.node.finished or (ticked_at is not None and unix_time() < ticked_at + _STALE_S)

    async def run(self) -> Verdict:
        self._spawn(_keep_running(self.monitor.watch_gpus))
        self._spawn(_keep_running(self.monitor.watch_host))
        self._spawn(self._lease.run())
        if not self.spec.cluster.is_alone:
            self.emit(events.Warming(True))
            self._spawn(_keep_running(self._stand_by))
            self._spawn(_keep_running(self._serve_an_endpoint))
        try:
            verdict = await self._client.run()
            await self._finish_saves()
            await self.rescuer.finish()
            if self._surveyor and isinstance(self.node.membership.role, Leader):
                # The claim has to know of the last save, and whether the run is over.
                await self._survey(self._surveyor, purpose_at_the_end(verdict))
            await self._hook.finish()
            return verdict
        finally:
            for task in self._chores:
                task.cancel()
            await self._lease.release()
            helpers = (self._crew, self._template, self._stores, self._writer, self.monitor)
            await asyncio.gather(*(helper.close() for helper in helpers))
            self._switchboard.close()
            self._steward.vault.close()

    def emit(self, event: events.Event) -> None:
        if self.node.finished and isinstance(event, events.StopRequested):
            self._hurry.set()
        self._client.emit(event)

    def retune(self, spec: JobSpec) -> None:
        """Takes over the health policy and the hook."""
        if self.spec.cluster.health and spec.cluster.health:
            vars(self.spec.cluster.health).update(vars(spec.cluster.health))
        self._hook.command = spec.on_incident

    def _spawn(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._chores.spawn(chore)
        task.add_done_callback(self._check)
        return task

    def _act(self, action: actions.LocalAction) -> None:
        match action:
            case actions.Prepare(generation):
                self._launches.prepare(generation)
            case actions.StartWorkers():
                self._launches.start(action, self.monitor.has_gpus)
                if script := self.spec.cluster.script:
                    self._spawn(self._read_script(script, action.generation))
            case actions.SignalWorkers(number, kept):
                self._launches.call_off()
                self._steward.dismiss(but=kept)
                self._crew.signal(number, kept)
            case actions.Direct(directive):
                self._steward.obey(directive)
                self._lease.follow(directive.series.staging if directive.series else None)
                if directive.wants_automatic_rescue:
                    self.rescuer.rescue_to_state_dir()
            case actions.TakeSurvey(purpose) if self._surveyor:
                self._spawn(self._survey(self._surveyor, purpose))
            case actions.Inspect():
                self._spawn(self._inspector.inspect(action))
            case actions.Examine(number):
                self._spawn(self._inspector.examine(number))
            case actions.CheckHealth():
                self._spawn(self.monitor.check())
            case actions.SelfTest(number):
                self._spawn(self.monitor.self_test(number))
            case Note():
                self._on_note(action)
                self._hook.hear(action, isinstance(self.node.membership.role, Leader))

    async def _read_script(self, script: Path, generation: int) -> None:
        with contextlib.suppress(OSError):  # the workers report a script that cannot be read
            digest = await in_thread(
                lambda: script_digest.of(script), _SURVEY_S, "reading a script"
            )
            self.emit(events.ScriptRead(generation, digest))

    async def _survey(self, surveyor: Surveyor, purpose: Purpose) -> None:
        run = self.node.record.job.run if self.node.record else None
        try:
            survey = await in_thread(lambda: surveyor.survey(purpose, run), _SURVEY_S, "that")
        except OSError as error:
            survey = Survey(error=f"cannot look at the checkpoints: {error}")
        self.emit(events.Surveyed(survey))

    def _check(self, task: asyncio.Task[None]) -> None:
        """An OSError in a background task is no reason to take a healthy node out of the job."""
        error = None if task.cancelled() else task.exception()
        if isinstance(error, OSError):
            log.warning("a background task of the agent has failed: %s", error)
        elif error:
            self._client.crash(error)

    def _check_launch(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, OSError):
            self.emit(events.LaunchFailed(f"cannot start the workers: {error}"))
        elif error:
            self._client.crash(error)

    async def _serve_an_endpoint(self) -> None:
        """Keeps trying, since the name may not resolve yet, or the port may become free."""
        cluster = self.spec.cluster
        await self._stores.warm_up()
        while cluster.is_embedded and cluster.is_host is not False:
            for index, (host, port) in enumerate(cluster.endpoints):
                with contextlib.suppress(OSError):
                    if not self._stores.serves_endpoint and (
                        (index == 0 and cluster.is_host)
                        or await in_thread(lambda: network.is_local(host), _DNS_S, "DNS")  # noqa: B023
                    ):
                        await self._stores.serve_endpoint(network.listen(host, port))
                        if index == 0:
                            self.emit(events.Hosting())
            await asyncio.sleep(_ENDPOINT_RETRY_S)

    async def _stand_by(self) -> None:
        """A spare has run no workers, so it asks a node that has what to import."""
        borrow_at = 0.0
        while True:
            await asyncio.sleep(_STANDBY_S)
            record = self.node.record
            if record is None or record.job.state is not JobState.RUNNING:
                continue
            lender = next((member.peer for member in record.members if member.active), None)
            if lender and self.node.attempt is None and unix_time() >= borrow_at:
                plan = await self._client.query(lender.address, "imports", {})
                self._template.borrow(plan or {})
                borrow_at = unix_time() + (_BORROW_AGAIN_S if plan else 4 * _STANDBY_S)
            if self._template.is_warming != self.node.known.report.warming:
                self.emit(events.Warming(self._template.is_warming))

    async def _finish_saves(self) -> None:
        """The job may have gone on without this node, but not its save without this node's part."""
        if (saving := self._steward.saving) and not self.node.known.report.hurried:
            log.info("finishing a checkpoint; a further signal skips it")
            saving[1].add_done_callback(lambda _: self._hurry.set())
            await happens(self._hurry, within_s=_LAST_PART_S)


async def _keep_running(task: Callable[[], Awaitable[None]]) -> None:
    """Runs a long-lived task again after an OSError, such as a shortage of file descriptors."""
    while True:
        try:
            return await task()
        except OSError as error:
            log.warning("a background task of the agent has failed, and will be retried: %s", error)
            await asyncio.sleep(_TASK_RETRY_S)
