"""Keeps a signal that is sent to every process of a job from killing a worker's data loader.

If one of the loader's processes died, the worker's last step would fail before it could be saved.
"""

import contextlib
import functools
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

from elasticd.agent.runtime import torch_private
from elasticd.trainer.client import native_signals


def protect_fork(is_forked_by_main_thread: bool) -> None:
    """Runs in each new fork of a worker. Only a DataLoader's processes outlive SIGTERM."""
    parent = os.getppid()

    def exit_with_parent(number: int, frame: object) -> None:
        native_signals.set_parent_death_signal(signal.SIGTERM)
        if os.getppid() != parent:
            os.kill(os.getpid(), signal.SIGTERM)

    if native_signals.handler_address(signal.SIGUSR1) is None:
        signal.signal(signal.SIGUSR1, exit_with_parent)
    if is_forked_by_main_thread:  # another thread may exit while its loader is still in use
        torch_private.call_in_data_loader(functools.partial(_protect_loader, parent))


def _protect_loader(parent: int) -> None:
    """Ignores SIGTERM unless it comes from the worker, and ends this process with the worker.

    Python's handlers cannot see who sent a signal, so the signal is blocked and a thread takes it.
    """
    if os.getppid() != parent:
        return
    native_signals.set_parent_death_signal(signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    _unblock_sigterm_in_children()
    args = (parent, native_signals.handler_address(signal.SIGTERM))
    threading.Thread(target=_take_sigterms, args=args, name="elasticd-signals", daemon=True).start()


def _take_sigterms(parent: int, torch_handler: int | None) -> None:
    while True:
        sender = signal.sigwaitinfo([signal.SIGTERM]).si_pid
        if native_signals.handler_address(signal.SIGTERM) != torch_handler:
            with _sigterm_unblocked():  # `worker_init_fn` or the dataset has its own handler
                signal.raise_signal(signal.SIGTERM)
        elif sender == parent:
            os._exit(0)  # as torch's handler does


def _unblock_sigterm_in_children() -> None:
    """Lets a dataset terminate the processes that it starts, which would inherit the mask."""
    start_program = subprocess.Popen.__init__

    @functools.wraps(start_program)
    def start_unblocked(*args: Any, **kwargs: Any) -> None:
        with _sigterm_unblocked():
            start_program(*args, **kwargs)

    subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]
    os.register_at_fork(
        after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    )


@contextlib.contextmanager
def _sigterm_unblocked() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
