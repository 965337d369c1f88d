"""One worker. It turns what the process does into events for the core."""

import asyncio
import contextlib
import functools
import itertools
import json
import logging
import re
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from elasticd.agent.channel import Channel, Switchboard
from elasticd.agent.core import events
from elasticd.agent.core.blame import has_lost_a_peer
from elasticd.agent.core.vitals import Group
from elasticd.agent.guest import wire
from elasticd.agent.health.processes import place_of
from elasticd.agent.offload import in_thread, unix_time
from elasticd.agent.snapshots.steward import Steward
from elasticd.agent.spec import JobSpec
from elasticd.agent.workers import arguments
from elasticd.agent.workers.environment import Place
from elasticd.agent.workers.logs import Logs
from elasticd.agent.workers.output import Route
from elasticd.agent.workers.process import Process
from elasticd.agent.workers.template import Template

log = logging.getLogger(__name__)

_ANSWER_S = 1.0
_FILE_S = 2.0
_OUTPUT_S = 0.1
FLUSH_S = 10.0
_LAST_LINES = 20
_MAX_GROUPS = 64
_MAX_ERROR_FILE_BYTES = 1 << 20
_GROUPS = TypeAdapter(tuple[Group, ...])
# After one of these, NCCL's watchdog sleeps for a minute before it ends the process.
_NCCL_GIVES_UP = re.compile(
    rb"Watchdog caught collective operation timeout|found async exception|watchdog got stuck"
    rb"|(Exception \(either an error or timeout\)|failure) detected by watchdog"
    rb"|(Observed flight recorder|Received a) dump signal|NCCL WARN NET/IB ?:.*Got completion"
)


@dataclass(frozen=True)
class Services:
    """What every worker of every generation is connected to."""

    spec: JobSpec
    switchboard: Switchboard
    logs: Logs
    template: Template
    steward: Steward
    emit: Callable[[events.Event], None]


class Worker(Process):
    """A process is told its place over its connection, so it is not tied to one generation."""

    def __init__(self, services: Services, place: Place, assignment: wire.Assign) -> None:
        super().__init__(services.switchboard)
        self.place = place
        self.assignment = assignment
        self._services = services
        self._emit = services.emit
        self._loop = asyncio.get_running_loop()
        self._tickets = itertools.count(1)
        self._answers: dict[int, asyncio.Future[wire.Looked]] = {}
        self._asked_at: float | None = None  # while the probe owes an answer
        self._logged_at = 0.0
        self._explained = False
        self._exit_report: asyncio.Task[None] | None = None
        self._logging: threading.Thread | None = None
        self._harness: Channel | None = None  # of its `restartable` function, until it unwinds
        self._unwinding: Channel | None = None

    def unwind(self) -> None:
        if harness := self._harness:
            self._harness, self._unwinding = None, harness
            harness.send(wire.Unwind())

    def reassign(self, assignment: wire.Assign, routes: list[Route]) -> None:
        self.assignment, self._explained = assignment, False
        for output, route in zip(self.outputs, routes, strict=True):
            output.reroute(replace(route, scan=self.scan))
        if self._unwinding:
            self._unwinding.send(assignment)

    def look(self, deep: bool) -> None:
        if self._asked_at is None and self._has_probe():
            self._asked_at = time.monotonic()
            self.send(wire.Look(0, deep, ""))

    async def ask(self, record_file: Path | None) -> wire.Looked | None:
        """For all its stacks. A probe that is known to be silent is not waited for."""
        if not self._has_probe() or (self._asked_at and time.monotonic() > self._asked_at + 1):
            return None
        ticket, self._asked_at = next(self._tickets), self._asked_at or time.monotonic()
        answer = self._answers[ticket] = self._loop.create_future()
        self.send(wire.Look(ticket, record_file is not None, str(record_file or "")))
        await asyncio.wait([answer], timeout=_ANSWER_S)
        self._answers.pop(ticket, None)
        return answer.result() if answer.done() else None

    def scan(self, output: bytes) -> None:
        """Runs in the threads that carry the output."""
        found = b"NCCL" in output and _NCCL_GIVES_UP.search(output)
        if found and time.monotonic() > self._logged_at + 1:
            self._logged_at = time.monotonic()
            line = output[output.rfind(b"\n", 0, found.start()) + 1 :].partition(b"\n")[0]
            text = line[:1000].decode(errors="replace").strip()
            event = events.WorkerLogged(self.place.rank, unix_time(), text)
            with contextlib.suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(lambda: self.exit or self._emit(event))

    def on_start(self, pid: int) -> None:
        self._emit(events.WorkerStarted(self.place.rank, pid))

    def on_connect(self, channel: Channel) -> None:
        channel.send(self.assignment)

    def on_message(self, channel: Channel, message: wire.Message, fds: list[int]) -> None:
        rank = self.place.rank
        match message:
            case wire.Stepped(step, stalled_s):
                self._emit(events.WorkerStepped(rank, step, stalled_s or 0))
            case wire.Resumed(step, tier):
                self._emit(events.WorkerResumed(rank, step, tier))
                self._services.steward.hear(self.place, channel, message, fds)
            case wire.Saved(step):
                self._emit(events.WorkerSaved(rank, step))
            case wire.Communicated(completed):
                self._emit(events.WorkerCommunicated(rank, completed))
            case wire.Paced(outside, starved, groups):
                self._emit(events.WorkerPaced(rank, outside, starved, tuple(groups)))
            case wire.Looked():
                self._hear_probe(message)
            case wire.PhaseBegan(token, name, timeout_s):
                self._emit(events.PhaseBegan(rank, token, name[:100], timeout_s))
            case wire.PhaseEnded(token):
                self._emit(events.PhaseEnded(rank, token))
            case wire.Finished():
                self._emit(events.WorkerFinished(rank))
            case wire.GaveUp(reason, status):
                self._emit(events.WorkerGaveUp(rank, reason[:4000], status))
            case wire.Raised(at, summary, place, traceback, printed):
                self._explained = bool(summary)
                self._log(printed)
                self._emit(events.WorkerRaised(rank, unix_time(at), summary, place, traceback))
            case wire.Entered() | wire.Faltered() | wire.Unwound() | wire.Unfit() | wire.Forget():
                self._hear_harness(channel, message)
            case wire.Imported():
                self._services.template.learn(message)
            case _:
                self._services.steward.hear(self.place, channel, message, fds)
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
            output.ended.wait(FLUSH_S)
        if self._logging:
            self._logging.join(FLUSH_S)

    def _has_probe(self) -> bool:
        """It is the first to connect."""
        return self._services.spec.command.is_python and bool(self.line and not self.line.closed)

    def _hear_harness(self, channel: Channel, message: wire.Message) -> None:
        rank = self.place.rank
        match message:
            case wire.Entered() if arguments.differ_by_generation(self._services.spec):
                self._emit(events.WorkerUnfit(rank, "its arguments change with each generation"))
            case wire.Entered(timeout_s):
                self._harness, self._unwinding = channel, None
                self._emit(events.WorkerEntered(rank, timeout_s))
            case wire.Faltered(at, summary, traceback) if self._harness and has_lost_a_peer(
                traceback
            ):
                self._emit(events.WorkerRaised(rank, unix_time(at), summary, "", traceback, True))
            case wire.Faltered() if not self._unwinding:
                channel.send(wire.Raise())
            case wire.Unfit(reason):
                self._emit(events.WorkerUnfit(rank, reason[:300]))
            case wire.Unwound() if self._has_probe():
                self.send(wire.Forget())
            case wire.Unwound() | wire.Forget():
                self._services.steward.evict(self.place.local_rank)
                self._emit(events.WorkerUnwound(rank))

    def _hear_probe(self, looked: wire.Looked) -> None:
        self._asked_at = None
        if answer := self._answers.pop(looked.ticket, None):
            answer.set_result(looked)
        if looked.deep or not looked.ticket:
            place = place_of(looked.threads[0]["frames"]) if looked.threads else ""
            groups = _GROUPS.validate_python(looked.groups[:_MAX_GROUPS]) if looked.deep else None
            rank = self.place.rank
            self._emit(events.WorkerLooked(rank, looked.waiting, place, looked.debugged, groups))
        if looked.blind:
            _warn_once(
                "torch's flight recorder is off or missing: hangs are judged by stacks alone"
            )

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


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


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
