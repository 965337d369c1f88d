"""Tells the agent what an unmodified script imports, that it makes progress, and how it ended."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import faulthandler
import io
import os
import random
import select
import signal
import socket
import struct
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
from . import wait_sampler
from .collectives import CollectiveMonitor

# The probe looks often at first, when the agent is waiting to hear that a restart has worked.
_MIN_TICK_S = 0.01
_MAX_TICK_S = 0.25
_PR_SET_PTRACER = 0x59616D61
_MAX_TEXT_CHARS = 32_000


class Probe:
    def __init__(self, agent: IpcConnection, imports: ImportTracker, paces: bool) -> None:
        self._agent = agent
        self._pid = os.getpid()
        self._socket_inode = os.fstat(agent.socket.fileno()).st_ino
        self._import_tracker = imports
        self._measure_busy_share = paces
        self._collectives = CollectiveMonitor(agent, paces, threading.get_ident())
        self._started_at = time.monotonic()
        self._poll_lock = threading.Lock()

    def start(self) -> None:
        faulthandler.enable()  # a crash in native code then leaves a Python stack in the log
        # Where only ancestors may read a process, let the agent's py-spy do so too.
        peer = self._agent.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        ctypes.CDLL(None).prctl(
            _PR_SET_PTRACER, ctypes.c_ulong(struct.unpack("3i", peer)[0]), 0, 0, 0
        )
        atexit.register(self._stop)
        # A bare thread stays out of `threading.enumerate()`. It inherits the mask, and so never
        # takes a signal that was meant to interrupt the script.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(self._run, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def report_script_end(self, error: BaseException) -> None:
        at = time.monotonic()
        if not self._is_connected():
            return
        if isinstance(error, SystemExit) and not error.code:
            with contextlib.suppress(OSError):
                self._agent.send(worker_messages.ScriptFinished())
            return
        if isinstance(error, SystemExit):
            report = worker_messages.ScriptFailed(at, "", "", "", "")
        else:
            report = _describe_exception(error, at)
        try:
            self._poll(final=True)
            self._agent.send(report)
        except OSError:
            sys.stderr.write(report.excepthook_output)

    def exit_for_cold_start(self, reason: str) -> None:
        """Ends a warm worker that would not behave like a cold one. The script cannot catch it."""
        summary = f"{reason}, so the workers have to start cold"
        with contextlib.suppress(OSError):
            if self._is_connected():
                self._agent.send(
                    worker_messages.ScriptFailed(
                        time.monotonic(),
                        summary,
                        worker_messages.PRELOAD_MISMATCH,
                        "",
                        summary + "\n",
                    )
                )
                os._exit(1)

    def _run(self) -> None:
        look_at = time.monotonic()
        dice = random.Random()  # or the samples could fall in step with the training loop
        poller = select.poll()
        poller.register(self._agent.socket, select.POLLIN)
        is_asked = False
        with contextlib.suppress(OSError):
            while True:
                now = time.monotonic()
                with self._poll_lock:
                    paced = self._collectives.sample(now)
                if is_asked or paced or now >= look_at:
                    if not self._is_connected():
                        return
                    if paced:
                        self._agent.try_send(paced)
                    self._poll(final=False)
                    look_at = now + min(
                        _MAX_TICK_S, _MIN_TICK_S + max(0, now - self._started_at) / 20
                    )
                sample_s = wait_sampler.SAMPLE_INTERVAL_S * dice.uniform(0.8, 1.2)
                wait_s = sample_s if self._collectives.is_sampling else look_at - now
                is_asked = bool(poller.poll(max(0, wait_s) * 1000))

    def _is_connected(self) -> bool:
        """Not in a fork of the script, nor once the script has closed our descriptor."""
        with contextlib.suppress(OSError):
            if os.fstat(self._agent.socket.fileno()).st_ino == self._socket_inode:
                return os.getpid() == self._pid
        self._agent.socket.detach()  # the number may be one of the script's files by now
        return False

    def _poll(self, final: bool) -> None:
        with self._poll_lock:
            # Imports are reported once they pause, so that warming up does not compete with them.
            if self._import_tracker.has_pending_report() and (
                final or self._import_tracker.is_idle()
            ):
                self._agent.send(self._import_tracker.take_report())
            if final:
                self._collectives.sample(time.monotonic())
            self._collectives.report_progress(time.monotonic(), force=final)
            while not final and (packet := self._agent.poll()):
                if isinstance(packet[0], worker_messages.ProbeRequest):
                    self._collectives.handle_request(packet[0])
                elif isinstance(packet[0], worker_messages.ResetProcessGroups):
                    torch_private.ignore_existing_groups()
                    self._collectives = CollectiveMonitor(
                        self._agent, self._measure_busy_share, self._collectives.main_thread_id
                    )
                    self._started_at = time.monotonic()
                    self._agent.send(packet[0])

    def _stop(self) -> None:
        # A thread that is inside torch when the interpreter ends aborts the process.
        if self._is_connected():
            self._poll_lock.acquire(timeout=5)


def _describe_exception(error: BaseException, at: float) -> worker_messages.ScriptFailed:
    """Runs the exception hook now, so that the agent decides whose traceback the console gets."""
    frames = _strip_runtime_frames(error.__traceback__)
    error.__traceback__ = frames
    printed = io.StringIO()
    with contextlib.redirect_stderr(printed):
        try:
            sys.excepthook(type(error), error, frames)
        except Exception:
            traceback.print_exc()
    sys.excepthook = lambda *_: None
    last = traceback.extract_tb(frames)[-1:]
    kind = type(error).__name__
    summary = traceback.format_exception_only(type(error), error)
    return worker_messages.ScriptFailed(
        at=at,
        summary=(summary[-1] if isinstance(error, SyntaxError) else summary[0]).strip()[:1000],
        location=f"{kind} at {last[0].filename}:{last[0].lineno}" if last else kind,
        traceback=_truncate("".join(traceback.format_exception(type(error), error, frames))),
        excepthook_output=_truncate(printed.getvalue()),
    )


def _strip_runtime_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and is_runtime_module(frames.tb_frame.f_globals.get("__package__")):
        frames = frames.tb_next
    return frames


def _truncate(text: str) -> str:
    half = _MAX_TEXT_CHARS // 2
    return text if len(text) <= _MAX_TEXT_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"
