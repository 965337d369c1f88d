"""Puts the agent together with its faces: journal, console, control socket and metrics."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from elasticd import __version__, api, journal, state_dir, storage
from elasticd.agent.cluster import network
from elasticd.agent.cluster.client import identify
from elasticd.agent.core.actions import Memory, Note
from elasticd.agent.core.events import StopRequested
from elasticd.agent.core.record import JobState, Verdict, closed
from elasticd.agent.engine import Engine
from elasticd.agent.offload import unix_time
from elasticd.agent.workers.console import Console
from elasticd.agent.workers.logs import Consoles
from elasticd.config import Config
from elasticd.errors import UsageError
from elasticd.metrics import Metrics
from elasticd.narrate import narrate
from elasticd.state_dir import StateDir
from elasticd.status import status_of
from elasticd.storage import JobFile
from elasticd.text import printable

log = logging.getLogger(__name__)

_FLUSH_S = 5.0
_NO_NEWS = ("channel_cleanup", "xid_notice", "pcie_corrected", "cgroup_oom", "host_oom", "disk_low")


def run(config: Config) -> int:
    """Supervises the job to its end, and returns the exit status."""
    spec = config.job
    command = repr((os.getcwd(), spec.cluster.node_name, spec.command))
    home = state_dir.claim(config.state_dir, spec.name, command)
    job = _recall(config, storage.load_job(home))
    _check_folders(config, home)
    threading.Thread(target=state_dir.prune, name="prune", daemon=True).start()
    stdout = Console(1)
    consoles = Consoles(stdout, stdout if os.path.sameopenfile(1, 2) else Console(2))
    logger = logging.getLogger("elasticd")
    logger.addHandler(_ConsoleHandler(consoles.stderr))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)  # a client's bad request is not news
    try:
        return asyncio.run(_supervise(config, home, job, consoles))
    finally:
        home.remove_socket()
        consoles.stdout.flush(_FLUSH_S)
        consoles.stderr.flush(_FLUSH_S)


def _recall(config: Config, stored: JobFile) -> JobFile:
    cluster, record = config.job.cluster, stored.memory.record
    fresh = Memory(quarantine=stored.memory.quarantine)  # that is the node's, whatever the job
    if not cluster.is_alone:
        rendezvous = json.dumps([cluster.job_id, cluster.endpoints, vars(cluster.settings)])
        return stored if stored.rendezvous == rendezvous else JobFile(rendezvous, memory=fresh)
    # Someone who only types the same command again expects a fresh budget, as with torchrun.
    if record and not (config.state_dir and record.settings == cluster.settings):
        return JobFile(memory=replace(fresh, record=closed(record), committed=True))
    return JobFile(memory=stored.memory)


async def _supervise(config: Config, home: StateDir, job: JobFile, consoles: Consoles) -> int:
    daemon = _Daemon(config, home, job, consoles)
    for name in {*config.job.stop_signals, "SIGUSR1"}:  # schedulers warn of preemption with that
        number = signal.Signals[name]
        if number is signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue  # under nohup
        asyncio.get_running_loop().add_signal_handler(
            number, daemon.engine.emit, StopRequested(number)
        )
    return await daemon.run()


class _Daemon:
    def __init__(self, config: Config, home: StateDir, job: JobFile, consoles: Consoles) -> None:
        self._config = config
        self._home = home
        self._consoles = consoles
        self._storage = storage.Storage(home)
        try:
            identity = identify(config.job.cluster, job.peer_port)
        except OSError as error:
            raise UsageError(f"--rdzv-conf peer_port: {error}") from None
        self._job = replace(job, peer_port=network.split(identity.me.address)[1])
        self.engine = engine = Engine(
            config.job, identity, job.memory, home.logs, consoles, self._note, self._remember
        )
        self._metrics = Metrics(
            lambda: status_of(config.job.name, engine.node, engine.known_nodes()), identity.me.name
        )
        self._last: dict[str, journal.Entry] = {}  # by type

    async def run(self) -> int:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._storage.flush, _FLUSH_S)
            listener = _listen_for_metrics(self._config)
            started = {
                "job": self._config.job.name,
                "version": __version__,
                "pid": os.getpid(),
                "state_dir": str(self._home.path),
                "metrics_port": listener and listener.getsockname()[1],
            }
            record = self._job.memory.record
            generation = record.job.generation if record else 0
            self._note(Note(round(unix_time(), 6), "agent_started", generation, started))
            control = api.control_app(self.engine, self._status, self._storage.entries)
            stack.push_async_callback((await api.serve(control, self._home.listen())).cleanup)
            if listener:
                metrics = await api.serve(api.metrics_app(self._metrics.registry), listener)
                stack.push_async_callback(metrics.cleanup)
            verdict = await self.engine.run()
            self._close_with(verdict)
            return verdict.exit_status

    async def _status(self) -> dict[str, Any]:
        described = await self.engine.all_nodes()
        return status_of(self._config.job.name, self.engine.node, described)

    def _remember(self, memory: Memory) -> asyncio.Future[None]:
        return self._storage.set_job(replace(self._job, memory=memory))

    def _note(self, note: Note) -> None:
        head = {"time": note.time, "type": note.type, "generation": note.generation}
        entry = {**head, "schema": journal.SCHEMA, **note.details} | head
        self._storage.add(entry)
        self._metrics.note(entry)
        if self._config.print_events:
            self._consoles.stderr.say(json.dumps(entry) + "\n")
        elif self._is_news(entry):
            log.info("%s", narrate(entry))
        self._last[note.type] = entry
        if note.type == "checkpoint":
            self._last.pop("checkpoint_failed", None)

    def _is_news(self, entry: journal.Entry) -> bool:
        """The console hears of each trouble once. The journal has everything."""
        last = self._last.get(entry["type"], {})
        match entry["type"]:
            case "checkpoint":
                return "checkpoint_failed" in self._last
            case "restored":  # after a fault, `recovered` says the same
                return "incident" not in self._last
            case "finding":  # the kernel's log has many lines about other tenants
                return entry["kind"] not in _NO_NEWS
            case "checkpoint_failed":
                return bool(entry["reason"] != last.get("reason"))
            case "incident":  # one that is the verdict is said at the end
                record = self.engine.node.record
                verdict = record.job.ending if record else None
                return verdict is None or entry.get("evidence") != verdict.reason
        return entry["type"] not in ("job_ended", "agent_ended")

    def _close_with(self, verdict: Verdict) -> None:
        """Said after the workers' last output, so that it is the last line."""
        log.info("%s", narrate(self._last.get("job_ended") or self._last["agent_ended"]))
        error_file = self._config.job.env.get("TORCHELASTIC_ERROR_FILE")
        if error_file and verdict.state is JobState.FAILED:
            # A platform that wraps torchrun reads the root cause from here.
            evidence = self._last.get("incident", {}).get("evidence", verdict.reason)
            extra = {"py_callstack": evidence, "timestamp": str(int(unix_time()))}
            message = {"message": evidence.partition("\n")[0], "extraInfo": extra}
            with contextlib.suppress(OSError):
                Path(error_file).write_text(json.dumps({"message": message}))


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.say(f"elasticd: {printable(self.format(record))}\n")


def _check_folders(config: Config, home: StateDir) -> None:
    folders = {"--state-dir": home.logs, "--log-dir": config.job.logs.log_dir}
    for flag, folder in folders.items():
        if folder is None or folder == Path(os.devnull):
            continue
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
                trial.write(b"\n")
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(f"cannot write in {folder} ({cause}): choose another {flag}") from None


def _listen_for_metrics(config: Config) -> socket.socket | None:
    if config.metrics_addr is None:
        return None
    host, port = config.metrics_addr
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = network.cause(error)
        problem = f"cannot serve metrics on {host}:{port} ({cause}): choose another --metrics-addr"
        if config.metrics_required:
            raise UsageError(problem) from None
        log.warning("%s", problem)
        return None
