"""glibc keeps freed memory for the process until it is asked to give it back."""

import contextlib
import ctypes


def trim() -> None:
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
