"""Returns freed heap memory to the operating system. glibc otherwise keeps it for reuse."""

import contextlib
import ctypes


def trim() -> None:
    with contextlib.suppress(AttributeError):  # the C library is not glibc
        ctypes.CDLL(None).malloc_trim(0)
