"""The agent of one node: carries out what the core decides about workers, and tells it of them."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

from elasticd.agent.channel import Switchboard
from elasticd.agent.cluster import network
from elasticd.agent.cluster.client import Client, Identity
from elasticd.agent.core import actions, events
from elasticd.agent.core.actions import Memory, Note
from elasticd.agent.core.blame import Worker, failure_of
from elasticd.agent.core.leader import Leader
from elasticd.agent.core.membership import Follower
from elasticd.agent.core.record import JobState, Verdict
from elasticd.agent.core.scout import Purpose, Survey
from elasticd.agent.foreign.surveyor import Surveyor
from elasticd.agent.health.inspector import Inspector
from elasticd.agent.health.monitor import Monitor
from elasticd.agent.hook import Hook
from elasticd.agent.offload import happens, in_thread, unix_time
from elasticd.agent.snapshots.depot import Depot
from elasticd.agent.snapshots.steward import Steward
from elasticd.agent.snapshots.writer import Writer
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers import arguments, saved
from elasticd.agent.workers.crew import Crew, Services
from elasticd.agent.workers.environment import Place, nccl_variables
from elasticd.agent.workers.logs import Consoles, Logs
from elasticd.agent.workers.store import Stores
from elasticd.agent.workers.template import Template

log = logging.getLogger(__name__)

_FOLDERS_S = 2.0
_DNS_S = 30.0
_SURVEY_S = 120.0
_LAST_PART_S = 60.0
_ENDPOINT_RETRY_S = 1.0
_GATHER_S, _GATHER_AT_ONCE = 5.0, 256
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
        self._host = spec.master_addr if spec.cluster.is_alone else identity.host
        self._on_note = on_note
        self._client = client = Client(spec.cluster, identity, memory, self._act, remember)
        self.node = client.node
        self._switchboard = switchboard = Switchboard()
        self._logs = logs = Logs(spec, log_root, consoles)
        self._template = template = Template(spec, switchboard, logs)
        self._writer = Writer(spec, switchboard, logs, template)
        self._steward = steward = Steward(spec, client, self._writer, self.gather, self._spawn)
        self._stores = Stores(switchboard, logs, lambda why: self.emit(events.LaunchFailed(why)))
        services = Services(spec, switchboard, logs, template, steward, self.emit)
        self._crew = crew = Crew(services)
        self.monitor = monitor = Monitor(spec, switchboard, logs, self.emit)
        self._inspector = Inspector(spec, crew, logs, monitor.is_busy, self.emit)
        self._hook = Hook(services, crew, monitor)
        rules = spec.resumption
        self._surveyor = rules and Surveyor(rules, spec.command.args, log_root.parent)
        self.node.known.describe = self.describe
        client.answers |= {
            topic: functools.partial(self._answer, topic)
            for topic in ("nodes", "imports", "stacks", "saved_stacks", "logs")
        }
        self._chores: set[asyncio.Task[None]] = set()
        self._preparing: asyncio.Task[None] | None = None
        self._launch: asyncio.Task[None] | None = None
        self._called_off = False
        self._hurry = asyncio.Event()
        if depot:
            steward.vault.inherit(depot, memory.record.job.generation if memory.record else 0)

    @property
    def is_alive(self) -> bool:
        """Is the core deciding? All that follows its last decision has a deadline."""
        ticked_at = self._client.ticked_at
        return self.node.finished or (ticked_at is not None and unix_time() < ticked_at + _STALE_S)

    async def run(self) -> Verdict:
        self._spawn(self.monitor.watch_gpus())
        self._spawn(self.monitor.watch_host())
        if not self.spec.cluster.is_alone:
            self.emit(events.Warming(True))
            self._spawn(self._stand_by())
            self._spawn(self._serve_an_endpoint())
        try:
            verdict = await self._client.run()
            await self._finish_saves()
            if self._surveyor and isinstance(self.node.membership.role, Leader):
                # The claim has to know of the last save, and whether the run is over.
                has_won = verdict.state is JobState.SUCCEEDED
                await self._survey(self._surveyor, "succeeded" if has_won else "watch")
            await self._hook.finish()
            return verdict
        finally:
            for task in self._chores:
                task.cancel()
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

    def describe(self) -> dict[str, Any]:
        """This node's part of the status."""
        attempt, leaving = self.node.attempt, self.node.leaving
        cold_reason = self.node.warmth.cold_reason or self._template.cold_reason
        left_out = self._template.left_out
        return {
            "workers": [_describe_worker(worker) for worker in attempt.workers] if attempt else [],
            "step": attempt and attempt.step,
            **self.monitor.describe(self.node.known.quarantine),
            "snapshot_bytes": self._steward.vault.size,
            "restart": {"warm": cold_reason is None, "reason": cold_reason, "left_out": left_out},
            "leaving": leaving and leaving.reason,
            "broken": self.node.known.report.broken,
        }

    def known_nodes(self) -> dict[str, Any]:
        """The descriptions at hand, by name: a leader has every node's."""
        role = self.node.membership.role
        contacts = role.roster.contacts if isinstance(role, Leader) else {}
        described = {name: contact.detail for name, contact in contacts.items()}
        return described | {self._client.me.name: self.describe()}

    async def all_nodes(self) -> dict[str, Any]:
        role, others = self.node.membership.role, None
        if isinstance(role, Follower):
            others = await self._client.query(role.leader.address, "nodes", {})
        return (others or {}) | self.known_nodes()

    async def gather(self, topic: str, question: dict[str, Any]) -> dict[str, Any]:
        """Asks every node. The answer of one that is silent is None."""
        record, me = self.node.record, self._client.me
        peers = [member.peer for member in record.members if not member.lost] if record else [me]
        turns = asyncio.Semaphore(_GATHER_AT_ONCE)

        async def ask(address: str) -> dict[str, Any] | None:
            async with turns:
                return await self._client.query(address, topic, question, _GATHER_S)

        answers = await asyncio.gather(*(ask(peer.address) for peer in peers))
        return {peer.name: answer for peer, answer in zip(peers, answers, strict=True)}

    async def _answer(self, topic: str, question: dict[str, Any]) -> dict[str, Any]:
        if topic == "nodes":
            return self.known_nodes()
        if topic == "imports":
            return self._template.lend()
        if topic == "stacks":
            return {"ranks": await self._inspector.stacks()}
        root = self._logs.root
        return await in_thread(
            lambda: saved.answer(root, topic, question), _GATHER_S, "reading logs"
        )

    def _spawn(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        task.add_done_callback(self._check)
        return task

    def _act(self, action: actions.LocalAction) -> None:
        match action:
            case actions.Prepare(generation):
                try:
                    port = self._stores.offer(self._host, self.spec.master_port)
                    self.emit(events.Prepared(generation, port))
                except OSError as error:
                    self.emit(events.LaunchFailed(str(error)))
            case actions.StartWorkers():
                workers, first = self.spec.workers, action.seat * self.spec.workers
                where = (action.size * workers, action.seat, action.size)
                places = [
                    Place(action.generation, action.restarts, first + local, local, *where)
                    for local in range(workers)
                ]
                self._called_off = False
                self._crew.carry_over(places, action.kept)
                fresh = [place for place in places if place.local_rank not in action.kept]
                self._launch = self._preparing = asyncio.create_task(self._start(action, places))
                self._launch.add_done_callback(lambda launch: self._check_launch(launch, fresh))
            case actions.SignalWorkers(number, kept):
                if self._preparing:
                    self._called_off = True  # `wait_for` can swallow a cancellation
                    self._preparing.cancel()
                self._steward.dismiss(but=kept)
                self._crew.signal(number, kept)
            case actions.Direct(directive):
                self._steward.obey(directive)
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

    async def _start(self, order: actions.StartWorkers, places: list[Place]) -> None:
        has_gpus, pipes = self.monitor.has_gpus, None

        def make_folders() -> Path | None:
            self._logs.prepare(places)
            return self._logs.pipe_folder(places[0]) if has_gpus else None

        with contextlib.suppress(TimeoutError):  # training matters more than its logs
            pipes = await in_thread(make_folders, _FOLDERS_S, "making log folders")
        if order.seat == 0:
            await self._stores.serve_workers()
        needs_none = len(order.kept) == len(places)
        fork = None if order.cold_reason or needs_none else await self._template.launcher()
        why_cold = order.cold_reason or self._template.cold_reason or "the template is busy"
        self.emit(events.Launched(None if fork or needs_none else why_cold))
        if self._called_off:
            return
        self._preparing = None  # from here on, the workers report for themselves
        host, port = network.split(order.master)
        host = self._host if self.spec.cluster.is_alone else host
        nccl = nccl_variables(self.spec.env, pipes) if has_gpus else {}
        args = arguments.of_generation(self.spec, order.resume)
        await self._crew.start(order.run, args, places, (host, port), fork, nccl)

    async def _survey(self, surveyor: Surveyor, purpose: Purpose) -> None:
        try:
            survey = await in_thread(lambda: surveyor.survey(purpose), _SURVEY_S, "that")
        except OSError as error:
            survey = Survey(error=f"cannot look at the checkpoints: {error}")
        self.emit(events.Surveyed(survey))

    def _check_launch(self, launch: asyncio.Task[None], places: list[Place]) -> None:
        never_started = launch is self._preparing
        if never_started:
            self._preparing = None
        self._check(launch)
        if never_started:
            for place in places:
                self.emit(events.WorkerGone(place.rank))

    def _check(self, task: asyncio.Task[None]) -> None:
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


def _describe_worker(worker: Worker) -> dict[str, Any]:
    if failure_of(worker):
        state = "failed"
    elif worker.exited:
        state = "exited"
    else:
        state = "starting" if worker.pid is None else "running"
    return {"rank": worker.rank, "pid": worker.pid, "state": state}
