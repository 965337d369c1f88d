"""Puts the agent together with its faces: journal, console, control socket and metrics."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from pathlib import Path

from elasticd import __version__, api, journal, state_dir, storage
from elasticd.agent.core.actions import Record
from elasticd.agent.core.events import StopRequested
from elasticd.agent.core.job import Job, JobState, Verdict, carry_on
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
from elasticd.text import printable

log = logging.getLogger(__name__)

_FLUSH_S = 5.0


def run(config: Config) -> int:
    """Supervises the job to its end, and returns the exit status."""
    spec = config.job
    identity = repr((os.getcwd(), spec.node_name, spec.command))
    home = state_dir.claim(config.state_dir, spec.name, identity)
    # Someone who only types the same command again expects a fresh budget, as with torchrun.
    job = carry_on(storage.load_job(home), secrets.token_hex(6), resume=bool(config.state_dir))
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


async def _supervise(config: Config, home: StateDir, job: Job, consoles: Consoles) -> int:
    daemon = _Daemon(config, home, job, consoles)
    for name in config.job.stop_signals:
        number = signal.Signals[name]
        if number is signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue  # under nohup
        asyncio.get_running_loop().add_signal_handler(
            number, daemon.engine.emit, StopRequested(number)
        )
    return await daemon.run()


class _Daemon:
    def __init__(self, config: Config, home: StateDir, job: Job, consoles: Consoles) -> None:
        self._config = config
        self._home = home
        self._consoles = consoles
        self._storage = storage.Storage(home)
        self.engine = Engine(
            config.job, job, home.logs, consoles, self._record, self._storage.set_job
        )
        self._metrics = Metrics(lambda: status_of(self.engine))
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
            self._record(Record("agent_started", self.engine.node.job.generation, started))
            control = api.control_app(lambda: status_of(self.engine), self._storage.entries)
            stack.push_async_callback((await api.serve(control, self._home.listen())).cleanup)
            if listener:
                metrics = await api.serve(api.metrics_app(self._metrics.registry), listener)
                stack.push_async_callback(metrics.cleanup)
            verdict = await self.engine.run()
            self._close_with(verdict)
            return verdict.exit_status

    def _record(self, record: Record) -> None:
        head = {"time": round(unix_time(), 6), "type": record.type, "generation": record.generation}
        entry = {**head, "schema": journal.SCHEMA, **record.details}
        self._storage.add(entry)
        self._metrics.note(entry)
        if self._config.print_events:
            self._consoles.stderr.say(json.dumps(entry) + "\n")
        elif self._is_news(entry):
            log.info("%s", narrate(entry))
        self._last[record.type] = entry
        if record.type == "checkpoint":
            self._last.pop("checkpoint_failed", None)

    def _is_news(self, entry: journal.Entry) -> bool:
        """The console hears of each trouble once. The journal has everything."""
        last = self._last.get(entry["type"], {})
        match entry["type"]:
            case "checkpoint":
                return "checkpoint_failed" in self._last
            case "checkpoint_failed":
                return bool(entry["reason"] != last.get("reason"))
            case "incident":  # one that is the verdict is said at the end
                verdict = self.engine.node.job.verdict
                return verdict is None or entry["evidence"] != verdict.reason
        return bool(entry["type"] != "job_ended")

    def _close_with(self, verdict: Verdict) -> None:
        """Said after the workers' last output, so that it is the last line."""
        log.info("%s", narrate(self._last["job_ended"]))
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
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        problem = f"cannot serve metrics on {host}:{port} ({cause}): choose another --metrics-addr"
        if config.metrics_required:
            raise UsageError(problem) from None
        log.warning("%s", problem)
        return None
