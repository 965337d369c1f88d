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
from dataclasses import replace
from pathlib import Path
from typing import Any

from elasticd import __version__, api, chronicle, journal, orders, registry, secret_file, storage
from elasticd.agent.cluster import network
from elasticd.agent.cluster.client import identify
from elasticd.agent.core import goodput
from elasticd.agent.core.actions import Memory, Note
from elasticd.agent.core.record import Job, JobState, Verdict, closed
from elasticd.agent.engine import Engine
from elasticd.agent.files import PRIVATE_FOLDER
from elasticd.agent.offload import in_thread, unix_time
from elasticd.agent.snapshots.depot import Depot
from elasticd.agent.spec import JobSpec
from elasticd.command_identity import with_command
from elasticd.config import Config
from elasticd.errors import UsageError
from elasticd.http_server import Server
from elasticd.metrics import Metrics
from elasticd.metrics_port import MetricsPort
from elasticd.state_dir import StateDir
from elasticd.status import readiness, status_of
from elasticd.storage import JobFile
from elasticd.voice import Voice

log = logging.getLogger(__name__)

_FLUSH_S = 5.0
_CHRONICLE_S, _STUCK_DISK_S = 0.5, 600.0
_OF_THE_NODE = ("incident", "finding", "quarantined", "released")


class Daemon:
    engine: Engine

    def __init__(self, config: Config, is_service: bool = False) -> None:
        spec = config.job
        command = repr((os.getcwd(), spec.cluster.node_name, spec.command))
        self.home = home = registry.claim(config.state_dir, spec.name, command)
        self.config = config
        self.stored = storage.load_job(home)
        check_folders(config, home)
        threading.Thread(target=registry.prune, args=[home], name="prune", daemon=True).start()
        self.voice = Voice(config.print_events, use_journal=is_service)
        self.rest: Job | None = None  # what an idle engine's status shows as the job
        self.config_problem: str | None = None
        self.intercept: Callable[[str], dict[str, Any] | None] = lambda verb: None
        self._storage = storage.Storage(home)
        self._chronicle = chronicle.Chronicle(home)
        self._kept = chronicle.read_account(home)
        self._metrics = Metrics(lambda: self.engine, self.known_status)
        self.metrics_port = MetricsPort(
            lambda: api.metrics_app(
                self._metrics.registry,
                lambda: self.engine.is_alive,
                lambda: readiness(self.engine.node),
            )
        )

    @contextlib.asynccontextmanager
    async def faces(self) -> AsyncIterator[None]:
        """An engine has to be made before anything is awaited within."""
        port, control = self.metrics_port.open(self.config), self.home.listen()
        started = {
            "job": self.config.job.name,
            "version": __version__,
            "pid": os.getpid(),
            "state_dir": str(self.home.path),
            "metrics_port": port,
        }
        self.note("agent_started", started)
        server = Server(api.control_app(self), control)
        keeping = asyncio.create_task(self._keep_chronicle())
        try:
            yield
        finally:
            keeping.cancel()
            await asyncio.gather(server.close(), self.metrics_port.close())
            self._storage.flush(_FLUSH_S)

    def close(self) -> None:
        self.home.remove_socket()
        self.voice.drain(_FLUSH_S)

    def engage(self, config: Config, depot: Depot | None = None) -> Engine:
        spec, job = _ready_to_join(config), _recall(config, self.stored)
        try:
            identity = identify(spec.cluster, job.peer_port)
        except OSError as error:
            raise UsageError(f"--rdzv-conf peer_port: {error}") from None
        job = replace(job, peer_port=network.split(identity.me.address)[1])

        def remember(memory: Memory) -> asyncio.Future[None]:
            if spec.cluster.is_idle:
                memory = replace(self.stored.memory, quarantine=memory.quarantine)
                self.stored = replace(self.stored, memory=memory)
            else:
                verdict = engine.node.record and engine.node.record.job.verdict
                is_over = verdict and verdict.state is not JobState.STOPPED
                self.stored = replace(job, memory=memory, finished=config.digest if is_over else "")
            return self._storage.set_job(self.stored)

        self.config = config
        self.voice.last.clear()
        if spec.cluster.settings.max_restarts == 0:
            log.warning("recovery is off, since --max-restarts is 0: the first crash ends the job")
        self.engine = engine = Engine(
            spec,
            identity,
            job.memory,
            self.home.logs,
            self.voice.consoles,
            self._hear,
            remember,
            depot,
        )
        if self._kept and self._kept[0] == config.digest and config.state_dir:
            engine.node.known.account = goodput.interrupted(self._kept[1])
        return engine

    async def supervise(self) -> Verdict:
        verdict = await self.engine.run()
        await self._write_chronicle(_FLUSH_S, is_last=True)
        if not self.config.job.cluster.is_idle:
            self.voice.conclude()
        return verdict

    def note(self, kind: str, details: dict[str, Any]) -> None:
        self._write(Note(round(unix_time(), 6), kind, self._generation(), details), None)

    def known_status(self) -> dict[str, Any]:
        return self._status(self.engine.inquiry.known_nodes())

    async def status(self) -> dict[str, Any]:
        return self._status(await self.engine.inquiry.all_nodes())

    async def order(self, verb: str, details: dict[str, Any]) -> dict[str, Any]:
        return self.intercept(verb) or await orders.carry_out(self.engine, verb, details)

    def events(self) -> list[journal.Entry]:
        return list(self._storage.entries)

    def history(self) -> list[chronicle.Point]:
        return self._chronicle.points

    def _status(self, described: dict[str, Any]) -> dict[str, Any]:
        account = self.engine.node.known.account
        if self.rest:
            account = self._kept[1] if self._kept and self.rest.verdict else None
        status = status_of(self.config.job.name, self.engine.node, described, account, self.rest)
        status["daemon"]["config_problem"] = self.config_problem
        return status

    def _generation(self) -> int:
        record = self.stored.memory.record
        return record.job.generation if record else 0

    def _hear(self, note: Note) -> None:
        record = self.engine.node.record
        if self.config.job.cluster.is_idle:
            if note.type in _OF_THE_NODE:
                self._write(replace(note, generation=self._generation()), None)
            return
        if note.type == "generation" and record and record.job.generation == note.generation:
            names = [member.peer.name for member in record.members if member.active]
            note = replace(note, details=note.details | {"nodes": names})
        self._write(note, record.job.ending if record else None)

    def _write(self, note: Note, ending: Verdict | None) -> None:
        head = {"time": note.time, "type": note.type, "generation": note.generation}
        entry = {**head, "schema": journal.SCHEMA, **note.details} | head
        self._storage.add(entry)
        self._metrics.note(entry)
        # On a joining node's console, the job's earlier events would read as this node's own.
        if self.config.print_events or not note.is_history:
            self.voice.tell(entry, ending.reason if ending else None)

    async def _keep_chronicle(self) -> None:
        while True:
            await asyncio.sleep(_CHRONICLE_S)
            await self._write_chronicle(_STUCK_DISK_S, is_last=False)

    async def _write_chronicle(self, patience_s: float, is_last: bool) -> None:
        account = self.engine.node.known.account
        if account and not self.config.job.cluster.is_idle:
            self._kept = kept = (self.config.digest, account.until(unix_time()))
            self._chronicle.add(kept[1])
            with contextlib.suppress(TimeoutError):
                await in_thread(
                    lambda: self._chronicle.write(*kept, is_last), patience_s, "saving goodput"
                )


def _ready_to_join(config: Config) -> JobSpec:
    """Reads the secret and the script. A service does so at each try, and so sees a new secret."""
    spec = config.job
    cluster = with_command(secret_file.with_secret(spec.cluster), spec.command, config.directory)
    if cluster.is_alone:
        network.choose_interface(spec.master_addr, for_other_hosts=False)
    return replace(spec, cluster=cluster)


def _recall(config: Config, stored: JobFile) -> JobFile:
    cluster, record = config.job.cluster, stored.memory.record
    fresh = Memory(quarantine=stored.memory.quarantine)  # that is the node's, whatever the job
    if cluster.is_idle:
        return JobFile(memory=fresh)
    if not cluster.is_alone:
        rendezvous = json.dumps([cluster.job_id, cluster.endpoints])
        # In a file of release 0.1.0 the list goes on with the settings, which the core compares.
        is_same = stored.rendezvous.startswith(rendezvous.removesuffix("]"))
        return stored if is_same else JobFile(rendezvous, memory=fresh)
    # Someone who only types the same command again expects a fresh budget, as with torchrun.
    if record and not (config.state_dir and record.settings == cluster.settings):
        return JobFile(memory=replace(fresh, record=closed(record), committed=True))
    return JobFile(memory=stored.memory)


def check_folders(config: Config, home: StateDir) -> None:
    folders = {"--state-dir": home.logs, "--log-dir": config.job.logs.log_dir}
    for flag, folder in folders.items():
        if folder is None or folder == Path(os.devnull):
            continue
        try:
            # --log-dir may hold the job's other output too. Our folders within it are private.
            mode = PRIVATE_FOLDER if folder == home.logs else 0o777
            folder.mkdir(mode, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
                trial.write(b"\n")
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(f"cannot write in {folder} ({cause}): choose another {flag}") from None
