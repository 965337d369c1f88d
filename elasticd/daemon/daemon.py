"""Puts the agent together with its faces: journal, console, control socket and metrics.

The faces outlive an engine, so that a service can go from one job to the next.
"""

import asyncio
import contextlib
import json
import logging
import os
import tempfile
import threading
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from elasticd import __version__
from elasticd.agent import net
from elasticd.agent.aio import run_in_thread, unix_time
from elasticd.agent.core.actions import LogEvent
from elasticd.agent.core.model import goodput, replace
from elasticd.agent.core.model.cluster_state import PersistentState, abandon_run
from elasticd.agent.core.model.job import Job, JobResult, JobState
from elasticd.agent.elastic_agent import ElasticAgent
from elasticd.agent.files import PRIVATE_DIR_MODE
from elasticd.agent.rendezvous.client import create_identity
from elasticd.agent.snapshots.fd_store import FdStore
from elasticd.agent.spec import JobSpec
from elasticd.config import secret_file
from elasticd.config.command_identity import with_launch_command
from elasticd.config.model import DaemonConfig
from elasticd.daemon import api, commands
from elasticd.daemon.console_log import ConsoleLogger
from elasticd.daemon.http_server import HttpServer, MetricsServer
from elasticd.daemon.metrics import MetricsCollector
from elasticd.daemon.status import build_status, not_ready_reason
from elasticd.errors import UsageError
from elasticd.state import goodput_history, job_file, journal, registry, writer
from elasticd.state.directory import StateDir
from elasticd.state.job_file import JobFile

log = logging.getLogger(__name__)

_FLUSH_TIMEOUT_S = 5.0
_GOODPUT_INTERVAL_S, _GOODPUT_WRITE_TIMEOUT_S = 0.5, 600.0
_NODE_EVENT_TYPES = ("incident", "finding", "quarantined", "released")


class Daemon:
    agent: ElasticAgent

    def __init__(self, config: DaemonConfig, is_service: bool = False) -> None:
        spec = config.job
        command = registry.command_key(os.getcwd(), spec.rendezvous.node_name, spec.entrypoint)
        self.state_dir = home = registry.acquire_state_dir(config.state_dir, spec.name, command)
        self.config = config
        self.job_file = job_file.load_job(home)
        check_directories(config, home)
        threading.Thread(
            target=registry.prune_state_dirs, args=[home], name="prune", daemon=True
        ).start()
        self.console = ConsoleLogger(config.print_events, use_journal=is_service)
        self.idle_job: Job | None = None  # what an idle engine's status shows as the job
        self.config_problem: str | None = None
        self.intercept_command: Callable[[str], dict[str, Any] | None] = lambda verb: None
        self._state_writer = writer.StateWriter(home)
        self._history_recorder = goodput_history.HistoryRecorder(home)
        self._saved_goodput = goodput_history.read_goodput(home)
        self._metrics = MetricsCollector(lambda: self.agent, self.cached_status)
        self.metrics_server = MetricsServer(
            lambda: api.create_metrics_app(
                self._metrics.registry,
                lambda: self.agent.is_alive,
                lambda: not_ready_reason(self.agent.node),
            )
        )

    @contextlib.asynccontextmanager
    async def serve_interfaces(self) -> AsyncIterator[None]:
        """An engine has to be made before anything is awaited within."""
        port, control = self.metrics_server.listen(self.config), self.state_dir.listen()
        started = {
            "job": self.config.job.name,
            "version": __version__,
            "pid": os.getpid(),
            "state_dir": str(self.state_dir.path),
            "metrics_port": port,
        }
        self.log_event("agent_started", started)
        server = HttpServer(api.create_control_app(self), control)
        keeping = asyncio.create_task(self._save_goodput_periodically())
        try:
            yield
        finally:
            keeping.cancel()
            await asyncio.gather(server.close(), self.metrics_server.close())
            self._state_writer.flush(_FLUSH_TIMEOUT_S)

    def close(self) -> None:
        self.state_dir.remove_socket()
        self.console.flush_consoles(_FLUSH_TIMEOUT_S)

    def create_agent(self, config: DaemonConfig, depot: FdStore | None = None) -> ElasticAgent:
        spec, job = _resolve_job_spec(config), _select_job_file(config, self.job_file)
        try:
            identity = create_identity(spec.rendezvous, job.peer_port)
        except OSError as error:
            raise UsageError(f"--rdzv-conf peer_port: {error}") from None
        job = replace(job, peer_port=net.split_address(identity.me.address)[1])

        def remember(memory: PersistentState) -> asyncio.Future[None]:
            if spec.rendezvous.is_idle:
                memory = replace(self.job_file.persistent_state, quarantine=memory.quarantine)
                self.job_file = replace(self.job_file, persistent_state=memory)
            else:
                verdict = engine.node.cluster_state and engine.node.cluster_state.job.result
                is_over = verdict and verdict.state is not JobState.STOPPED
                self.job_file = replace(
                    job,
                    persistent_state=memory,
                    finished_digest=config.job_digest if is_over else "",
                )
            return self._state_writer.write_job(self.job_file)

        self.config = config
        self.console.last_events.clear()
        if spec.rendezvous.settings.max_restarts == 0:
            log.warning("recovery is off, since --max-restarts is 0: the first crash ends the job")
        self.agent = engine = ElasticAgent(
            spec,
            identity,
            job.persistent_state,
            self.state_dir.logs,
            self.console.consoles,
            self._on_agent_event,
            remember,
            depot,
        )
        if self._saved_goodput and self._saved_goodput[0] == config.job_digest and config.state_dir:
            engine.node.consensus_state.goodput = goodput.after_agent_restart(
                self._saved_goodput[1]
            )
        return engine

    async def run_agent(self) -> JobResult:
        verdict = await self.agent.run()
        await self._save_goodput(_FLUSH_TIMEOUT_S, is_last=True)
        if not self.config.job.rendezvous.is_idle:
            self.console.log_final_event()
        return verdict

    def log_event(self, kind: str, details: dict[str, Any]) -> None:
        self._publish_event(
            LogEvent(round(unix_time(), 6), kind, self._generation(), details), None
        )

    def cached_status(self) -> dict[str, Any]:
        return self._build_status(self.agent.queries.describe_known_nodes())

    async def status(self) -> dict[str, Any]:
        return self._build_status(await self.agent.queries.describe_all_nodes())

    async def execute_command(self, verb: str, details: dict[str, Any]) -> dict[str, Any]:
        return self.intercept_command(verb) or await commands.execute_command(
            self.agent, verb, details
        )

    def events(self) -> list[journal.JournalEntry]:
        return list(self._state_writer.entries)

    def step_times(self) -> list[goodput_history.StepTimePoint]:
        return self._history_recorder.points

    def _build_status(self, described: dict[str, Any]) -> dict[str, Any]:
        account = self.agent.node.consensus_state.goodput
        if self.idle_job:
            account = (
                self._saved_goodput[1] if self._saved_goodput and self.idle_job.result else None
            )
        status = build_status(
            self.config.job.name, self.agent.node, described, account, self.idle_job
        )
        status["daemon"]["config_problem"] = self.config_problem
        return status

    def _generation(self) -> int:
        record = self.job_file.persistent_state.cluster_state
        return record.job.generation if record else 0

    def _on_agent_event(self, note: LogEvent) -> None:
        record = self.agent.node.cluster_state
        if self.config.job.rendezvous.is_idle:
            if note.type in _NODE_EVENT_TYPES:
                self._publish_event(replace(note, generation=self._generation()), None)
            return
        if note.type == "generation" and record and record.job.generation == note.generation:
            names = [member.peer.name for member in record.members if member.active]
            note = replace(note, details=note.details | {"nodes": names})
        self._publish_event(note, record.job.pending_result if record else None)

    def _publish_event(self, note: LogEvent, ending: JobResult | None) -> None:
        head = {"time": note.time, "type": note.type, "generation": note.generation}
        entry = {**head, "schema": journal.SCHEMA, **note.details} | head
        self._state_writer.append_entry(entry)
        self._metrics.count_event(entry)
        # On a joining node's console, the job's earlier events would read as this node's own.
        if self.config.print_events or not note.is_history:
            self.console.log_event(entry, ending.reason if ending else None)

    async def _save_goodput_periodically(self) -> None:
        while True:
            await asyncio.sleep(_GOODPUT_INTERVAL_S)
            await self._save_goodput(_GOODPUT_WRITE_TIMEOUT_S, is_last=False)

    async def _save_goodput(self, patience_s: float, is_last: bool) -> None:
        account = self.agent.node.consensus_state.goodput
        if account and not self.config.job.rendezvous.is_idle:
            self._saved_goodput = kept = (self.config.job_digest, account.advanced_to(unix_time()))
            self._history_recorder.add_sample(kept[1])
            with contextlib.suppress(TimeoutError):
                await run_in_thread(
                    lambda: self._history_recorder.write(*kept, is_last),
                    patience_s,
                    "saving goodput",
                )


def _resolve_job_spec(config: DaemonConfig) -> JobSpec:
    """Reads the secret and the script. A service does so at each try, and so sees a new secret."""
    spec = config.job
    cluster = with_launch_command(
        secret_file.with_secret(spec.rendezvous), spec.entrypoint, config.working_dir
    )
    if cluster.is_standalone:
        net.choose_interface(spec.master_addr, for_other_hosts=False)
    return replace(spec, rendezvous=cluster)


def _select_job_file(config: DaemonConfig, stored: JobFile) -> JobFile:
    cluster, record = config.job.rendezvous, stored.persistent_state.cluster_state
    fresh = PersistentState(
        quarantine=stored.persistent_state.quarantine
    )  # that is the node's, whatever the job
    if cluster.is_idle:
        return JobFile(persistent_state=fresh)
    if not cluster.is_standalone:
        rendezvous = json.dumps([cluster.job_id, cluster.endpoints])
        # In a file of release 0.1.0 the list goes on with the settings, which the core compares.
        is_same = stored.rendezvous_key.startswith(rendezvous.removesuffix("]"))
        return stored if is_same else JobFile(rendezvous, persistent_state=fresh)
    # Someone who only types the same command again expects a fresh budget, as with torchrun.
    if record and not (config.state_dir and record.settings == cluster.settings):
        return JobFile(
            persistent_state=replace(fresh, cluster_state=abandon_run(record), committed=True)
        )
    return JobFile(persistent_state=stored.persistent_state)


def check_directories(config: DaemonConfig, home: StateDir) -> None:
    folders = {"--state-dir": home.logs, "--log-dir": config.job.logs.log_dir}
    for flag, folder in folders.items():
        if folder is None or folder == Path(os.devnull):
            continue
        try:
            # --log-dir may hold the job's other output too. Our folders within it are private.
            mode = PRIVATE_DIR_MODE if folder == home.logs else 0o777
            folder.mkdir(mode, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
                trial.write(b"\n")
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(f"cannot write in {folder} ({cause}): choose another {flag}") from None
