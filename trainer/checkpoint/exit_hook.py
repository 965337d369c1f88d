"""Distinguishes a clean exit from a failure, because only a clean exit saves the live state."""

import atexit
import concurrent.futures.thread  # noqa: F401  (see `ExitHook`)
import dis
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType

from elasticd.agent.runtime.ipc import worker_messages


def is_clean_exit(error: BaseException | None) -> bool:
    """Returns whether a `with` block that ends with this exception has ended normally."""
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))


def should_save_on_close(error: BaseException | None) -> bool:
    """Returns whether `close()` should save while this exception is being handled.

    Scripts end their loops on purpose with `KeyboardInterrupt` or `StopIteration`. With any other
    exception, the call may come from a `finally` block in the middle of a step.
    """
    return is_clean_exit(error) or isinstance(error, KeyboardInterrupt | StopIteration)


class ExitHook:
    """Calls `save` when the interpreter exits, unless the script is known to have failed.

    `save` returns False if it has failed, and the process then exits with status 1.

    An `atexit` handler would run too late, when thread pools no longer accept work. The exit hooks
    of `threading` run in reverse order of registration. This module imports `concurrent.futures`
    first, so that `save` runs before the pools shut down.
    """

    def __init__(self, save: Callable[[], bool]) -> None:
        self._save = save
        self._has_failed = False
        self._outermost_frame: FrameType | None = None
        threading._register_atexit(self._run)  # type: ignore[attr-defined]
        atexit.register(self._set_exit_status)

    def record_main_frame(self) -> None:
        """Keeps the main thread's outermost frame for `has_script_returned`."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and frame.f_back:
            frame = frame.f_back
        self._outermost_frame = frame

    @property
    def has_script_returned(self) -> bool:
        """True if the script ran to its end. False after `sys.exit`, whose status is unknown."""
        frame = self._outermost_frame
        if frame is None:
            return False
        last_instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        return last_instruction.startswith("RETURN")

    def _run(self) -> None:
        has_uncaught_exception = hasattr(sys, "last_value")
        if not (has_uncaught_exception or worker_messages.SCRIPT_FAILED_VARIABLE in os.environ):
            self._has_failed = not self._save()

    def _set_exit_status(self) -> None:
        if self._has_failed:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
