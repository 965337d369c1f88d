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
from dataclasses import dataclass
from pathlib import Path

import msgspec

from elasticd.agent.aio import run_in_thread, unix_time
from elasticd.agent.core import events
from elasticd.agent.core.diagnosis.root_cause import is_lost_peer_error
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.telemetry import ProcessGroupState
from elasticd.agent.logs.pump import OutputRoute
from elasticd.agent.logs.router import LogRouter
from elasticd.agent.process.forkserver import ForkServer
from elasticd.agent.process.ipc_server import IpcChannel, IpcServer
from elasticd.agent.process.process import ManagedProcess
from elasticd.agent.runtime.ipc import framing, helper_messages, worker_messages
from elasticd.agent.snapshots.manager import SnapshotManager
from elasticd.agent.spec import JobSpec, RankInfo
from elasticd.agent.workers import arguments
from elasticd.agent.workers.process_stats import source_location

log = logging.getLogger(__name__)

_PROBE_TIMEOUT_S = 1.0
_ERROR_FILE_TIMEOUT_S = 2.0
_STDERR_WAIT_S = 0.1
LOG_FLUSH_TIMEOUT_S = 10.0
_STDERR_TAIL_LINES = 20
_MAX_GROUPS = 64
_MAX_ERROR_FILE_BYTES = 1 << 20
# After one of these, NCCL's watchdog sleeps for a minute before it ends the process.
_NCCL_FATAL_PATTERN = re.compile(
    rb"Watchdog caught collective operation timeout|found async exception|watchdog got stuck"
    rb"|(Exception \(either an error or timeout\)|failure) detected by watchdog"
    rb"|(Observed flight recorder|Received a) dump signal|NCCL WARN NET/IB ?:.*Got completion"
)


@dataclass(frozen=True)
class WorkerContext:
    """What every worker of every generation is connected to."""

    spec: JobSpec
    ipc_server: IpcServer
    logs: LogRouter
    fork_server: ForkServer
    snapshots: SnapshotManager
    emit: Callable[[events.Event], None]


class Worker(ManagedProcess):
    """A process is told its place over its connection, so it is not tied to one generation."""

    def __init__(
        self, services: WorkerContext, place: RankInfo, assignment: worker_messages.RankAssignment
    ) -> None:
        super().__init__(services.ipc_server)
        self.rank_info = place
        self.assignment = assignment
        self._context = services
        self._emit = services.emit
        self._loop = asyncio.get_running_loop()
        self._request_ids = itertools.count(1)
        self._pending_responses: dict[int, asyncio.Future[worker_messages.ProbeResponse]] = {}
        self._probe_requested_at: float | None = None  # while the probe owes an answer
        self._nccl_error_at = 0.0
        self._has_reported_error = False
        self._exit_report_task: asyncio.Task[None] | None = None
        self._log_thread: threading.Thread | None = None
        self._restartable_channel: IpcChannel | None = (
            None  # of its `restartable` function, until it unwinds
        )
        self._interrupted_channel: IpcChannel | None = None

    def interrupt(self) -> None:
        if harness := self._restartable_channel:
            self._restartable_channel, self._interrupted_channel = None, harness
            harness.send(worker_messages.InterruptFunction())

    def reassign(
        self, assignment: worker_messages.RankAssignment, routes: list[OutputRoute]
    ) -> None:
        self.assignment, self._has_reported_error = assignment, False
        for output, route in zip(self.outputs, routes, strict=True):
            output.set_route(replace(route, scan=self.scan_output))
        if self._interrupted_channel:
            self._interrupted_channel.send(assignment)

    def poll_probe(self, read_flight_recorder: bool) -> None:
        if self._probe_requested_at is None and self._has_probe():
            self._probe_requested_at = time.monotonic()
            self.send(worker_messages.ProbeRequest(0, read_flight_recorder, ""))

    async def request_stacks(
        self, record_file: Path | None
    ) -> worker_messages.ProbeResponse | None:
        """For all its stacks. A probe that is known to be silent is not waited for."""
        if not self._has_probe() or (
            self._probe_requested_at and time.monotonic() > self._probe_requested_at + 1
        ):
            return None
        ticket, self._probe_requested_at = (
            next(self._request_ids),
            self._probe_requested_at or time.monotonic(),
        )
        answer = self._pending_responses[ticket] = self._loop.create_future()
        self.send(
            worker_messages.ProbeRequest(ticket, record_file is not None, str(record_file or ""))
        )
        await asyncio.wait([answer], timeout=_PROBE_TIMEOUT_S)
        self._pending_responses.pop(ticket, None)
        return answer.result() if answer.done() else None

    def scan_output(self, output: bytes) -> None:
        """Runs in the threads that carry the output."""
        found = b"NCCL" in output and _NCCL_FATAL_PATTERN.search(output)
        if found and time.monotonic() > self._nccl_error_at + 1:
            self._nccl_error_at = time.monotonic()
            line = output[output.rfind(b"\n", 0, found.start()) + 1 :].partition(b"\n")[0]
            text = line[:1000].decode(errors="replace").strip()
            event = events.WorkerLoggedNcclError(self.rank_info.rank, unix_time(), text)
            with contextlib.suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(lambda: self.exit_info or self._emit(event))

    def on_start(self, pid: int) -> None:
        self._emit(events.WorkerStarted(self.rank_info.rank, pid))

    def on_connect(self, channel: IpcChannel) -> None:
        channel.send(self.assignment)

    def on_message(self, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]) -> None:
        rank = self.rank_info.rank
        match message:
            case worker_messages.StepCompleted(step, stalled_s):
                self._emit(events.WorkerStepped(rank, step, stalled_s or 0))
            case worker_messages.TrainingResumed(step, tier):
                self._emit(events.WorkerResumed(rank, step, tier))
                self._context.snapshots.handle_message(self.rank_info, channel, message, fds)
            case worker_messages.CheckpointSaved(step):
                self._emit(events.WorkerSaved(rank, step))
            case worker_messages.CollectiveProgress(completed):
                self._emit(events.WorkerCommunicated(rank, completed))
            case worker_messages.BusyShareSample(outside, starved, groups):
                self._emit(events.WorkerBusyShare(rank, outside, starved, tuple(groups)))
            case worker_messages.ProbeResponse():
                self._handle_probe_response(message)
            case worker_messages.BeginPhase(token, name, timeout_s):
                self._emit(events.WorkerPhaseBegan(rank, token, name[:100], timeout_s))
            case worker_messages.EndPhase(token):
                self._emit(events.WorkerPhaseEnded(rank, token))
            case worker_messages.ScriptFinished():
                self._emit(events.WorkerFinished(rank))
            case worker_messages.GiveUpRequest(reason, status):
                self._emit(events.WorkerGaveUp(rank, reason[:4000], status))
            case worker_messages.ScriptFailed(at, summary, place, traceback, printed):
                self._has_reported_error = bool(summary)
                self._write_to_log(printed)
                self._emit(events.WorkerRaised(rank, unix_time(at), summary, place, traceback))
            case (
                worker_messages.FunctionEntered()
                | worker_messages.FunctionRaised()
                | worker_messages.FunctionInterrupted()
                | worker_messages.NotReusable()
                | worker_messages.ResetProcessGroups()
            ):
                self._handle_restartable_message(channel, message)
            case worker_messages.ImportReport():
                self._context.fork_server.handle_import_report(message)
            case _:
                self._context.snapshots.handle_message(self.rank_info, channel, message, fds)
        framing.close_fds(fds)

    def on_exit(self, exit: helper_messages.ProcessExited) -> None:
        if exit.code in (0, -signal.SIGKILL, -signal.SIGTERM) or self._has_reported_error:
            self._emit(events.WorkerExited(self.rank_info.rank, unix_time(exit.at), exit.code))
        else:
            self._exit_report_task = asyncio.create_task(self._report_exit(exit))

    def on_gone(self) -> None:
        gone = events.WorkerReaped(self.rank_info.rank)
        if self._exit_report_task and not self._exit_report_task.done():
            self._exit_report_task.add_done_callback(lambda _: self._emit(gone))
        else:
            self._emit(gone)

    def wait_for_logs(self) -> None:
        for output in self.outputs:
            output.eof.wait(LOG_FLUSH_TIMEOUT_S)
        if self._log_thread:
            self._log_thread.join(LOG_FLUSH_TIMEOUT_S)

    def _has_probe(self) -> bool:
        """It is the first to connect."""
        return self._context.spec.entrypoint.is_python and bool(
            self.primary_channel and not self.primary_channel.is_closed
        )

    def _handle_restartable_message(self, channel: IpcChannel, message: framing.IpcMessage) -> None:
        rank = self.rank_info.rank
        match message:
            case worker_messages.FunctionEntered() if arguments.args_vary_by_generation(
                self._context.spec
            ):
                self._emit(
                    events.WorkerNotReusable(rank, "its arguments change with each generation")
                )
            case worker_messages.FunctionEntered(timeout_s):
                self._restartable_channel, self._interrupted_channel = channel, None
                self._emit(events.WorkerEnteredRestartable(rank, timeout_s))
            case worker_messages.FunctionRaised(at, summary, traceback) if (
                self._restartable_channel and is_lost_peer_error(traceback)
            ):
                self._emit(events.WorkerRaised(rank, unix_time(at), summary, "", traceback, True))
            case worker_messages.FunctionRaised() if not self._interrupted_channel:
                channel.send(worker_messages.ReraiseException())
            case worker_messages.NotReusable(reason):
                self._emit(events.WorkerNotReusable(rank, reason[:300]))
            case worker_messages.FunctionInterrupted() if self._has_probe():
                self.send(worker_messages.ResetProcessGroups())
            case worker_messages.FunctionInterrupted() | worker_messages.ResetProcessGroups():
                self._context.snapshots.disconnect_rank(self.rank_info.local_rank)
                self._emit(events.WorkerInterrupted(rank))

    def _handle_probe_response(self, looked: worker_messages.ProbeResponse) -> None:
        self._probe_requested_at = None
        if answer := self._pending_responses.pop(looked.request_id, None):
            answer.set_result(looked)
        if looked.has_group_states or not looked.request_id:
            place = source_location(looked.threads[0]["frames"]) if looked.threads else ""
            groups = (
                msgspec.convert(looked.groups[:_MAX_GROUPS], tuple[ProcessGroupState, ...])
                if looked.has_group_states
                else None
            )
            rank = self.rank_info.rank
            self._emit(
                events.WorkerProbed(rank, looked.is_waiting, place, looked.is_debugged, groups)
            )
        if looked.is_recorder_missing:
            _warn_once(
                "torch's flight recorder is off or missing: hangs are judged by stacks alone"
            )

    def _write_to_log(self, text: str) -> None:
        if text and self._log_thread is None:
            self._log_thread = threading.Thread(target=self.outputs[1].write_to_files, args=[text])
            self._log_thread.daemon = True
            self._log_thread.start()

    async def _report_exit(self, exit: helper_messages.ProcessExited) -> None:
        words = ""
        with contextlib.suppress(TimeoutError):
            words = await run_in_thread(
                self._read_error_output, _ERROR_FILE_TIMEOUT_S, "reading an error file"
            )
        self._emit(events.WorkerExited(self.rank_info.rank, unix_time(exit.at), exit.code, words))

    def _read_error_output(self) -> str:
        if recorded := _read_error_file(self._context.logs.error_file(self.rank_info)):
            return recorded
        stderr = self.outputs[1]
        stderr.eof.wait(_STDERR_WAIT_S)
        return "\n".join(stderr.tail.strip().splitlines()[-_STDERR_TAIL_LINES:])


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def _read_error_file(error_file: Path | None) -> str:
    """What torchelastic's `@record` wrote, if the script uses it."""
    if error_file is None:
        return ""
    try:
        with error_file.open("rb") as file:
            record = json.loads(file.read(_MAX_ERROR_FILE_BYTES))
        return str(record["message"]["extraInfo"]["py_callstack"])[-32_000:]
    except (OSError, ValueError, KeyError, TypeError):
        return ""
