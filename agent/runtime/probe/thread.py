"""The probe: a thread that reports a worker's imports, progress and errors to the agent.

The probe works without any change to the script.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import io
import os
import select
import signal
import sys
import threading
import time
import traceback
from types import TracebackType

from .. import torch_private
from ..ipc import worker_messages
from ..ipc.connection import IpcConnection
from ..preload.import_tracker import ImportTracker
from ..preload.origins import is_runtime_module
from .collectives import CollectiveMonitor
from .wait_sampler import BusyShareSampler

# The probe polls often at first, while the agent waits to learn that a restart has succeeded. The
# interval then grows with the worker's age.
_MIN_TICK_S = 0.01
_MAX_TICK_S = 0.25
_TICK_GROWTH = 0.05  # seconds of interval for each second of age
_MAX_TEXT_CHARS = 32_000


class Probe:
    def __init__(
        self, agent: IpcConnection, import_tracker: ImportTracker, measure_busy_share: bool
    ) -> None:
        self._agent = agent
        self._pid = os.getpid()
        self._socket_inode = os.fstat(agent.socket.fileno()).st_ino
        self._import_tracker = import_tracker
        self._collectives = CollectiveMonitor(agent, threading.get_ident())
        self._sampler = BusyShareSampler(measure_busy_share, threading.get_ident())
        self._started_at = time.monotonic()
        self._poll_lock = threading.Lock()

    def start(self) -> None:
        faulthandler.enable()  # a crash in native code then leaves a Python stack in the log
        atexit.register(self._stop)
        # A thread from `_thread` is not listed by `threading.enumerate()`. The thread inherits this
        # signal mask, so it never receives a signal that is meant to interrupt the script.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(self._run, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def report_script_end(self, error: BaseException) -> None:
        """Tells the agent how the script ended. A normal end is passed as `SystemExit()`."""
        at = time.monotonic()
        if not self._is_connected():
            return
        if isinstance(error, SystemExit) and not error.code:
            with contextlib.suppress(OSError):
                self._agent.send(worker_messages.ScriptFinished())
            return
        if isinstance(error, SystemExit):
            report = worker_messages.ScriptFailed(
                at=at, summary="", location="", traceback="", excepthook_output=""
            )
        else:
            report = _describe_exception(error, at)
        try:
            self._poll(final=True)
            self._agent.send(report)
        except OSError:
            sys.stderr.write(report.excepthook_output)

    def report_missing_callback(self, reason: str) -> None:
        """Says why the framework of `--profile` runs without elasticd's callback."""
        with contextlib.suppress(OSError):
            if self._is_connected():
                self._agent.send(worker_messages.AttachFailed(reason))

    def exit_for_cold_start(self, reason: str) -> None:
        """Ends a warm worker that would differ from a cold one. The script cannot catch this."""
        summary = f"{reason}, so the workers have to start cold"
        failure = worker_messages.ScriptFailed(
            at=time.monotonic(),
            summary=summary,
            location="",
            traceback="",
            excepthook_output=summary + "\n",
            is_preload_mismatch=True,
        )
        with contextlib.suppress(OSError):
            if self._is_connected():
                self._agent.send(failure)
                os._exit(1)

    def _run(self) -> None:
        next_poll_at = time.monotonic()
        poller = select.poll()
        poller.register(self._agent.socket, select.POLLIN)
        has_request = False
        with contextlib.suppress(OSError):
            while True:
                now = time.monotonic()
                with self._poll_lock:
                    busy_share = self._sampler.sample(now)
                if has_request or busy_share or now >= next_poll_at:
                    if not self._is_connected():
                        return
                    if busy_share:
                        self._agent.try_send(busy_share)
                    self._poll(final=False)
                    age_s = max(0, now - self._started_at)
                    next_poll_at = now + min(_MAX_TICK_S, _MIN_TICK_S + age_s * _TICK_GROWTH)
                wait_s = min(self._sampler.next_sample_at, next_poll_at) - now
                has_request = bool(poller.poll(max(0, wait_s) * 1000))

    def _is_connected(self) -> bool:
        """Returns False in a fork of the script, and once the script has closed the socket."""
        with contextlib.suppress(OSError):
            if os.fstat(self._agent.socket.fileno()).st_ino == self._socket_inode:
                return os.getpid() == self._pid
        self._agent.socket.detach()  # the script may have reused the descriptor's number
        return False

    def _poll(self, final: bool) -> None:
        """Sends the reports that are due and, unless the script has ended, answers requests."""
        with self._poll_lock:
            # Report imports only when they pause, so that the fork server does not compete with
            # them for the CPU.
            tracker = self._import_tracker
            if tracker.has_pending_report() and (final or tracker.is_idle()):
                self._agent.send(tracker.take_report())
            self._collectives.report_progress(time.monotonic(), final)
            while not final and (packet := self._agent.poll()):
                message, _ = packet
                if isinstance(message, worker_messages.ProbeRequest):
                    self._collectives.handle_request(message)
                elif isinstance(message, worker_messages.ResetProcessGroups):
                    torch_private.ignore_existing_groups()
                    self._collectives = CollectiveMonitor(
                        self._agent, self._collectives.main_thread_id
                    )
                    self._sampler.reset()
                    self._started_at = time.monotonic()
                    self._agent.send(message)

    def _stop(self) -> None:
        # Hold the lock from now on: the process aborts if the probe's thread is inside torch when
        # the interpreter shuts down.
        if self._is_connected():
            self._poll_lock.acquire(timeout=5)


def _describe_exception(error: BaseException, at: float) -> worker_messages.ScriptFailed:
    """Builds the failure report, with the captured output of `sys.excepthook`.

    The hook runs here, and is then disabled, so that the agent can choose which rank's traceback
    the console shows.
    """
    frames = _strip_runtime_frames(error.__traceback__)
    error.__traceback__ = frames
    hook_output = io.StringIO()
    with contextlib.redirect_stderr(hook_output):
        try:
            sys.excepthook(type(error), error, frames)
        except Exception:
            traceback.print_exc()
    sys.excepthook = lambda *_: None
    innermost = traceback.extract_tb(frames)[-1:]
    type_name = type(error).__name__
    lines = traceback.format_exception_only(type(error), error)
    summary = lines[-1] if isinstance(error, SyntaxError) else lines[0]
    location = type_name
    if innermost:
        location += f" at {innermost[0].filename}:{innermost[0].lineno}"
    return worker_messages.ScriptFailed(
        at=at,
        summary=summary.strip()[:1000],
        location=location,
        traceback=_truncate("".join(traceback.format_exception(type(error), error, frames))),
        excepthook_output=_truncate(hook_output.getvalue()),
    )


def _strip_runtime_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and is_runtime_module(frames.tb_frame.f_globals.get("__package__")):
        frames = frames.tb_next
    return frames


def _truncate(text: str) -> str:
    half = _MAX_TEXT_CHARS // 2
    return text if len(text) <= _MAX_TEXT_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"
