"""Keeps a signal that is sent to every process of a job from killing a worker before it has saved.

Slurm, SkyPilot and systemd's `KillMode=control-group` signal the workers along with the agent. A
worker that can save therefore delays SIGTERM and SIGUSR1 while the job is stopping. If the job does
not begin to stop, the signal was meant for this worker alone, and ends it.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# An agent that has received the same signal announces its stop within this time.
_ANNOUNCEMENT_WAIT_S = 5.0
_PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None)
_active: "SignalGuard | None" = None


class SignalGuard:
    """Delays those of the two signals for which the script has no handler of its own.

    Python runs a handler only once the main thread leaves native code, which it may never do in a
    collective. A thread therefore learns of the signals through the interpreter's wakeup file.
    """

    def __init__(self, is_job_stopping: Callable[[], bool]) -> None:
        global _active
        self._is_job_stopping = is_job_stopping
        self._is_released = threading.Event()
        if not _is_main_thread():
            return
        if _active:  # another thread has closed its session, and could not restore the handlers
            _active.restore()
        _active = self
        self._read_fd, self._write_fd = os.pipe()
        os.set_blocking(self._write_fd, False)
        _swap_wakeup_fd(expected=-1, new=self._write_fd)
        threading.Thread(target=self._watch, name="elasticd-signals", daemon=True).start()
        for number in _SIGNALS:
            if _has_default_action(number):
                signal.signal(number, _record_signal)  # SIG_IGN would be inherited across exec
                signal.siginterrupt(number, False)

    def release(self) -> None:
        """Lets the signals take effect, because the agent is stopping this worker."""
        self._is_released.set()

    def restore(self) -> None:
        """Removes the handlers. A signal that has already arrived still takes effect."""
        global _active
        if _active is not self or not _is_main_thread():
            return
        for number in _SIGNALS:
            if signal.getsignal(number) is _record_signal:
                signal.signal(number, signal.SIG_DFL)
        _swap_wakeup_fd(expected=self._write_fd, new=-1)
        _active = None
        os.close(self._write_fd)

    def _watch(self) -> None:
        with open(self._read_fd, "rb", buffering=0) as pipe:
            while received := pipe.read(1):
                if received[0] in _SIGNALS and signal.getsignal(received[0]) is _record_signal:
                    self._deliver_when_due(received[0])

    def _deliver_when_due(self, number: int) -> None:
        while not self._is_released.wait(_ANNOUNCEMENT_WAIT_S) and self._is_job_stopping():
            pass
        _libc.signal(number, None)  # `signal.signal` works only in the main thread
        os.kill(os.getpid(), number)


def _record_signal(number: int, frame: object) -> None:
    """Tells the thread, in case another library, such as asyncio, has the wakeup file."""
    if _active:
        with contextlib.suppress(OSError):
            os.write(_active._write_fd, bytes([number]))


def _has_default_action(number: int) -> bool:
    """Asks the kernel, since Python does not know of handlers such as `faulthandler`'s."""
    action = (ctypes.c_void_p * 32)()  # larger than `struct sigaction`, whose handler comes first
    _libc.sigaction(number, None, action)
    return action[0] is None


def _swap_wakeup_fd(expected: int, new: int) -> None:
    """Sets the interpreter's wakeup file, unless another library is using it."""
    previous = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
    if previous != expected:
        signal.set_wakeup_fd(previous)


def _after_fork_in_child() -> None:
    """Makes SIGUSR1 end a worker's forked child only together with its parent.

    If a data loader's process died of that signal, the worker's last step would fail.
    """
    if _active:
        _active.restore()
    if "ELASTICD_GENERATION" not in os.environ:
        return
    parent = os.getppid()

    def exit_with_parent(number: int, frame: object) -> None:
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM), 0, 0, 0)
        if os.getppid() != parent:
            os.kill(os.getpid(), signal.SIGTERM)

    if _has_default_action(signal.SIGUSR1):
        signal.signal(signal.SIGUSR1, exit_with_parent)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


os.register_at_fork(after_in_child=_after_fork_in_child)
