"""Starts a generation's workers, and turns what they do into events for the core."""

import asyncio
import contextlib
import json
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent.channel import Channel, Switchboard
from elasticd.agent.core import events
from elasticd.agent.guest import wire
from elasticd.agent.offload import in_thread, unix_time
from elasticd.agent.snapshots.writer import Writer
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers import environment
from elasticd.agent.workers.environment import Place
from elasticd.agent.workers.logs import Logs
from elasticd.agent.workers.process import Launcher, Process, launch_by_exec
from elasticd.agent.workers.template import Template

_FILE_S = 2.0
_OUTPUT_S = 0.1
_FLUSH_S = 10.0
_LAST_LINES = 20
_MAX_ERROR_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Services:
    """What every worker of every generation is connected to."""

    spec: JobSpec
    switchboard: Switchboard
    logs: Logs
    template: Template
    writer: Writer
    emit: Callable[[events.Event], None]


class Worker(Process):
    """A process is told its place over its connection, so it is not tied to one generation."""

    def __init__(self, services: Services, place: Place, assignment: wire.Assign) -> None:
        super().__init__(services.switchboard)
        self.place = place
        self.assignment = assignment
        self._services = services
        self._emit = services.emit
        self._explained = False
        self._exit_report: asyncio.Task[None] | None = None
        self._logging: threading.Thread | None = None

    def on_start(self, pid: int) -> None:
        self._emit(events.WorkerStarted(self.place.rank, pid))

    def on_connect(self, channel: Channel) -> None:
        channel.send(self.assignment)

    def on_message(self, channel: Channel, message: wire.Message, fds: list[int]) -> None:
        rank = self.place.rank
        match message:
            case wire.Stepped(step):
                self._emit(events.WorkerStepped(rank, step))
            case wire.Resumed(step):
                self._emit(events.WorkerResumed(rank, step))
            case wire.Communicated():
                self._emit(events.WorkerCommunicated(rank))
            case wire.GaveUp(reason, status):
                self._emit(events.WorkerGaveUp(rank, reason[:4000], status))
            case wire.Raised(at, summary, place, traceback, printed):
                self._explained = bool(summary)
                self._log(printed)
                self._emit(events.WorkerRaised(rank, unix_time(at), summary, place, traceback))
            case wire.Imported():
                self._services.template.learn(message)
            case wire.NeedWriter(argv):
                self._services.writer.prepare(argv, channel)
            case wire.Save() if len(fds) == 1:
                self._services.writer.save(message, fds.pop(), channel)
        wire.close_all(fds)

    def on_exit(self, exit: wire.Exited) -> None:
        if exit.code in (0, -signal.SIGKILL, -signal.SIGTERM) or self._explained:
            self._emit(events.WorkerExited(self.place.rank, unix_time(exit.at), exit.code))
        else:
            self._exit_report = asyncio.create_task(self._explain(exit))

    def on_gone(self) -> None:
        gone = events.WorkerGone(self.place.rank)
        if self._exit_report and not self._exit_report.done():
            self._exit_report.add_done_callback(lambda _: self._emit(gone))
        else:
            self._emit(gone)

    def wait_for_logs(self) -> None:
        for output in self.outputs:
            output.ended.wait(_FLUSH_S)
        if self._logging:
            self._logging.join(_FLUSH_S)

    def _log(self, text: str) -> None:
        if text and self._logging is None:
            self._logging = threading.Thread(target=self.outputs[1].log_only, args=[text])
            self._logging.daemon = True
            self._logging.start()

    async def _explain(self, exit: wire.Exited) -> None:
        words = ""
        with contextlib.suppress(TimeoutError):
            words = await in_thread(self._last_words, _FILE_S, "reading an error file")
        self._emit(events.WorkerExited(self.place.rank, unix_time(exit.at), exit.code, words))

    def _last_words(self) -> str:
        if recorded := _recorded_traceback(self._services.logs.error_file(self.place)):
            return recorded
        stderr = self.outputs[1]
        stderr.ended.wait(_OUTPUT_S)
        return "\n".join(stderr.tail.strip().splitlines()[-_LAST_LINES:])


class Crew:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._workers: list[Worker] = []

    async def start(
        self, run: str, places: list[Place], store: tuple[str, int], fork: Launcher | None
    ) -> None:
        """Every worker is reported gone in the end, even if this raises."""
        spec, logs = self._services.spec, self._services.logs
        self._workers, starts = [], []
        for place, routes in zip(places, logs.worker_routes(places), strict=True):
            variables = environment.rank_variables(spec, place, store, logs.error_file(place))
            worker = Worker(self._services, place, wire.Assign(run, place.generation, variables))
            self._workers.append(worker)
            argv = environment.argv(spec.command, place.local_rank)
            env = environment.job_variables(spec) | variables
            starts.append(worker.start(argv, env, routes, fork or launch_by_exec))
        await asyncio.gather(*starts)

    def signal(self, number: int) -> None:
        for worker in self._workers:
            worker.signal(number)

    async def close(self) -> None:
        """Waits for the last of the workers' output."""
        self.signal(signal.SIGKILL)
        for worker in self._workers:
            if worker.gone.is_set():
                with contextlib.suppress(TimeoutError):
                    await in_thread(worker.wait_for_logs, _FLUSH_S, "writing the logs")


def _recorded_traceback(error_file: Path | None) -> str:
    """What torchelastic's `@record` wrote, if the script uses it."""
    if error_file is None:
        return ""
    try:
        with error_file.open("rb") as file:
            record = json.loads(file.read(_MAX_ERROR_FILE_BYTES))
        return str(record["message"]["extraInfo"]["py_callstack"])[-32_000:]
    except (OSError, ValueError, KeyError, TypeError):
        return ""
