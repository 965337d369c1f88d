"""The agent of one node: carries out what the core decides about workers, and tells it of them."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

import msgspec

from elasticd.agent import net
from elasticd.agent.aio import TaskSet, run_in_thread, unix_time, wait_for_event
from elasticd.agent.core import actions, events
from elasticd.agent.core.actions import LogEvent
from elasticd.agent.core.consensus.leader import Leader
from elasticd.agent.core.model.cluster_state import PersistentState
from elasticd.agent.core.model.external_checkpoints import (
    ScanPurpose,
    ScanResult,
    final_scan_purpose,
)
from elasticd.agent.core.model.goodput import GoodputStats
from elasticd.agent.core.model.job import JobResult, JobState
from elasticd.agent.external_checkpoints.scanner import CheckpointScanner
from elasticd.agent.health.monitor import HealthMonitor
from elasticd.agent.incident_hook import IncidentHook
from elasticd.agent.logs.router import Consoles, LogRouter
from elasticd.agent.process.forkserver import ForkServer
from elasticd.agent.process.ipc_server import IpcServer
from elasticd.agent.queries import QueryHandler
from elasticd.agent.rendezvous import script_digest
from elasticd.agent.rendezvous.client import NodeIdentity, PeerServices, RendezvousClient
from elasticd.agent.snapshots.fd_store import FdStore
from elasticd.agent.snapshots.lease_renewer import LeaseRenewer
from elasticd.agent.snapshots.manager import SnapshotManager
from elasticd.agent.snapshots.rescuer import Rescuer
from elasticd.agent.snapshots.writer_client import WriterClient
from elasticd.agent.spec import JobSpec
from elasticd.agent.view import AgentView, make_view
from elasticd.agent.workers.inspector import WorkerInspector
from elasticd.agent.workers.launcher import WorkerLauncher
from elasticd.agent.workers.tcp_store import TCPStoreHost
from elasticd.agent.workers.worker import WorkerContext
from elasticd.agent.workers.worker_group import WorkerGroup

log = logging.getLogger(__name__)

_DNS_TIMEOUT_S = 30.0
_SCAN_TIMEOUT_S = 120.0
_LAST_SHARD_TIMEOUT_S = 60.0
_ENDPOINT_RETRY_S = 1.0
_TASK_RETRY_S = 10.0
_MAX_TICK_AGE_S = 10.0  # the core ticks at least once a second
_SPARE_POLL_S, _PRELOAD_PLAN_REFRESH_S = 0.25, 20.0


class ElasticAgent:
    def __init__(
        self,
        spec: JobSpec,
        identity: NodeIdentity,
        memory: PersistentState,
        log_root: Path,
        consoles: Consoles,
        on_note: Callable[[LogEvent], None],
        remember: Callable[[PersistentState], Awaitable[None]],
        depot: FdStore | None = None,
        goodput: GoodputStats | None = None,
    ) -> None:
        self.spec = spec
        self._on_log_event = on_note
        self._client = client = RendezvousClient(
            spec.rendezvous, identity, memory, self._execute, remember, goodput
        )
        self.node = client.node
        self._ipc_server = switchboard = IpcServer()
        logs = LogRouter(spec, log_root, consoles)
        self._fork_server = template = ForkServer(spec, switchboard, logs)
        self._writer = WriterClient(spec, switchboard, logs, template)
        self._snapshots = steward = SnapshotManager(spec, client, self._writer, self._spawn)
        self._lease_renewer = LeaseRenewer(client)
        self.rescuer = Rescuer(client, log_root.parent)
        self._tcp_store_host = TCPStoreHost(
            switchboard, logs, lambda why: self.emit(events.LaunchFailed(why))
        )
        services = WorkerContext(spec, switchboard, logs, template, steward, self.emit)
        self._worker_group = crew = WorkerGroup(services)
        self.health_monitor = monitor = HealthMonitor(spec, switchboard, logs, self.emit)
        self._inspector = WorkerInspector(spec, crew, logs, monitor.is_gpu_busy, self.emit)
        self._incident_hook = IncidentHook(services, crew, monitor)
        rules = spec.resume
        self._checkpoint_scanner = rules and CheckpointScanner(
            rules, spec.entrypoint.args, log_root.parent
        )
        self.queries = QueryHandler(client, services, monitor, self._inspector)
        self.query_all_nodes = client.rpc.query_all_nodes
        host = spec.master_addr if spec.rendezvous.is_standalone else identity.host
        self._launcher = WorkerLauncher(
            services, crew, self._tcp_store_host, host, self._on_launch_done, on_note
        )
        self._background_tasks = TaskSet()
        self._stop_waiting_for_save = asyncio.Event()
        if depot:
            steward.buffer_pool.load_from_fd_store(
                depot, memory.cluster_state.job.generation if memory.cluster_state else 0
            )

    @property
    def is_alive(self) -> bool:
        """Is the core deciding? All that follows its last decision has a deadline."""
        ticked_at = self._client.ticked_at
        return self.node.is_finished or (
            ticked_at is not None and unix_time() < ticked_at + _MAX_TICK_AGE_S
        )

    def view(self) -> AgentView:
        return make_view(self.node, unix_time())

    async def run(self) -> JobResult:
        self._spawn(_retry_on_os_error(self.health_monitor.watch_gpus))
        self._spawn(_retry_on_os_error(self.health_monitor.watch_host))
        self._spawn(self._lease_renewer.run())
        if not self.spec.rendezvous.is_standalone:
            self.emit(events.PreloadChanged(True))
            self._spawn(_retry_on_os_error(self._preload_while_spare))
            self._spawn(_retry_on_os_error(self._host_c10d_endpoint))
        try:
            verdict = await self._client.run(
                PeerServices(
                    {
                        **self.queries.query_handlers,
                        **getattr(self._snapshots, "query_handlers", {}),
                    },
                    getattr(self._snapshots, "handle_bulk_connection", None),
                    self.queries.describe_node,
                )
            )
            await self._finish_saves()
            await self.rescuer.finish()
            if self._checkpoint_scanner and isinstance(self.node.consensus.role, Leader):
                # The claim has to know of the last save, and whether the run is over.
                await self._scan_checkpoints(self._checkpoint_scanner, final_scan_purpose(verdict))
            await self._incident_hook.finish()
            return verdict
        finally:
            for task in self._background_tasks:
                task.cancel()
            await self._lease_renewer.release()
            helpers = (
                self._worker_group,
                self._fork_server,
                self._tcp_store_host,
                self._writer,
                self.health_monitor,
            )
            await asyncio.gather(*(helper.close() for helper in helpers))
            self._ipc_server.close()
            self._snapshots.buffer_pool.close()

    def emit(self, event: events.Event) -> None:
        if self.node.is_finished and isinstance(event, events.StopRequested):
            self._stop_waiting_for_save.set()
        self._client.emit(event)

    def reload(self, spec: JobSpec) -> None:
        """Takes over the health policy and the hook."""
        if self.spec.rendezvous.health and spec.rendezvous.health:
            for name, value in msgspec.structs.asdict(spec.rendezvous.health).items():
                setattr(self.spec.rendezvous.health, name, value)
        self._incident_hook.command = spec.on_incident

    def _spawn(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._background_tasks.spawn(chore)
        task.add_done_callback(self._on_task_done)
        return task

    def _execute(self, action: actions.LocalAction) -> None:
        match action:
            case actions.OpenStorePort(generation):
                self._launcher.prepare(generation)
            case actions.StartWorkers():
                self._launcher.start(action, self.health_monitor.has_gpus)
                if script := self.spec.rendezvous.script_path:
                    self._spawn(self._read_script(script, action.generation))
            case actions.SignalWorkers(number, kept):
                self._launcher.cancel()
                self._snapshots.request_exit(except_ranks=kept)
                self._worker_group.signal_workers(number, kept)
            case actions.ApplySnapshotPlan(directive):
                self._snapshots.apply_plan(directive)
                self._lease_renewer.set_staging_dir(
                    directive.checkpointer.staging_dir if directive.checkpointer else None
                )
                if directive.wants_automatic_rescue:
                    self.rescuer.rescue_to_state_dir()
            case actions.ScanCheckpoints(purpose) if self._checkpoint_scanner:
                self._spawn(self._scan_checkpoints(self._checkpoint_scanner, purpose))
            case actions.SampleWorkers():
                self._spawn(self._inspector.sample_workers(action))
            case actions.DumpStacks(number):
                self._spawn(self._inspector.dump_stacks(number))
            case actions.CheckHealth():
                self._spawn(self.health_monitor.run_check())
            case actions.RunSelfTest(number):
                self._spawn(self.health_monitor.run_self_test(number))
            case LogEvent():
                self._on_log_event(action)
                self._incident_hook.on_log_event(
                    action, isinstance(self.node.consensus.role, Leader)
                )

    async def _read_script(self, script: Path, generation: int) -> None:
        with contextlib.suppress(OSError):  # the workers report a script that cannot be read
            digest = await run_in_thread(
                lambda: script_digest.compute_digest(script), _SCAN_TIMEOUT_S, "reading a script"
            )
            self.emit(events.ScriptRead(generation, digest))

    async def _scan_checkpoints(self, surveyor: CheckpointScanner, purpose: ScanPurpose) -> None:
        run = self.node.cluster_state.job.run_id if self.node.cluster_state else None
        try:
            survey = await run_in_thread(
                lambda: surveyor.scan(purpose, run), _SCAN_TIMEOUT_S, "that"
            )
        except OSError as error:
            survey = ScanResult(error=f"cannot look at the checkpoints: {error}")
        self.emit(events.CheckpointsScanned(survey))

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        """An OSError in a background task is no reason to take a healthy node out of the job."""
        error = None if task.cancelled() else task.exception()
        if isinstance(error, OSError):
            log.warning("a background task of the agent has failed: %s", error)
        elif error:
            self._client.fail(error)

    def _on_launch_done(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, OSError):
            self.emit(events.LaunchFailed(f"cannot start the workers: {error}"))
        elif error:
            self._client.fail(error)

    async def _host_c10d_endpoint(self) -> None:
        """Keeps trying, since the name may not resolve yet, or the port may become free."""
        cluster = self.spec.rendezvous
        await self._tcp_store_host.ensure_started()
        while cluster.has_embedded_backend and cluster.is_host is not False:
            for index, (host, port) in enumerate(cluster.endpoints):
                with contextlib.suppress(OSError):
                    if not self._tcp_store_host.is_serving_endpoint and (
                        (index == 0 and cluster.is_host)
                        or await run_in_thread(lambda: net.is_local(host), _DNS_TIMEOUT_S, "DNS")  # noqa: B023
                    ):
                        await self._tcp_store_host.serve_endpoint(net.listen(host, port))
                        if index == 0:
                            self.emit(events.EndpointHosted())
            await asyncio.sleep(_ENDPOINT_RETRY_S)

    async def _preload_while_spare(self) -> None:
        """A spare has run no workers, so it asks a node that has what to import."""
        borrow_at = 0.0
        while True:
            await asyncio.sleep(_SPARE_POLL_S)
            record = self.node.cluster_state
            if record is None or record.job.state is not JobState.RUNNING:
                continue
            lender = next((member.peer for member in record.members if member.active), None)
            if lender and self.node.worker_group is None and unix_time() >= borrow_at:
                plan = await self._client.rpc.query(lender.address, "imports", {})
                self._fork_server.adopt_plan(plan or {})
                borrow_at = unix_time() + (_PRELOAD_PLAN_REFRESH_S if plan else 4 * _SPARE_POLL_S)
            if self._fork_server.is_preloading != self.node.consensus_state.report.is_preloading:
                self.emit(events.PreloadChanged(self._fork_server.is_preloading))

    async def _finish_saves(self) -> None:
        """The job may have gone on without this node, but not its save without this node's part."""
        if (
            saving := self._snapshots.active_save
        ) and not self.node.consensus_state.report.skip_final_save:
            log.info("finishing a checkpoint; a further signal skips it")
            saving[1].add_done_callback(lambda _: self._stop_waiting_for_save.set())
            await wait_for_event(self._stop_waiting_for_save, timeout_s=_LAST_SHARD_TIMEOUT_S)


async def _retry_on_os_error(task: Callable[[], Awaitable[None]]) -> None:
    """Runs a long-lived task again after an OSError, such as a shortage of file descriptors."""
    while True:
        try:
            return await task()
        except OSError as error:
            log.warning("a background task of the agent has failed, and will be retried: %s", error)
            await asyncio.sleep(_TASK_RETRY_S)
