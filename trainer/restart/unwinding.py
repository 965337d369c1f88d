"""The exception that unwinds a `restartable` function, and the flag that goes up before it."""

import threading
from collections.abc import Callable


class Unwind(BaseException):
    """Not an `Exception`, so that `except Exception` lets it pass."""


is_ordered = threading.Event()
still_open: set[Callable[[], None]] = set()  # these close what has a line to the agent


def check() -> None:
    """A script that swallowed a failed collective has half a step, which must not be saved."""
    if is_ordered.is_set():
        raise Unwind
