"""`restartable`: at a fault, the function is unwound, and called again in the next generation."""

import contextlib
import functools
import gc
import itertools
import math
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar, overload

import torch
import torch.distributed as dist

from elasticd.agent.runtime.ipc import framing, worker_messages
from elasticd.trainer import heap, torch_private
from elasticd.trainer.client import connection, interrupt
from elasticd.trainer.client.interrupt import RestartInterrupt
from elasticd.trainer.inprocess import gloo_abort
from elasticd.trainer.inprocess.reuse_check import ResourceUsage, ReuseCheck, track_source_files

P = ParamSpec("P")
T = TypeVar("T")

_INTERRUPT_SIGNAL = signal.SIGRTMIN + 7
_RESIGNAL_S = 0.02
_CLEANUP_GRACE_S = 0.5  # for an `except` or `finally` block, before it is interrupted too
_MAX_TRACEBACK_CHARS = 32_000
_UNINTERRUPTIBLE_FUNCTIONS = {
    "_find_and_load",
    "_release",
}  # half an import, or half a clean-up, would stay
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "GROUP_RANK")
_call_counter = itertools.count()


@overload
def restartable(function: Callable[P, T], /) -> Callable[P, T]: ...
@overload
def restartable(
    *,
    timeout: float = ...,
    max_new_memory: int = ...,
    max_new_threads: int = ...,
    max_new_descriptors: int = ...,
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def restartable(
    function: Callable[P, T] | None = None,
    /,
    *,
    timeout: float = 5.0,
    max_new_memory: int = 1 << 30,
    max_new_threads: int = 64,
    max_new_descriptors: int = 256,
) -> Callable[P, T] | Callable[[Callable[P, T]], Callable[P, T]]:
    """Under elasticd, a rank that survives a fault keeps its process, and all that it has built
    outside the function. Without an agent, the function is just called.

        @restartable
        def train(dataset):
            dist.init_process_group()
            ...  # make the model, restore, and train

    The function makes the process group, and everything that depends on the rank or the world
    size. A rank is replaced by a fresh process if it has not unwound after `timeout` seconds, or
    has grown by more than the limits (memory is in bytes) since it first did.
    """
    if not 0 < timeout < 3600:
        raise ValueError(f"timeout takes seconds, above 0 and below 3600; not {timeout!r}")
    growth = ResourceUsage(max_new_memory, max_new_threads, max_new_descriptors, max_new_memory)

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        if not callable(function):
            raise TypeError("restartable takes a function, or its settings by name")

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            is_main = threading.current_thread() is threading.main_thread()
            is_outermost = is_main and signal.getsignal(_INTERRUPT_SIGNAL) == signal.SIG_DFL
            agent = connection.connect() if is_outermost else None
            if agent is None:
                return function(*args, **kwargs)
            with contextlib.closing(_RestartLoop(agent, timeout, ReuseCheck(growth))) as harness:
                return harness.run(lambda: function(*args, **kwargs))

        return wrapper

    return decorate if function is None else decorate(function)


def _why_not_restartable() -> str | None:
    if next(_call_counter):  # a replacement would be in the first, and join the others' groups
        return "it was in a second restartable call"
    if dist.is_initialized():
        return "its process group was made outside the function"
    if variable := _find_rank_variable_in_callers():
        return f"it read {variable} outside the function, and that can change"
    return "its Checkpointer or Progress was made outside" if interrupt.close_callbacks else None


def _find_rank_variable_in_callers() -> str | None:
    """Returns a variable that a caller of the function names, and that a resize would change."""
    least, _, most = os.environ.get("ELASTICD_NNODES", "").partition(":")
    if least != most:
        for frame, _line in traceback.walk_stack(sys._getframe()):
            for variable in _RANK_VARIABLES:
                if variable in frame.f_code.co_consts:
                    return variable
    return None


class _RestartLoop:
    def __init__(
        self, agent: connection.AgentConnection, timeout_s: float, fitness: ReuseCheck
    ) -> None:
        self._agent = agent
        self._timeout_s = timeout_s
        self._reuse_check = fitness
        self._messages: queue.Queue[framing.IpcMessage | None] = queue.Queue(maxsize=8)
        self._outside_function = threading.Event()  # the function is not on the stack
        self._outside_function.set()
        self._interrupted_at = 0.0
        self._pid = os.getpid()
        signal.signal(_INTERRUPT_SIGNAL, self._on_signal)
        self._listener = threading.Thread(target=self._listen, name="restartable", daemon=True)
        self._listener.start()

    def run(self, call: Callable[[], T]) -> T:
        if obstacle := _why_not_restartable():
            self._agent.send(worker_messages.NotReusable(obstacle))
            return call()
        # NCCL's watchdog would end the process. The agent sees a stuck collective by itself.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        gc.freeze()  # what is outside stays anyway, and each unwinding has a collection
        hook, has_grad = sys.excepthook, torch.is_grad_enabled()
        while True:
            track_source_files()
            if results := self._run_once(call):
                return results[0]
            self._wait_for_message(worker_messages.InterruptFunction)
            for release in list(interrupt.close_callbacks):
                release()
            torch_private.reset_distributed_state()
            sys.excepthook = hook  # each process group wraps it
            torch.set_grad_enabled(has_grad)
            gc.collect()
            heap.trim()
            objection = self._reuse_check.why_not_reusable()
            self._agent.send(
                worker_messages.NotReusable(objection)
                if objection
                else worker_messages.FunctionInterrupted()
            )
            os.environ.update(self._wait_for_message(worker_messages.RankAssignment).env)
            interrupt.requested.clear()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._agent.send(worker_messages.NotReusable("it had left the function"))
            with contextlib.suppress(OSError):
                self._agent.connection.socket.shutdown(socket.SHUT_RDWR)
            self._listener.join(self._timeout_s)
            self._agent.connection.close()
        interrupt.requested.clear()
        signal.signal(_INTERRUPT_SIGNAL, signal.SIG_DFL)

    def _run_once(self, call: Callable[[], T]) -> list[T]:
        """Returns the result, or nothing once the agent has ordered it to unwind."""
        try:
            try:
                self._outside_function.clear()
                self._agent.send(worker_messages.FunctionEntered(self._timeout_s))
                result = call()
            finally:
                self._outside_function.set()
        except BaseException as error:
            self._outside_function.set()  # the signal may have come just before that line above
            if os.getpid() != self._pid or not self._is_peer_failure(error):
                raise
            return []
        return [] if interrupt.requested.is_set() else [result]

    def _is_peer_failure(self, error: BaseException) -> bool:
        """The agent knows a lost peer when it sees one. A rank's own exception ends its process."""
        if not interrupt.requested.is_set() and isinstance(error, Exception):
            summary = traceback.format_exception_only(error)[0].strip()[:1000]
            text = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK_CHARS:]
            self._agent.send(worker_messages.FunctionRaised(time.monotonic(), summary, text))
            order = self._messages.get()  # the keeper ends this process when the agent ends
            if isinstance(order, worker_messages.InterruptFunction):
                self._messages.put(order)
        return interrupt.requested.is_set()

    def _wait_for_message(self, kind: type[T]) -> T:
        while not isinstance(order := self._messages.get(), kind):
            if order is None:
                raise ConnectionError("the agent has gone")
        return order

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                order, _ = self._agent.connection.receive(None)
                if isinstance(order, worker_messages.InterruptFunction):
                    self._interrupt_main_thread()
                self._messages.put(order)
        self._messages.put(None)

    def _interrupt_main_thread(self) -> None:
        self._interrupted_at = math.inf  # an abort can take a while
        interrupt.requested.set()
        main = threading.main_thread().ident
        assert main is not None
        gloo_abort.shut_down_connections()
        torch_private.abort_nccl()
        self._interrupted_at = time.monotonic()
        while (
            not self._outside_function.is_set()
            and time.monotonic() < self._interrupted_at + self._timeout_s
        ):
            signal.pthread_kill(main, _INTERRUPT_SIGNAL)
            if not self._outside_function.wait(_RESIGNAL_S):
                gloo_abort.shut_down_connections()  # it may have made another group meanwhile

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        handled = sys.exc_info()[1]
        is_cleaning_up = (
            handled is not None and time.monotonic() < self._interrupted_at + _CLEANUP_GRACE_S
        )
        if (
            self._outside_function.is_set()
            or is_cleaning_up
            or isinstance(handled, RestartInterrupt)
        ):
            return
        if _UNINTERRUPTIBLE_FUNCTIONS.isdisjoint(
            frame.f_code.co_name for frame, _ in traceback.walk_stack(frame)
        ):
            raise RestartInterrupt
