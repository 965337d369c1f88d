"""Slurm signals every process of a job. A worker that could still save lets its agent decide."""

import ctypes
import os
import signal
import threading

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_libc = ctypes.CDLL(None)


class SlurmSignalGuard:
    def __init__(self) -> None:
        """A signal that the script handles itself is left to it."""
        is_needed = "SLURM_JOB_ID" in os.environ and _is_main_thread()
        self._ignored_signals = [
            n for n in _SIGNALS if is_needed and signal.getsignal(n) == signal.SIG_DFL
        ]
        for number in self._ignored_signals:
            _ignore_signal(number)

    def terminate(self) -> None:
        """From any thread. The agent's own SIGTERM may have been let pass already."""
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
    signal.signal(number, _noop_handler)  # SIG_IGN would outlive an exec
    signal.siginterrupt(number, False)


def _restore_defaults() -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) is _noop_handler:
            signal.signal(number, signal.SIG_DFL)


def _after_fork_in_child() -> None:
    """A data loader's process that died of the time limit's warning would fail the last step."""
    _restore_defaults()
    is_a_workers = {"SLURM_JOB_ID", "ELASTICD_GENERATION"} <= os.environ.keys()
    if is_a_workers and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        _ignore_signal(signal.SIGUSR1)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


os.register_at_fork(after_in_child=_after_fork_in_child)
