"""The calls of the C library for signals that Python's `signal` module lacks."""

import ctypes

_PR_SET_PDEATHSIG = 1

# These calls are short, so they keep the GIL. They are looked up here, because a fork of a process
# with threads must not call the dynamic linker.
_libc = ctypes.PyDLL(None)
_sigaction, _signal, _prctl = _libc.sigaction, _libc.signal, _libc.prctl


def handler_address(number: int) -> int | None:
    """Returns the handler that the kernel would call, or None for the default action.

    Python does not know of handlers that native code installs, such as `faulthandler`'s.
    """
    action = (ctypes.c_void_p * 32)()  # larger than `struct sigaction`, whose handler comes first
    _sigaction(number, None, action)
    address: int | None = action[0]
    return address


def set_default_action(number: int) -> None:
    """Works in any thread, unlike `signal.signal`."""
    _signal(number, None)


def set_parent_death_signal(number: int) -> None:
    """Has the kernel send this signal when the thread that forked this process exits."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number), 0, 0, 0)
