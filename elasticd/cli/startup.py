"""What the `elasticd` command does before its imports, which take much of its start-up time.

The kernel drops a signal to PID 1 unless that has a handler, and makes PID 1 the parent of all
orphans. As PID 1, the command therefore forks, and the parent does nothing but forward signals and
reap. One process could not do both jobs: `waitpid(-1)` would take the exit statuses that
`subprocess` is waiting for.
"""

import os
import signal
import sys

_EXIT_STOPPED = 75
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGHUP)
# A terminal sends these to the whole process group, so the child has received them already.
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
_SI_KERNEL = 0x80

_received_signals: set[int] = set()


class StoppedEarly(SystemExit):
    """A stop signal has arrived before there was an agent to stop."""


def main() -> int:
    """The entry point of the `elasticd` command."""
    all_signals = signal.valid_signals()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, all_signals)
    if os.getpid() == 1:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # SIG_IGN would discard the child's status
        if child := os.fork():
            os._exit(_run_as_init(child))
    _handle_early_signals(sys.argv[1:2])
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    from elasticd.cli import dispatch

    return dispatch.main()


def exit_if_stopped() -> None:
    """Acts on an early signal whose exception was lost, as happens in a finalizer."""
    if _received_signals:
        raise StoppedEarly(_EXIT_STOPPED)


def keep_only(numbers: set[int]) -> None:
    """Gives the signals that are not among these their default action again."""
    for number in set(_STOP_SIGNALS) - numbers:
        if signal.getsignal(number) is _stop_early:
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)


def _handle_early_signals(command: list[str]) -> None:
    """Makes a stop signal end `run` and `serve` until their event loop handles it."""
    if command not in (["run"], ["serve"]):
        return
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP:
            signal.signal(number, _stop_early)
        elif signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            # A service that is about to read its config has nothing to reload.
            signal.signal(number, _stop_early if command == ["run"] else lambda *_: None)


def _stop_early(number: int, frame: object) -> None:
    _received_signals.add(number)
    raise StoppedEarly(_EXIT_STOPPED)


def _run_as_init(child: int) -> int:
    """Returns the child's exit status, or 128 plus its signal. All signals must be blocked."""
    while True:
        received = signal.sigwaitinfo(signal.valid_signals())
        number = received.si_signo
        if number != signal.SIGCHLD:
            if not (number in _KEYBOARD_SIGNALS and received.si_code == _SI_KERNEL):
                os.kill(child, number)
            continue
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            if exited[0] == child:
                code = os.waitstatus_to_exitcode(exited[1])
                return code if code >= 0 else 128 - code
