"""Serves torchelastic's file timer, which ends a worker if a block of its code takes too long.

A worker's `FileTimerClient` writes one line of JSON to a named pipe for each timer that it acquires
or releases. torch's own server cannot be used, because the agent does not import torch.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
import psutil

from elasticd.agent.core import events
from elasticd.agent.core.model.faults import FaultDomain, Finding

log = logging.getLogger(__name__)

_ENABLE_VARIABLE = "TORCHELASTIC_ENABLE_FILE_TIMER"
_PATH_VARIABLE = "TORCHELASTIC_TIMER_FILE"
_PIPE_BYTES = 1 << 20  # a client that finds the pipe full raises an exception
_MAX_LINE_BYTES = 4096  # torch's client refuses longer requests
_MAX_TIMERS = 10_000
_MAX_SCOPE_CHARS = 200
_CHECK_INTERVAL_S = 0.1  # as under torchrun


class _TimerRequest(msgspec.Struct):
    pid: int
    scope_id: str | int
    expiration_time: float  # in Unix seconds; negative to release the timer
    signal: int = 0  # not positive if the process is not to be signaled


class _FileTimer(NamedTuple):
    process: psutil.Process  # unlike a process id, this cannot come to mean another process
    request: _TimerRequest


class FileTimerServer:
    """Does nothing unless the job's environment enables the timer, as for torchrun."""

    def __init__(self, env: Mapping[str, str], emit: Callable[[events.Event], None]) -> None:
        self.variables: dict[str, str] = {}  # to add to the workers' environment
        self._emit = emit
        self._timers: dict[tuple[int, str | int], _FileTimer] = {}  # by process id and scope
        self._partial_line = b""
        self._next_check: asyncio.TimerHandle | None = None
        self._cleanup = contextlib.ExitStack()
        if env.get(_ENABLE_VARIABLE) != "1":
            return
        try:
            self._open_pipe(env.get(_PATH_VARIABLE))
        except OSError as error:
            log.warning(
                "cannot serve the file timer (%s): set %s to a path in a writable local directory",
                error,
                _PATH_VARIABLE,
            )

    def close(self) -> None:
        if self._next_check:
            self._next_check.cancel()
        with contextlib.suppress(OSError):
            self._cleanup.close()

    def _open_pipe(self, path: str | None) -> None:
        if not path:
            directory = tempfile.mkdtemp(prefix="elasticd-timer-")
            self._cleanup.callback(shutil.rmtree, directory)
            path = os.path.join(directory, "pipe")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)  # torchrun also replaces what is there
        os.mkfifo(path, 0o600)
        self._cleanup.callback(os.unlink, path)
        # Opened for writing too, or the pipe would report its end whenever no client has it open.
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._cleanup.callback(os.close, self._fd)
        with contextlib.suppress(PermissionError):  # the system may have a lower limit
            fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        loop = asyncio.get_running_loop()
        loop.add_reader(self._fd, self._read_requests)
        self._cleanup.callback(loop.remove_reader, self._fd)
        self.variables = {_PATH_VARIABLE: path}

    def _read_requests(self) -> None:
        with contextlib.suppress(BlockingIOError):
            *lines, rest = (self._partial_line + os.read(self._fd, _PIPE_BYTES)).split(b"\n")
            self._partial_line = rest[:_MAX_LINE_BYTES]
            for line in lines:
                # A process may have exited since it wrote its request.
                with contextlib.suppress(ValueError, OverflowError, psutil.Error):
                    self._apply(msgspec.json.decode(line, type=_TimerRequest))
        if self._timers and self._next_check is None:
            loop = asyncio.get_running_loop()
            self._next_check = loop.call_later(_CHECK_INTERVAL_S, self._expire_timers)

    def _apply(self, request: _TimerRequest) -> None:
        key = (request.pid, request.scope_id)
        self._timers.pop(key, None)
        if request.expiration_time >= 0 and len(self._timers) < _MAX_TIMERS:
            self._timers[key] = _FileTimer(psutil.Process(request.pid), request)

    def _expire_timers(self) -> None:
        now = time.time()  # the client's clock
        self._next_check = None
        self._read_requests()  # if the agent was delayed, a release may be waiting in the pipe
        for key, (process, request) in list(self._timers.items()):
            if request.expiration_time <= now:
                del self._timers[key]
                with contextlib.suppress(OSError, OverflowError, psutil.Error):
                    self._signal(process, request)

    def _signal(self, process: psutil.Process, request: _TimerRequest) -> None:
        """Signals the process if it still runs and belongs to this agent's job."""
        if request.signal <= 0 or not process.is_running():
            return
        if psutil.Process() not in process.parents():
            return
        process.send_signal(request.signal)
        scope = str(request.scope_id)[:_MAX_SCOPE_CHARS]
        text = f"the timer {scope!r} has expired: sent signal {request.signal} to pid {process.pid}"
        self._emit(events.FaultDetected(Finding("timer_expired", FaultDomain.USER, text)))
