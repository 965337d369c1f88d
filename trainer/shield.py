"""Slurm signals every process of a job. A worker that could still save lets its agent decide."""

import ctypes
import os
import signal
import threading

_NUMBERS = (signal.SIGTERM, signal.SIGUSR1)
_libc = ctypes.CDLL(None)


class Shield:
    def __init__(self) -> None:
        """A signal that the script handles itself is left to it."""
        is_needed = "SLURM_JOB_ID" in os.environ and _is_main()
        self._numbers = [n for n in _NUMBERS if is_needed and signal.getsignal(n) == signal.SIG_DFL]
        for number in self._numbers:
            _raise(number)

    def give_way(self) -> None:
        """From any thread. The agent's own SIGTERM may have been let pass already."""
        if signal.SIGTERM in self._numbers and signal.getsignal(signal.SIGTERM) is _let_pass:
            _libc.signal(signal.SIGTERM, None)
            os.kill(os.getpid(), signal.SIGTERM)

    def lower(self) -> None:
        if _is_main():
            self._numbers = []
            _lower()


def _let_pass(number: int, frame: object) -> None:
    pass


def _raise(number: int) -> None:
    signal.signal(number, _let_pass)  # SIG_IGN would outlive an exec
    signal.siginterrupt(number, False)


def _lower() -> None:
    for number in _NUMBERS:
        if signal.getsignal(number) is _let_pass:
            signal.signal(number, signal.SIG_DFL)


def _in_a_fork() -> None:
    """A data loader's process that died of the time limit's warning would fail the last step."""
    _lower()
    is_a_workers = {"SLURM_JOB_ID", "ELASTICD_GENERATION"} <= os.environ.keys()
    if is_a_workers and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        _raise(signal.SIGUSR1)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


os.register_at_fork(after_in_child=_in_a_fork)
