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

from elasticd.agent.guest import wire
from elasticd.trainer import heap, link, torch_private
from elasticd.trainer.restart import gloo, unwinding
from elasticd.trainer.restart.fitness import Fitness, Size, note_the_code
from elasticd.trainer.restart.unwinding import Unwind

P = ParamSpec("P")
T = TypeVar("T")

_SIGNAL = signal.SIGRTMIN + 7
_AGAIN_S = 0.02
_CLEAN_UP_S = 0.5  # for an `except` or `finally` block, before it is interrupted too
_MAX_TEXT = 32_000
_NOT_WITHIN = {"_find_and_load", "_release"}  # half an import, or half a clean-up, would stay
_CHANGE_WITH_SIZE = ("RANK", "WORLD_SIZE", "GROUP_RANK")
_calls = itertools.count()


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
    growth = Size(max_new_memory, max_new_threads, max_new_descriptors, max_new_memory)

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        if not callable(function):
            raise TypeError("restartable takes a function, or its settings by name")

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            is_main = threading.current_thread() is threading.main_thread()
            is_outermost = is_main and signal.getsignal(_SIGNAL) == signal.SIG_DFL
            agent = link.connect() if is_outermost else None
            if agent is None:
                return function(*args, **kwargs)
            with contextlib.closing(_Harness(agent, timeout, Fitness(growth))) as harness:
                return harness.run(lambda: function(*args, **kwargs))

        return wrapper

    return decorate if function is None else decorate(function)


def _obstacle() -> str | None:
    if next(_calls):  # a replacement would be in the first, and join the others' groups
        return "it was in a second restartable call"
    if dist.is_initialized():
        return "its process group was made outside the function"
    if variable := _rank_variable_of_callers():
        return f"it read {variable} outside the function, and that can change"
    return "its Checkpointer or Progress was made outside" if unwinding.still_open else None


def _rank_variable_of_callers() -> str | None:
    """Returns a variable that a caller of the function names, and that a resize would change."""
    least, _, most = os.environ.get("ELASTICD_NNODES", "").partition(":")
    if least != most:
        for frame, _line in traceback.walk_stack(sys._getframe()):
            for variable in _CHANGE_WITH_SIZE:
                if variable in frame.f_code.co_consts:
                    return variable
    return None


class _Harness:
    def __init__(self, agent: link.Link, timeout_s: float, fitness: Fitness) -> None:
        self._agent = agent
        self._timeout_s = timeout_s
        self._fitness = fitness
        self._orders: queue.Queue[wire.Message | None] = queue.Queue(maxsize=8)
        self._outside = threading.Event()  # the function is not on the stack
        self._outside.set()
        self._ordered_at = 0.0
        self._pid = os.getpid()
        signal.signal(_SIGNAL, self._interrupt)
        self._listener = threading.Thread(target=self._listen, name="restartable", daemon=True)
        self._listener.start()

    def run(self, call: Callable[[], T]) -> T:
        if obstacle := _obstacle():
            self._agent.tell(wire.Unfit(obstacle))
            return call()
        # NCCL's watchdog would end the process. The agent sees a stuck collective by itself.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        gc.freeze()  # what is outside stays anyway, and each unwinding has a collection
        hook, has_grad = sys.excepthook, torch.is_grad_enabled()
        while True:
            note_the_code()
            if results := self._try(call):
                return results[0]
            self._await(wire.Unwind)
            for release in list(unwinding.still_open):
                release()
            torch_private.forget_the_world()
            sys.excepthook = hook  # each process group wraps it
            torch.set_grad_enabled(has_grad)
            gc.collect()
            heap.trim()
            objection = self._fitness.objection()
            self._agent.tell(wire.Unfit(objection) if objection else wire.Unwound())
            os.environ.update(self._await(wire.Assign).env)
            unwinding.is_ordered.clear()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._agent.tell(wire.Unfit("it had left the function"))
            with contextlib.suppress(OSError):
                self._agent.connection.socket.shutdown(socket.SHUT_RDWR)
            self._listener.join(self._timeout_s)
            self._agent.connection.close()
        unwinding.is_ordered.clear()
        signal.signal(_SIGNAL, signal.SIG_DFL)

    def _try(self, call: Callable[[], T]) -> list[T]:
        """Returns the result, or nothing once the agent has ordered it to unwind."""
        try:
            try:
                self._outside.clear()
                self._agent.tell(wire.Entered(self._timeout_s))
                result = call()
            finally:
                self._outside.set()
        except BaseException as error:
            self._outside.set()  # the signal may have come just before that line above
            if os.getpid() != self._pid or not self._is_victim(error):
                raise
            return []
        return [] if unwinding.is_ordered.is_set() else [result]

    def _is_victim(self, error: BaseException) -> bool:
        """The agent knows a lost peer when it sees one. A rank's own exception ends its process."""
        if not unwinding.is_ordered.is_set() and isinstance(error, Exception):
            summary = traceback.format_exception_only(error)[0].strip()[:1000]
            text = "".join(traceback.format_exception(error))[-_MAX_TEXT:]
            self._agent.tell(wire.Faltered(time.monotonic(), summary, text))
            order = self._orders.get()  # the keeper ends this process when the agent ends
            if isinstance(order, wire.Unwind):
                self._orders.put(order)
        return unwinding.is_ordered.is_set()

    def _await(self, kind: type[T]) -> T:
        while not isinstance(order := self._orders.get(), kind):
            if order is None:
                raise ConnectionError("the agent has gone")
        return order

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                order, _ = self._agent.connection.receive(None)
                if isinstance(order, wire.Unwind):
                    self._unwind()
                self._orders.put(order)
        self._orders.put(None)

    def _unwind(self) -> None:
        self._ordered_at = math.inf  # an abort can take a while
        unwinding.is_ordered.set()
        main = threading.main_thread().ident
        assert main is not None
        gloo.hang_up()
        torch_private.abort_nccl()
        self._ordered_at = time.monotonic()
        while not self._outside.is_set() and time.monotonic() < self._ordered_at + self._timeout_s:
            signal.pthread_kill(main, _SIGNAL)
            if not self._outside.wait(_AGAIN_S):
                gloo.hang_up()  # it may have made another group meanwhile

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        handled = sys.exc_info()[1]
        is_cleaning_up = handled is not None and time.monotonic() < self._ordered_at + _CLEAN_UP_S
        if self._outside.is_set() or is_cleaning_up or isinstance(handled, Unwind):
            return
        if _NOT_WITHIN.isdisjoint(frame.f_code.co_name for frame, _ in traceback.walk_stack(frame)):
            raise Unwind
