"""`elasticd serve`: runs the configured job, and watches the node before and after it."""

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
from elasticd.agent.core.model.job import EXIT_STOPPED, Job, JobResult, JobState
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.snapshots.fd_store import FdStore
from elasticd.agent.spec import JobSpec, RendezvousSpec
from elasticd.config import toml_file
from elasticd.config.model import DaemonConfig
from elasticd.daemon import commands
from elasticd.daemon.daemon import Daemon
from elasticd.daemon.sd_notify import SystemdNotifier
from elasticd.daemon.status import format_status_line
from elasticd.errors import UsageError
from elasticd.text import escape_controls

log = logging.getLogger(__name__)

_STATUS_INTERVAL_S = 1.0
_CONFIG_READ_TIMEOUT_S = 600.0
_FIRST_RETRY_S, _MAX_RETRY_S = 1.0, 60.0
_EXTEND_TIMEOUT = "EXTEND_TIMEOUT_USEC=60000000"


def serve(path: Path) -> int:
    notifier = SystemdNotifier()
    config = toml_file.load_and_check_secret(path, os.environ)
    with toml_file.errors_as_toml_keys(path), contextlib.closing(Daemon(config, True)) as daemon:
        asyncio.run(_Service(path, daemon, notifier).run())
    return EXIT_STOPPED


class _Service:
    def __init__(self, path: Path, daemon: Daemon, notifier: SystemdNotifier) -> None:
        self._config_path = path
        self._daemon = daemon
        self._notifier = notifier
        self._fd_store = FdStore(notifier.stored_fds, notifier.update_fd_store)
        self._desired_config = daemon.config
        self._last_failure: JobResult | None = (
            None  # this node could not take part, and will try again
        )
        self._is_stopping = self._is_replacing_agent = self._rerun_requested = False
        self._reload_requested = asyncio.Event()
        daemon.intercept_command = self._intercept_command

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reload_requested.set)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1):
            loop.add_signal_handler(number, self._on_stop_signal, number)
        async with self._daemon.serve_interfaces():
            chores = [
                loop.create_task(c)
                for c in (self._notify_periodically(), self._reload_on_request())
            ]
            try:
                await self._run_agents()
            finally:
                for chore in chores:
                    chore.cancel()

    async def _run_agents(self) -> None:
        retry_s, loop = _FIRST_RETRY_S, asyncio.get_running_loop()
        while not self._is_stopping:
            is_idle, began = self._create_agent(), loop.time()
            retry = loop.call_later(retry_s, self._replace_agent) if self._last_failure else None
            verdict = await self._daemon.run_agent()
            if retry:
                retry.cancel()
                retry_s = min(2 * retry_s, _MAX_RETRY_S)
            elif loop.time() > began + _MAX_RETRY_S:  # the last setback is long past
                retry_s = _FIRST_RETRY_S
            self._last_failure = None
            if verdict.state is JobState.STOPPED and not self._is_replacing_agent:
                return  # on the order of elasticctl
            if verdict.state is JobState.FAILED and not (is_idle or self._is_job_finished()):
                self._last_failure = verdict

    def _create_agent(self) -> bool:
        """Returns whether the new engine is idle."""
        daemon, config, rest = self._daemon, self._desired_config, self._idle_job()
        self._is_replacing_agent = self._rerun_requested = False
        self._fd_store.select_job("" if rest and not self._last_failure else config.job_digest)
        if rest is None:
            try:
                os.chdir(config.working_dir or "/")
                daemon.idle_job = None
                daemon.create_agent(config, self._fd_store)
                return False
            except (OSError, UsageError) as error:
                log.error("cannot start the job: %s", error)
                self._last_failure = JobResult(JobState.FAILED, 1, str(error))
                return self._create_agent()
        daemon.idle_job = rest
        daemon.create_agent(replace(config, job=_idle_spec(config.job)))
        return True

    def _idle_job(self) -> Job | None:
        """How things stand, if there is nothing to run now."""
        record = self._daemon.job_file.persistent_state.cluster_state
        if not self._desired_config.job.entrypoint.target:
            return Job("", state=JobState.WAITING, reason="no job is configured")
        if self._last_failure:
            return Job(
                "", state=JobState.WAITING, reason=f"to try again: {self._last_failure.reason}"
            )
        if record and self._is_job_finished() and not self._rerun_requested:
            mend = "`elasticctl restart` runs it again"
            return replace(record.job, reason=f"{record.job.reason}; {mend}")
        return None

    def _is_job_finished(self) -> bool:
        return self._daemon.job_file.finished_digest == self._desired_config.job_digest

    def _intercept_command(self, verb: str) -> dict[str, Any] | None:
        rest = self._daemon.idle_job
        if rest is None or verb in ("quarantine", "release", "stop", "drain"):
            return None
        if verb != "restart" or not self._desired_config.job.entrypoint.target:
            raise commands.CommandRejected(f"no job is running: {rest.reason}")
        self._rerun_requested = True
        self._replace_agent()
        return {
            "order": verb,
            "node": self._desired_config.job.rendezvous.node_name,
            "generation": 0,
        }

    def _on_stop_signal(self, number: int) -> None:
        is_draining = (
            self._is_replacing_agent or self._daemon.agent.node.leave_result
        ) and not self._is_stopping
        self._is_stopping = True
        self._notifier.send("STOPPING=1")
        if not is_draining:  # a second request would cut the save short
            self._daemon.agent.emit(StopRequested(number))

    def _replace_agent(self) -> None:
        node = self._daemon.agent.node
        if not (self._is_replacing_agent or node.leave_result):
            self._is_replacing_agent = True
            if not node.result:
                self._daemon.agent.emit(StopRequested(signal.SIGTERM))

    async def _notify_periodically(self) -> None:
        notifier, is_ready = self._notifier, False
        while True:
            if self._daemon.agent.is_alive:
                line = escape_controls(format_status_line(self._daemon.cached_status())).replace(
                    "\n", " "
                )
                news = ["WATCHDOG=1", f"STATUS={line[:300]}"]
                news += [_EXTEND_TIMEOUT] if self._is_stopping else [] if is_ready else ["READY=1"]
                is_ready = notifier.send(*news) or is_ready
            period_s = min(_STATUS_INTERVAL_S, (notifier.watchdog_s or 60) / 4)
            await asyncio.sleep(period_s if is_ready else 0.02)

    async def _reload_on_request(self) -> None:
        daemon = self._daemon
        while await self._reload_requested.wait():
            self._reload_requested.clear()
            try:
                config = await run_in_thread(
                    lambda: toml_file.load_and_check_secret(self._config_path, os.environ),
                    _CONFIG_READ_TIMEOUT_S,
                    "reading the config",
                )
                with toml_file.errors_as_toml_keys(self._config_path):
                    self._apply_config(config)
            except (UsageError, OSError) as error:
                daemon.config_problem = str(error)
                daemon.log_event("config_refused", {"reason": daemon.config_problem})

    def _apply_config(self, new: DaemonConfig) -> None:
        daemon, old = self._daemon, self._desired_config
        if new.state_dir != old.state_dir:
            raise UsageError("a new --state-dir takes a restart of the service, not a reload")
        daemon.metrics_server.rebind(daemon.config, new)
        daemon.config = replace(daemon.config, metrics_addr=new.metrics_addr)
        daemon.agent.reload(new.job)
        restarts = (_non_reloadable_settings(new.job), new.job_digest) != (
            _non_reloadable_settings(old.job),
            old.job_digest,
        )
        self._desired_config, daemon.config_problem = new, None
        daemon.log_event("config_reloaded", {"restarts": restarts})
        if restarts:
            self._replace_agent()


def _idle_spec(spec: JobSpec) -> JobSpec:
    old, settings = spec.rendezvous, JobSettings(nproc_per_node=spec.local_world_size)
    cluster = RendezvousSpec(old.job_id, old.node_name, settings, health=old.health, is_idle=True)
    return replace(spec, rendezvous=cluster, resume=None, master_addr="localhost", master_port=0)


def _non_reloadable_settings(spec: JobSpec) -> JobSpec:
    """Without what a running engine can take over, and the id that a lone job draws at random."""
    job_id = "" if spec.rendezvous.is_standalone else spec.rendezvous.job_id
    return replace(
        spec, on_incident=None, rendezvous=replace(spec.rendezvous, health=None, job_id=job_id)
    )
