"""`elasticd serve`: runs the configured job, and monitors the node's health while no job runs."""

import asyncio
import contextlib
import logging
import os
import signal
from pathlib import Path
from typing import Any

from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.events import StopRequested
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.job import EXIT_FAILED, EXIT_STOPPED, Job, JobResult, JobState
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.supervisor.departure import HURRY_SIGNALS
from elasticd.agent.snapshots.fd_store import FdStore
from elasticd.agent.spec import JobSpec, RendezvousSpec
from elasticd.config import toml_file
from elasticd.config.model import DaemonConfig
from elasticd.daemon import commands
from elasticd.daemon.daemon import Daemon
from elasticd.daemon.sd_notify import SystemdNotifier
from elasticd.daemon.status import format_status_line
from elasticd.daemon.stop_signals import handling_signals
from elasticd.errors import UsageError
from elasticd.launchers.detect import detect_launcher
from elasticd.text import escape_controls

log = logging.getLogger(__name__)

_STATUS_INTERVAL_S = 1.0
_CONFIG_READ_TIMEOUT_S = 600.0
_FIRST_RETRY_S = 1.0
_MAX_RETRY_S = 60.0
_MAX_STATUS_CHARS = 300
_IDLE_AGENT_COMMANDS = ("quarantine", "release", "stop", "drain")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1)
_EXTEND_TIMEOUT = "EXTEND_TIMEOUT_USEC=60000000"


def serve(path: Path) -> int:
    notifier = SystemdNotifier()
    launcher = detect_launcher(os.environ)
    config = toml_file.load_and_check_secret(path, os.environ, launcher.with_defaults)
    with (
        toml_file.errors_name_file(path),
        contextlib.closing(Daemon(config, launcher, is_service=True)) as daemon,
    ):
        asyncio.run(_Service(path, daemon, notifier).run())
    return EXIT_STOPPED


class _Service:
    """Runs one agent after another, until the service is stopped.

    While there is no job to run, an idle agent keeps the health checks and the status available.
    """

    def __init__(self, path: Path, daemon: Daemon, notifier: SystemdNotifier) -> None:
        self._config_path = path
        self._daemon = daemon
        self._notifier = notifier
        self._fd_store = FdStore(notifier.stored_fds, notifier.update_fd_store)
        self._desired_config = daemon.config
        # Set while this node waits to retry a job that it could not start or join.
        self._last_failure: JobResult | None = None
        self._is_stopping = False
        self._is_replacing_agent = False
        self._rerun_requested = False
        self._reload_requested = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        with (
            handling_signals([signal.SIGHUP], lambda _: self._reload_requested.set()),
            handling_signals(_STOP_SIGNALS, self._on_stop_signal),
        ):
            async with self._daemon.serve_interfaces(self._execute_command):
                notify_task = loop.create_task(self._notify_periodically())
                reload_task = loop.create_task(self._reload_on_request())
                try:
                    await self._run_agents()
                finally:
                    notify_task.cancel()
                    reload_task.cancel()

    async def _run_agents(self) -> None:
        loop = asyncio.get_running_loop()
        retry_s = _FIRST_RETRY_S
        while not self._is_stopping:
            self._create_agent()
            began = loop.time()
            retry = loop.call_later(retry_s, self._replace_agent) if self._last_failure else None
            result = await self._daemon.run_agent()
            if retry:
                retry.cancel()
                retry_s = min(2 * retry_s, _MAX_RETRY_S)
            elif loop.time() > began + _MAX_RETRY_S:  # the agent ran long enough to end the backoff
                retry_s = _FIRST_RETRY_S
            self._last_failure = None
            if result.state is JobState.STOPPED and not self._is_replacing_agent:
                return  # stopped by a signal or by elasticctl
            has_unfinished_job = not (self._daemon.idle_job or self._is_job_finished())
            if result.state is JobState.FAILED and has_unfinished_job:
                self._last_failure = result

    def _create_agent(self) -> None:
        """Creates the job's agent, or an idle agent if the job cannot or should not run now."""
        config = self._desired_config
        idle_job = self._idle_job()
        self._is_replacing_agent = self._rerun_requested = False
        keeps_snapshots = idle_job is None or self._last_failure is not None
        self._fd_store.select_job(config.job_digest if keeps_snapshots else "")
        if idle_job:
            idle_config = replace(config, job=_idle_spec(config.job))
            self._daemon.create_agent(idle_config, idle_job=idle_job)
            return
        try:
            os.chdir(config.working_dir or "/")
            self._daemon.create_agent(config, self._fd_store)
        except (OSError, UsageError) as error:
            log.error("cannot start the job: %s", error)
            self._last_failure = JobResult(JobState.FAILED, EXIT_FAILED, str(error))
            self._create_agent()

    def _idle_job(self) -> Job | None:
        """Returns the job for the status to show while nothing runs, or None if the job can run."""
        if not self._desired_config.job.entrypoint.target:
            return Job("", state=JobState.WAITING, reason="no job is configured")
        if self._last_failure:
            reason = f"to try again: {self._last_failure.reason}"
            return Job("", state=JobState.WAITING, reason=reason)
        cluster = self._daemon.job_file.persistent_state.cluster_state
        if cluster and self._is_job_finished() and not self._rerun_requested:
            reason = f"{cluster.job.reason}; `elasticctl restart` runs it again"
            return replace(cluster.job, reason=reason)
        return None

    def _is_job_finished(self) -> bool:
        return self._daemon.job_file.finished_digest == self._desired_config.job_digest

    async def _execute_command(self, command: str, options: dict[str, Any]) -> dict[str, Any]:
        """Handles commands about the job while there is none. The agent handles all others."""
        idle_job, spec = self._daemon.idle_job, self._desired_config.job
        if idle_job is None or command in _IDLE_AGENT_COMMANDS:
            return await self._daemon.execute_command(command, options)
        if command != "restart" or not spec.entrypoint.target:
            raise commands.CommandRejected(f"no job is running: {idle_job.reason}")
        self._rerun_requested = True
        self._replace_agent()
        return {"order": command, "node": spec.rendezvous.node_name, "generation": 0}

    def _on_stop_signal(self, number: int) -> None:
        is_leaving = self._is_replacing_agent or self._daemon.agent.view().leave_result is not None
        if is_leaving and not self._is_stopping and number in HURRY_SIGNALS:
            number = signal.SIGTERM  # only a second key press cuts the last save short
        self._is_stopping = True
        self._notifier.send("STOPPING=1")
        self._daemon.handle_stop_signal(number)

    def _replace_agent(self) -> None:
        view = self._daemon.agent.view()
        if not (self._is_replacing_agent or view.leave_result):
            self._is_replacing_agent = True
            if not view.result:
                self._daemon.agent.emit(StopRequested(signal.SIGTERM))

    async def _notify_periodically(self) -> None:
        """Sends systemd the status, and feeds its watchdog while the control loop is running."""
        period_s = min(_STATUS_INTERVAL_S, (self._notifier.watchdog_s or 60) / 4)
        is_ready = False
        while True:
            if self._daemon.agent.is_alive:
                line = format_status_line(self._daemon.cached_status())
                line = escape_controls(line).replace("\n", " ")[:_MAX_STATUS_CHARS]
                assignments = ["WATCHDOG=1", f"STATUS={line}"]
                if self._is_stopping:
                    assignments.append(_EXTEND_TIMEOUT)
                elif not is_ready:
                    assignments.append("READY=1")
                if self._notifier.send(*assignments):
                    is_ready = True
            await asyncio.sleep(period_s if is_ready else 0.02)

    async def _reload_on_request(self) -> None:
        while await self._reload_requested.wait():
            self._reload_requested.clear()
            try:
                config = await run_in_thread(
                    lambda: toml_file.load_and_check_secret(
                        self._config_path, os.environ, self._daemon.launcher.with_defaults
                    ),
                    _CONFIG_READ_TIMEOUT_S,
                    "reading the config",
                )
                with toml_file.errors_name_file(self._config_path):
                    self._apply_config(config)
            except (UsageError, OSError) as error:
                self._daemon.report_config_problem(str(error))

    def _apply_config(self, new: DaemonConfig) -> None:
        old = self._desired_config
        if new.state_dir != old.state_dir:
            raise UsageError("a new node.state_dir takes a restart of the service, not a reload")
        is_same_spec = _non_reloadable_settings(new.job) == _non_reloadable_settings(old.job)
        restarts = not is_same_spec or new.job_digest != old.job_digest
        self._daemon.reload(new, restarts)
        self._desired_config = new
        if restarts:
            self._replace_agent()


def _idle_spec(spec: JobSpec) -> JobSpec:
    """Returns the spec of a placeholder job on this node alone, which starts no workers."""
    rendezvous = RendezvousSpec(
        job_id=spec.rendezvous.job_id,
        node_name=spec.rendezvous.node_name,
        failure_domain=spec.rendezvous.failure_domain,
        settings=JobSettings(nproc_per_node=spec.local_world_size),
        health=spec.rendezvous.health,
        is_idle=True,
    )
    return replace(spec, rendezvous=rendezvous, resume=None, master_addr="localhost", master_port=0)


def _non_reloadable_settings(spec: JobSpec) -> JobSpec:
    """Clears the settings that a running agent can reload, and a standalone job's random id."""
    job_id = "" if spec.rendezvous.is_standalone else spec.rendezvous.job_id
    rendezvous = replace(spec.rendezvous, health=None, job_id=job_id)
    return replace(spec, on_incident=None, rendezvous=rendezvous)
