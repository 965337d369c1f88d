"""One worker process, whose messages, output and exit become events for the core."""

import asyncio
import contextlib
import functools
import json
import logging
import re
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent.aio import PendingRequests, run_in_thread, unix_time
from elasticd.agent.core import events
from elasticd.agent.core.diagnosis.job_log.nccl_output import (
    NcclWarnings,
    can_script_survive_errors,
    find_fatal_error,
)
from elasticd.agent.core.diagnosis.job_log.verdict import classify_worker_error
from elasticd.agent.core.model import replace
from elasticd.agent.logs.pump import OutputRoute
from elasticd.agent.logs.router import LogRouter
from elasticd.agent.process.forkserver import ForkServer
from elasticd.agent.process.ipc_server import IpcChannel, IpcServer
from elasticd.agent.process.process import ManagedProcess
from elasticd.agent.runtime.ipc import framing, helper_messages, worker_messages
from elasticd.agent.snapshots.manager import SnapshotManager
from elasticd.agent.spec import JobSpec, RankInfo
from elasticd.agent.workers import arguments
from elasticd.agent.workers.delayed_signals import DelayedSignalKiller
from elasticd.agent.workers.probe_response import probed_event

log = logging.getLogger(__name__)

LOG_FLUSH_TIMEOUT_S = 10.0
_PROBE_TIMEOUT_S = 1.0
_ERROR_FILE_TIMEOUT_S = 2.0
_STDERR_WAIT_S = 0.1
_NCCL_ERROR_INTERVAL_S = 1.0
_CPP_FRAME = re.compile(r"frame #\d+: ")

# Bounds on what a worker can make the agent keep.
_STDERR_TAIL_LINES = 20
_MAX_STDERR_TAIL_CHARS = 6_000
_MAX_ERROR_FILE_BYTES = 1 << 20
_MAX_CALL_STACK_CHARS = 32_000
_MAX_PHASE_NAME_CHARS = 100
_MAX_GIVE_UP_REASON_CHARS = 4_000
_MAX_REASON_CHARS = 300
_MAX_PATH_CHARS = 4_096


@dataclass(frozen=True)
class WorkerContext:
    """The services that the workers of all generations share."""

    spec: JobSpec
    ipc_server: IpcServer
    logs: LogRouter
    fork_server: ForkServer
    snapshots: SnapshotManager
    emit: Callable[[events.Event], None]


class Worker(ManagedProcess):
    """A worker process. It can outlive a generation, since it gets its rank assignment by IPC."""

    def __init__(
        self,
        context: WorkerContext,
        rank_info: RankInfo,
        assignment: worker_messages.RankAssignment,
    ) -> None:
        super().__init__(context.ipc_server)
        self.rank_info = rank_info
        self.assignment = assignment
        self._context = context
        self._emit = context.emit
        self._loop = asyncio.get_running_loop()
        self._stack_requests = PendingRequests[worker_messages.ProbeResponse]()
        self._probe_requested_at: float | None = None  # set while a request is unanswered
        self._nccl_error_at = 0.0
        self._nccl_warnings = NcclWarnings()
        self._delayed_signals = DelayedSignalKiller()
        self._has_reported_error = False
        self._exit_report_task: asyncio.Task[None] | None = None
        self._log_thread: threading.Thread | None = None
        # The channel of the restartable function, before and after the agent interrupts it.
        self._restartable_channel: IpcChannel | None = None
        self._interrupted_channel: IpcChannel | None = None

    def signal_tree(self, number: int) -> None:
        super().signal_tree(number)
        self._delayed_signals.on_signal_sent(number, process_group=self.pid)

    def interrupt(self) -> None:
        """Asks the worker to leave its restartable function, if it is in one."""
        if channel := self._restartable_channel:
            self._restartable_channel = None
            self._interrupted_channel = channel
            channel.send(worker_messages.InterruptFunction())

    def reassign(
        self, assignment: worker_messages.RankAssignment, routes: list[OutputRoute]
    ) -> None:
        """Moves an interrupted worker, and its output, to the next generation."""
        self.assignment = assignment
        self._has_reported_error = False
        self._nccl_warnings = NcclWarnings()
        for output, route in zip(self.outputs, routes, strict=True):
            output.set_route(replace(route, scan=self.scan_output))
        if self._interrupted_channel:
            self._interrupted_channel.send(assignment)

    def poll_probe(self, read_flight_recorder: bool) -> None:
        """Asks the probe for the worker's state. The answer becomes a `WorkerProbed` event."""
        if self._probe_requested_at is None and self._has_probe():
            self._probe_requested_at = time.monotonic()
            self.send(worker_messages.ProbeRequest(0, read_flight_recorder, dump_path=""))

    async def request_stacks(self, dump_file: Path | None) -> worker_messages.ProbeResponse | None:
        """Returns the stacks of all threads, or None if the probe does not answer.

        The probe also saves the flight recorder's entries to `dump_file`, if one is given.
        """
        if not self._has_probe():
            return None
        if self._probe_requested_at is None:
            self._probe_requested_at = time.monotonic()
        elif time.monotonic() > self._probe_requested_at + _PROBE_TIMEOUT_S:
            return None  # an earlier request has already timed out

        def send(request_id: int) -> None:
            dump_path = str(dump_file) if dump_file else ""
            self.send(worker_messages.ProbeRequest(request_id, bool(dump_path), dump_path))

        return await self._stack_requests.request(send, _PROBE_TIMEOUT_S)

    def scan_output(self, output: bytes) -> None:
        """Reports a fatal NCCL error in the output. The threads that carry the output call this."""
        now = time.monotonic()
        self._nccl_warnings.scan(output, now)
        error = find_fatal_error(output)
        if not error or can_script_survive_errors(self._context.spec.env):
            return
        if now > self._nccl_error_at + _NCCL_ERROR_INTERVAL_S:
            self._nccl_error_at = now
            error = self._with_nccl_warnings(error)
            event = events.WorkerLoggedNcclError(self.rank_info.rank, unix_time(), error)
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                self._loop.call_soon_threadsafe(self._emit_unless_exited, event)

    def on_start(self, pid: int) -> None:
        self._emit(events.WorkerStarted(self.rank_info.rank, pid))

    def on_connect(self, channel: IpcChannel) -> None:
        channel.send(self.assignment)

    def on_message(self, channel: IpcChannel, message: framing.IpcMessage, fds: list[int]) -> None:
        match message:
            case (
                worker_messages.StepCompleted()
                | worker_messages.CollectiveProgress()
                | worker_messages.BusyShareSample()
                | worker_messages.CheckpointSaved()
                | worker_messages.EndPhase()
                | worker_messages.ScriptFinished()
            ):
                self._forward(message)
            case worker_messages.TrainingResumed():
                self._forward(message)
                self._context.snapshots.handle_message(self.rank_info, channel, message, fds)
            case worker_messages.BeginPhase(name=name):
                self._forward(replace(message, name=name[:_MAX_PHASE_NAME_CHARS]))
            case worker_messages.GiveUpRequest(reason=reason):
                self._forward(replace(message, reason=reason[:_MAX_GIVE_UP_REASON_CHARS]))
            case worker_messages.TrainerAttached(reason, directory, root):
                paths = directory[:_MAX_PATH_CHARS], root[:_MAX_PATH_CHARS]
                self._forward(worker_messages.TrainerAttached(reason[:_MAX_REASON_CHARS], *paths))
            case worker_messages.AttachFailed(reason):
                self._forward(worker_messages.AttachFailed(reason[:_MAX_REASON_CHARS]))
            case worker_messages.ProbeResponse():
                self._handle_probe_response(message)
            case worker_messages.ScriptFailed():
                self._handle_script_failure(message)
            case (
                worker_messages.FunctionEntered()
                | worker_messages.FunctionRaised()
                | worker_messages.FunctionInterrupted()
                | worker_messages.NotReusable()
                | worker_messages.ResetProcessGroups()
            ):
                self._handle_restartable_message(channel, message)
            case worker_messages.DelayedSignals(numbers):
                self._delayed_signals.record(channel, numbers)
            case worker_messages.ImportReport():
                self._context.fork_server.handle_import_report(message)
            case _:
                self._context.snapshots.handle_message(self.rank_info, channel, message, fds)
        framing.close_fds(fds)

    def on_exit(self, exit: helper_messages.ProcessExited) -> None:
        if exit.code in (0, -signal.SIGKILL, -signal.SIGTERM) or self._has_reported_error:
            self._emit(events.WorkerExited(self.rank_info.rank, unix_time(exit.at), exit.code))
        else:
            self._exit_report_task = asyncio.create_task(self._report_exit_with_output(exit))

    def on_gone(self) -> None:
        reaped = events.WorkerReaped(self.rank_info.rank)
        # The core must get `WorkerExited` first.
        if self._exit_report_task and not self._exit_report_task.done():
            self._exit_report_task.add_done_callback(lambda _: self._emit(reaped))
        else:
            self._emit(reaped)

    def wait_for_logs(self) -> None:
        """Blocks until the worker's output has been written, or until a timeout."""
        for output in self.outputs:
            output.eof.wait(LOG_FLUSH_TIMEOUT_S)
        if self._log_thread:
            self._log_thread.join(LOG_FLUSH_TIMEOUT_S)

    def _forward(self, message: worker_messages.StatusMessage) -> None:
        self._emit(events.WorkerMessage(self.rank_info.rank, message))

    def _emit_unless_exited(self, event: events.WorkerEvent) -> None:
        if not self.exit_info:
            self._emit(event)

    def _with_nccl_warnings(self, error: str) -> str:
        return self._nccl_warnings.add_to(error, time.monotonic())

    def _has_probe(self) -> bool:
        # In a Python worker the probe connects first, so the primary channel is the probe's.
        is_connected = self.primary_channel is not None and not self.primary_channel.is_closed
        return self._context.spec.entrypoint.is_python and is_connected

    def _handle_script_failure(self, failure: worker_messages.ScriptFailed) -> None:
        self._has_reported_error = bool(failure.summary)
        self._write_to_log(failure.excepthook_output)
        self._emit(
            events.WorkerRaised(
                rank=self.rank_info.rank,
                at=unix_time(failure.at),
                summary=failure.summary,
                location=failure.location,
                traceback=self._with_nccl_warnings(failure.traceback),
                is_preload_mismatch=failure.is_preload_mismatch,
            )
        )

    def _handle_restartable_message(self, channel: IpcChannel, message: framing.IpcMessage) -> None:
        rank = self.rank_info.rank
        match message:
            case worker_messages.FunctionEntered():
                if arguments.args_vary_by_generation(self._context.spec):
                    reason = "its arguments change with each generation"
                    self._emit(events.WorkerNotReusable(rank, reason))
                else:
                    self._restartable_channel = channel
                    self._interrupted_channel = None
                    self._forward(message)
            case worker_messages.FunctionRaised(at, summary, traceback):
                traceback = self._with_nccl_warnings(traceback)
                if self._restartable_channel and classify_worker_error(traceback).is_victim:
                    raised = events.WorkerRaised(
                        rank, unix_time(at), summary, traceback=traceback, is_waiting=True
                    )
                    self._emit(raised)
                elif not self._interrupted_channel:
                    channel.send(worker_messages.ReraiseException())
            case worker_messages.NotReusable(reason):
                self._emit(events.WorkerNotReusable(rank, reason[:_MAX_REASON_CHARS]))
            case worker_messages.FunctionInterrupted() if self._has_probe():
                # The interrupt is complete once the probe has echoed this.
                self.send(worker_messages.ResetProcessGroups())
            case worker_messages.FunctionInterrupted() | worker_messages.ResetProcessGroups():
                self._context.snapshots.disconnect_rank(self.rank_info.local_rank)
                self._emit(events.WorkerInterrupted(rank))

    def _handle_probe_response(self, response: worker_messages.ProbeResponse) -> None:
        self._probe_requested_at = None
        self._stack_requests.resolve(response.request_id, response)
        is_poll = response.request_id == 0
        if is_poll or response.has_group_states:
            self._emit(probed_event(self.rank_info.rank, response))
        if response.is_recorder_missing:
            _warn_once_of_missing_flight_recorder()

    def _write_to_log(self, text: str) -> None:
        """Appends to the worker's stderr log, in a thread because the file system may block."""
        if text and self._log_thread is None:
            write = self.outputs[1].write_to_files
            self._log_thread = threading.Thread(target=write, args=[text], daemon=True)
            self._log_thread.start()

    async def _report_exit_with_output(self, exit: helper_messages.ProcessExited) -> None:
        output = ""
        with contextlib.suppress(TimeoutError):
            output = await run_in_thread(
                self._read_error_output, _ERROR_FILE_TIMEOUT_S, "reading an error file"
            )
        output = self._with_nccl_warnings(output)
        self._emit(events.WorkerExited(self.rank_info.rank, unix_time(exit.at), exit.code, output))

    def _read_error_output(self) -> str:
        if call_stack := _read_error_file(self._context.logs.error_file(self.rank_info)):
            return call_stack
        stderr = self.outputs[1]
        stderr.eof.wait(_STDERR_WAIT_S)
        # torch prints so many C++ frames after an error that they would push it out of the tail.
        lines = [line for line in stderr.tail.splitlines() if line and not _CPP_FRAME.match(line)]
        return "\n".join(lines[-_STDERR_TAIL_LINES:]).strip()[-_MAX_STDERR_TAIL_CHARS:]


@functools.cache
def _warn_once_of_missing_flight_recorder() -> None:
    log.warning(
        "torch's flight recorder is off or missing, so hangs are diagnosed from stacks alone"
    )


def _read_error_file(error_file: Path | None) -> str:
    """Returns the call stack that torchelastic's `@record` wrote, or "" if there is none."""
    if error_file is None:
        return ""
    try:
        with error_file.open("rb") as file:
            error = json.loads(file.read(_MAX_ERROR_FILE_BYTES))
        return str(error["message"]["extraInfo"]["py_callstack"])[-_MAX_CALL_STACK_CHARS:]
    except (OSError, ValueError, KeyError, TypeError):
        return ""
