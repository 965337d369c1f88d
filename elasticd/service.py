"""`elasticd serve`: runs the configured job, and watches the node before and after it."""

import asyncio
import contextlib
import logging
import os
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

from elasticd import config_file, orders
from elasticd.agent.core.events import StopRequested
from elasticd.agent.core.record import EXIT_STOPPED, Job, JobState, Verdict
from elasticd.agent.core.settings import Settings
from elasticd.agent.offload import in_thread
from elasticd.agent.snapshots.depot import Depot
from elasticd.agent.spec import ClusterSpec, JobSpec
from elasticd.config import Config
from elasticd.daemon import Daemon
from elasticd.errors import UsageError
from elasticd.notify import Notifier
from elasticd.status import headline
from elasticd.text import printable

log = logging.getLogger(__name__)

_STATUS_S = 1.0
_READ_S = 600.0
_FIRST_RETRY_S, _MAX_RETRY_S = 1.0, 60.0
_MORE_TIME = "EXTEND_TIMEOUT_USEC=60000000"


def serve(path: Path) -> int:
    notifier = Notifier()
    config = config_file.load_checked(path, os.environ)
    with config_file.naming_keys(path), contextlib.closing(Daemon(config, True)) as daemon:
        asyncio.run(_Service(path, daemon, notifier).run())
    return EXIT_STOPPED


class _Service:
    def __init__(self, path: Path, daemon: Daemon, notifier: Notifier) -> None:
        self._path = path
        self._daemon = daemon
        self._notifier = notifier
        self._depot = Depot(notifier.stored, notifier.keep)
        self._wanted = daemon.config
        self._setback: Verdict | None = None  # this node could not take part, and will try again
        self._is_stopping = self._is_swapping = self._runs_again = False
        self._reload_wanted = asyncio.Event()
        daemon.intercept = self._intercept

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reload_wanted.set)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1):
            loop.add_signal_handler(number, self._stop, number)
        async with self._daemon.faces():
            chores = [loop.create_task(c) for c in (self._report(), self._reload_on_request())]
            try:
                await self._run_engines()
            finally:
                for chore in chores:
                    chore.cancel()

    async def _run_engines(self) -> None:
        retry_s, loop = _FIRST_RETRY_S, asyncio.get_running_loop()
        while not self._is_stopping:
            is_idle, began = self._engage(), loop.time()
            retry = loop.call_later(retry_s, self._swap) if self._setback else None
            verdict = await self._daemon.supervise()
            if retry:
                retry.cancel()
                retry_s = min(2 * retry_s, _MAX_RETRY_S)
            elif loop.time() > began + _MAX_RETRY_S:  # the last setback is long past
                retry_s = _FIRST_RETRY_S
            self._setback = None
            if verdict.state is JobState.STOPPED and not self._is_swapping:
                return  # on the order of elasticctl
            if verdict.state is JobState.FAILED and not (is_idle or self._is_finished()):
                self._setback = verdict

    def _engage(self) -> bool:
        """Returns whether the new engine is idle."""
        daemon, config, rest = self._daemon, self._wanted, self._rest()
        self._is_swapping = self._runs_again = False
        self._depot.open_for("" if rest and not self._setback else config.digest)
        if rest is None:
            try:
                os.chdir(config.directory or "/")
                daemon.rest = None
                daemon.engage(config, self._depot)
                return False
            except (OSError, UsageError) as error:
                log.error("cannot start the job: %s", error)
                self._setback = Verdict(JobState.FAILED, 1, str(error))
                return self._engage()
        daemon.rest = rest
        daemon.engage(replace(config, job=_idle(config.job)))
        return True

    def _rest(self) -> Job | None:
        """How things stand, if there is nothing to run now."""
        record = self._daemon.stored.memory.record
        if not self._wanted.job.command.target:
            return Job("", state=JobState.WAITING, reason="no job is configured")
        if self._setback:
            return Job("", state=JobState.WAITING, reason=f"to try again: {self._setback.reason}")
        if record and self._is_finished() and not self._runs_again:
            mend = "`elasticctl restart` runs it again"
            return replace(record.job, reason=f"{record.job.reason}; {mend}")
        return None

    def _is_finished(self) -> bool:
        return self._daemon.stored.finished == self._wanted.digest

    def _intercept(self, verb: str) -> dict[str, Any] | None:
        rest = self._daemon.rest
        if rest is None or verb in ("quarantine", "release", "stop", "drain"):
            return None
        if verb != "restart" or not self._wanted.job.command.target:
            raise orders.Refused(f"no job is running: {rest.reason}")
        self._runs_again = True
        self._swap()
        return {"order": verb, "node": self._wanted.job.cluster.node_name, "generation": 0}

    def _stop(self, number: int) -> None:
        is_draining = (
            self._is_swapping or self._daemon.engine.node.leaving
        ) and not self._is_stopping
        self._is_stopping = True
        self._notifier.send("STOPPING=1")
        if not is_draining:  # a second request would cut the save short
            self._daemon.engine.emit(StopRequested(number))

    def _swap(self) -> None:
        node = self._daemon.engine.node
        if not (self._is_swapping or node.leaving):
            self._is_swapping = True
            if not node.verdict:
                self._daemon.engine.emit(StopRequested(signal.SIGTERM))

    async def _report(self) -> None:
        notifier, is_ready = self._notifier, False
        while True:
            if self._daemon.engine.is_alive:
                line = printable(headline(self._daemon.known_status())).replace("\n", " ")
                news = ["WATCHDOG=1", f"STATUS={line[:300]}"]
                news += [_MORE_TIME] if self._is_stopping else [] if is_ready else ["READY=1"]
                is_ready = notifier.send(*news) or is_ready
            period_s = min(_STATUS_S, (notifier.watchdog_s or 60) / 4)
            await asyncio.sleep(period_s if is_ready else 0.02)

    async def _reload_on_request(self) -> None:
        daemon = self._daemon
        while await self._reload_wanted.wait():
            self._reload_wanted.clear()
            try:
                config = await in_thread(
                    lambda: config_file.load_checked(self._path, os.environ),
                    _READ_S,
                    "reading the config",
                )
                with config_file.naming_keys(self._path):
                    self._apply(config)
            except (UsageError, OSError) as error:
                daemon.config_problem = str(error)
                daemon.note("config_refused", {"reason": daemon.config_problem})

    def _apply(self, new: Config) -> None:
        daemon, old = self._daemon, self._wanted
        if new.state_dir != old.state_dir:
            raise UsageError("a new --state-dir takes a restart of the service, not a reload")
        daemon.metrics_port.move(daemon.config, new)
        daemon.config = replace(daemon.config, metrics_addr=new.metrics_addr)
        daemon.engine.retune(new.job)
        restarts = (_fixed(new.job), new.digest) != (_fixed(old.job), old.digest)
        self._wanted, daemon.config_problem = new, None
        daemon.note("config_reloaded", {"restarts": restarts})
        if restarts:
            self._swap()


def _idle(spec: JobSpec) -> JobSpec:
    old, settings = spec.cluster, Settings(nproc_per_node=spec.workers)
    cluster = ClusterSpec(old.job_id, old.node_name, settings, health=old.health, is_idle=True)
    return replace(spec, cluster=cluster, resumption=None, master_addr="localhost", master_port=0)


def _fixed(spec: JobSpec) -> JobSpec:
    """Without what a running engine can take over, and the id that a lone job draws at random."""
    job_id = "" if spec.cluster.is_alone else spec.cluster.job_id
    return replace(
        spec, on_incident=None, cluster=replace(spec.cluster, health=None, job_id=job_id)
    )
