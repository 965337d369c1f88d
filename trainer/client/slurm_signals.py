"""Keeps Slurm's signals from killing a worker before it has saved.

Slurm sends SIGTERM and SIGUSR1 to every process of a job. A worker that can save ignores them, and
its agent stops it after the last step.
"""

import ctypes
import os
import signal
import threading

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_libc = ctypes.CDLL(None)


class SlurmSignalGuard:
    """Ignores those of the two signals for which the script has no handler of its own."""

    def __init__(self) -> None:
        is_needed = "SLURM_JOB_ID" in os.environ and _is_main_thread()
        self._ignored_signals = [
            number
            for number in _SIGNALS
            if is_needed and signal.getsignal(number) == signal.SIG_DFL
        ]
        for number in self._ignored_signals:
            _ignore_signal(number)

    def terminate(self) -> None:
        """Ends the process with SIGTERM, because it may have ignored the agent's SIGTERM.

        Any thread may call this. It resets the handler through libc, since `signal.signal` works
        only in the main thread.
        """
        if (
            signal.SIGTERM in self._ignored_signals
            and signal.getsignal(signal.SIGTERM) is _noop_handler
        ):
            _libc.signal(signal.SIGTERM, None)
            os.kill(os.getpid(), signal.SIGTERM)

    def restore(self) -> None:
        if _is_main_thread():
            self._ignored_signals = []
            _restore_defaults()


def _noop_handler(number: int, frame: object) -> None:
    pass


def _ignore_signal(number: int) -> None:
    signal.signal(number, _noop_handler)  # SIG_IGN would be inherited across exec
    signal.siginterrupt(number, False)


def _restore_defaults() -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) is _noop_handler:
            signal.signal(number, signal.SIG_DFL)


def _after_fork_in_child() -> None:
    """Makes a worker's forked children ignore SIGUSR1, which warns of Slurm's time limit.

    If a data loader's process died of that signal, the worker's last step would fail.
    """
    _restore_defaults()
    is_slurm_worker = {"SLURM_JOB_ID", "ELASTICD_GENERATION"} <= os.environ.keys()
    if is_slurm_worker and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        _ignore_signal(signal.SIGUSR1)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


os.register_at_fork(after_in_child=_after_fork_in_child)
