"""The exception that unwinds a `restartable` function, and the flag that goes up before it."""

import threading
from collections.abc import Callable


class RestartInterrupt(BaseException):
    """Not an `Exception`, so that `except Exception` lets it pass."""


requested = threading.Event()
close_callbacks: set[Callable[[], None]] = set()  # these close what has a line to the agent


def raise_if_requested() -> None:
    """A script that swallowed a failed collective has half a step, which must not be saved."""
    if requested.is_set():
        raise RestartInterrupt
