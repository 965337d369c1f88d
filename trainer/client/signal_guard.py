"""Keeps a signal that is sent to every process of a job from killing a worker before it has saved.

Slurm, SkyPilot and systemd's `KillMode=control-group` signal the workers along with the agent. A
worker that can save therefore delays SIGTERM and SIGUSR1 while the job is stopping. If the job does
not begin to stop, the signal was meant for this worker alone, and ends it.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import signal
import threading
from collections.abc import Callable

from elasticd.trainer.client import child_signals, native_signals

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# An agent that has received the same signal announces its stop within this time.
_ANNOUNCEMENT_WAIT_S = 5.0

_active: "SignalGuard | None" = None
_forking_thread = threading.local()


class _Handler(int):
    """A handler that equals `SIG_DFL`, which `signal.signal` and `getsignal` return in its place.

    A script that installs its own handler, and then calls or restores the previous one, therefore
    does what it would do without the guard. Only `_signal` accepts the handler unconverted.
    """

    def __call__(self, number: int, frame: object) -> None:
        """Tells the guard's thread, in case a library such as asyncio has the wakeup file."""
        if _active:
            with contextlib.suppress(OSError):
                os.write(_active._write_fd, bytes([number]))


_HANDLER = _Handler(signal.SIG_DFL)


class SignalGuard:
    """Delays those of the two signals for which the script has no handler of its own.

    Python runs a handler only once the main thread leaves native code, which it may never do in a
    collective. A thread therefore learns of the signals through the interpreter's wakeup file.
    """

    def __init__(self, is_job_stopping: Callable[[], bool]) -> None:
        global _active
        self._is_job_stopping = is_job_stopping
        self._is_released = threading.Event()
        self._handler_addresses: dict[int, int | None] = {}  # by signal number
        if not _is_main_thread():
            return
        if _active:  # another thread has closed its session, and could not restore the handlers
            _active.restore()
        _active = self
        self._read_fd, self._write_fd = os.pipe()
        os.set_blocking(self._write_fd, False)
        _swap_wakeup_fd(expected=-1, new=self._write_fd)
        threading.Thread(target=self._watch, name="elasticd-signals", daemon=True).start()
        self.install_handlers()

    def install_handlers(self) -> None:
        """Guards each signal that has its default action, as after a script's temporary handler."""
        if _active is not self or not _is_main_thread() or self._is_released.is_set():
            return
        for number in _SIGNALS:
            if native_signals.handler_address(number) is None:
                _signal.signal(number, _HANDLER)  # SIG_IGN would be inherited across exec
                signal.siginterrupt(number, False)
                self._handler_addresses[number] = native_signals.handler_address(number)

    def delayed_signals(self) -> list[int]:
        return [
            int(number)
            for number in _SIGNALS
            if _signal.getsignal(number) is _HANDLER
            and native_signals.handler_address(number) == self._handler_addresses.get(number)
        ]

    def release(self) -> None:
        """Lets the signals take effect, because the agent is stopping this worker."""
        self._is_released.set()

    def restore(self) -> None:
        """Removes the handlers. A signal that has already arrived still takes effect."""
        global _active
        if _active is not self or not _is_main_thread():
            return
        for number in self.delayed_signals():
            signal.signal(number, signal.SIG_DFL)
        _swap_wakeup_fd(expected=self._write_fd, new=-1)
        _active = None
        os.close(self._write_fd)

    def _watch(self) -> None:
        with open(self._read_fd, "rb", buffering=0) as pipe:
            while received := pipe.read(1):
                if received[0] in self.delayed_signals():
                    self._deliver_when_due(received[0])

    def _deliver_when_due(self, number: int) -> None:
        while not self._is_released.wait(_ANNOUNCEMENT_WAIT_S) and self._is_job_stopping():
            pass
        native_signals.set_default_action(number)
        os.kill(os.getpid(), number)


def _swap_wakeup_fd(expected: int, new: int) -> None:
    """Sets the interpreter's wakeup file, unless another library is using it."""
    previous = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
    if previous != expected:
        signal.set_wakeup_fd(previous)


def _before_fork() -> None:
    """Blocks the signals until the child has removed the guard.

    A child that is terminated at once would otherwise report the signal through the wakeup file,
    which it shares with the worker. The worker would then die instead of the child.
    """
    _forking_thread.is_main = _is_main_thread()
    # Two calls, since the second may raise a handler's exception after it has changed the mask.
    _forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _restore_mask() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking_thread.mask)


def _after_fork_in_child() -> None:
    try:
        if _active:
            _active.restore()
        if "ELASTICD_GENERATION" in os.environ:
            child_signals.protect_fork(_forking_thread.is_main)
    finally:
        _restore_mask()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


os.register_at_fork(
    before=_before_fork, after_in_parent=_restore_mask, after_in_child=_after_fork_in_child
)
