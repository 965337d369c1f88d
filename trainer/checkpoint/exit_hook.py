"""Tells a clean end of a script from a failure, since only a clean end saves the live state."""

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
    """Whether a `with` block that ends with this exception has ended normally."""
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))


def should_save_on_close(error: BaseException | None) -> bool:
    """Whether a call of `close()` during this exception asks for a save.

    Scripts end their loops with these. During any other, the call may come from a `finally` block,
    and the state may be that of half a step.
    """
    return is_clean_exit(error) or isinstance(error, KeyboardInterrupt | StopIteration)


class ExitHook:
    """Calls `save` when the interpreter exits, unless the script is known to have failed.

    `save` returns False if it has failed, and the process then exits with status 1.

    `atexit` handlers run too late to save, once thread pools accept no more work. The hooks of
    `threading` run in reverse order, so this one precedes the hook of `concurrent.futures`.
    """

    def __init__(self, save: Callable[[], bool]) -> None:
        self._save = save
        self._has_failed = False
        self._outermost_frame: FrameType | None = None
        threading._register_atexit(self._run)  # type: ignore[attr-defined]
        atexit.register(self._set_exit_status)

    def record_main_frame(self) -> None:
        """Call this while the script is running, so that `has_script_returned` can tell."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame and frame.f_back:
            frame = frame.f_back
        self._outermost_frame = frame

    @property
    def has_script_returned(self) -> bool:
        """False after `sys.exit`, whose status Python does not show to exit hooks."""
        frame = self._outermost_frame
        if frame is None:
            return False
        last_instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        return last_instruction.startswith("RETURN")

    def _run(self) -> None:
        if not (hasattr(sys, "last_value") or worker_messages.SCRIPT_FAILED_VARIABLE in os.environ):
            self._has_failed = not self._save()

    def _set_exit_status(self) -> None:
        if self._has_failed:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
