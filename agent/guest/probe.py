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

from . import pace, torch_private, wire
from .connection import Connection
from .imports import ImportLog
from .lookout import Lookout

# The probe looks often at first, when the agent is waiting to hear that a restart has worked.
_MIN_TICK_S = 0.01
_MAX_TICK_S = 0.25
_PR_SET_PTRACER = 0x59616D61
_MAX_TEXT = 32_000


class Probe:
    def __init__(self, agent: Connection, imports: ImportLog, paces: bool) -> None:
        self._agent = agent
        self._pid = os.getpid()
        self._inode = os.fstat(agent.socket.fileno()).st_ino
        self._imports = imports
        self._paces = paces
        self._lookout = Lookout(agent, paces, threading.get_ident())
        self._began = time.monotonic()
        self._looking = threading.Lock()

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
        _thread.start_new_thread(self._watch, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def report_end(self, error: BaseException) -> None:
        at = time.monotonic()
        if not self._is_connected():
            return
        if isinstance(error, SystemExit) and not error.code:
            with contextlib.suppress(OSError):
                self._agent.send(wire.Finished())
            return
        if isinstance(error, SystemExit):
            report = wire.Raised(at, "", "", "", "")
        else:
            report = _describe(error, at)
        try:
            self._look(final=True)
            self._agent.send(report)
        except OSError:
            sys.stderr.write(report.printed)

    def end_for_a_cold_start(self, reason: str) -> None:
        """Ends a warm worker that would not behave like a cold one. The script cannot catch it."""
        summary = f"{reason}, so the workers have to start cold"
        with contextlib.suppress(OSError):
            if self._is_connected():
                self._agent.send(
                    wire.Raised(
                        time.monotonic(), summary, wire.PRELOAD_MISMATCH, "", summary + "\n"
                    )
                )
                os._exit(1)

    def _watch(self) -> None:
        look_at = time.monotonic()
        dice = random.Random()  # or the samples could fall in step with the training loop
        poller = select.poll()
        poller.register(self._agent.socket, select.POLLIN)
        is_asked = False
        with contextlib.suppress(OSError):
            while True:
                now = time.monotonic()
                with self._looking:
                    paced = self._lookout.sample(now)
                if is_asked or paced or now >= look_at:
                    if not self._is_connected():
                        return
                    if paced:
                        self._agent.offer(paced)
                    self._look(final=False)
                    look_at = now + min(_MAX_TICK_S, _MIN_TICK_S + max(0, now - self._began) / 20)
                sample_s = pace.SAMPLE_S * dice.uniform(0.8, 1.2)
                wait_s = sample_s if self._lookout.is_sampling else look_at - now
                is_asked = bool(poller.poll(max(0, wait_s) * 1000))

    def _is_connected(self) -> bool:
        """Not in a fork of the script, nor once the script has closed our descriptor."""
        with contextlib.suppress(OSError):
            if os.fstat(self._agent.socket.fileno()).st_ino == self._inode:
                return os.getpid() == self._pid
        self._agent.socket.detach()  # the number may be one of the script's files by now
        return False

    def _look(self, final: bool) -> None:
        with self._looking:
            # Imports are reported once they pause, so that warming up does not compete with them.
            if self._imports.has_news() and (final or self._imports.is_paused()):
                self._agent.send(self._imports.report())
            if final:
                self._lookout.sample(time.monotonic())
            self._lookout.pulse(time.monotonic(), at_once=final)
            while not final and (packet := self._agent.poll()):
                if isinstance(packet[0], wire.Look):
                    self._lookout.answer(packet[0])
                elif isinstance(packet[0], wire.Forget):
                    torch_private.forget_groups()
                    self._lookout = Lookout(self._agent, self._paces, self._lookout.main)
                    self._began = time.monotonic()
                    self._agent.send(packet[0])

    def _stop(self) -> None:
        # A thread that is inside torch when the interpreter ends aborts the process.
        if self._is_connected():
            self._looking.acquire(timeout=5)


def _describe(error: BaseException, at: float) -> wire.Raised:
    """Runs the exception hook now, so that the agent decides whose traceback the console gets."""
    frames = _without_guest(error.__traceback__)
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
    return wire.Raised(
        at=at,
        summary=(summary[-1] if isinstance(error, SyntaxError) else summary[0]).strip()[:1000],
        place=f"{kind} at {last[0].filename}:{last[0].lineno}" if last else kind,
        traceback=_shorten("".join(traceback.format_exception(type(error), error, frames))),
        printed=_shorten(printed.getvalue()),
    )


def _without_guest(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return frames


def _shorten(text: str) -> str:
    half = _MAX_TEXT // 2
    return text if len(text) <= _MAX_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"
