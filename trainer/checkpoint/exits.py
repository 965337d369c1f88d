"""Tells a clean end of a script from a failure, since only a clean end saves the live state."""

import concurrent.futures.thread  # noqa: F401  (see `call_at_clean_exit`)
import os
import sys
import threading
from collections.abc import Callable

from elasticd.agent.guest import wire


def is_clean(error: BaseException | None) -> bool:
    """Whether a `with` block that ends with this exception has ended normally."""
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))


def is_deliberate(error: BaseException | None) -> bool:
    """Whether a call of `close()` during this exception asks for a save.

    Scripts end their loops with these. During any other, the call comes from a `finally` block,
    and the state may be that of half a step.
    """
    return is_clean(error) or isinstance(error, KeyboardInterrupt | StopIteration)


def call_at_clean_exit(function: Callable[[], None]) -> None:
    """Calls it when the interpreter exits, unless the script is known to have failed.

    `atexit` handlers run too late, once thread pools accept no more work. The hooks of `threading`
    run in reverse order, so this one precedes the hook of `concurrent.futures`.
    """

    def hook() -> None:
        if not (hasattr(sys, "last_value") or wire.SCRIPT_FAILED_VARIABLE in os.environ):
            function()

    threading._register_atexit(hook)  # type: ignore[attr-defined]
