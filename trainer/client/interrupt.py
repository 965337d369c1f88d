"""The exception that interrupts a `restartable` function, and the flag that is set before it."""

import threading
from collections.abc import Callable


class RestartInterrupt(BaseException):
    """Derives from `BaseException`, so that `except Exception` does not catch it."""


requested = threading.Event()
# Each callback closes a `Checkpointer` or `Progress` that is connected to the agent.
close_callbacks: set[Callable[[], None]] = set()


def raise_if_requested() -> None:
    """Raises `RestartInterrupt` if a restart has begun.

    A script that caught the error of a failed collective has an incomplete step, which must not
    be saved.
    """
    if requested.is_set():
        raise RestartInterrupt
