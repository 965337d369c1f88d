"""`phase`: tells the agent that a stretch of the script keeps its own time."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from datetime import timedelta

from elasticd.agent.runtime.ipc import worker_messages
from elasticd.trainer.client import connection

_NO_TIMEOUT_S = 1e12
_tokens = itertools.count()


@functools.cache
def _connection_for_pid(pid: int) -> connection.AgentConnection | None:
    return connection.connect()


@contextlib.contextmanager
def phase(name: str, timeout: float | timedelta | None) -> Iterator[None]:
    """Within the block, no pause is a hang, but taking longer than `timeout` seconds is.

        with phase("evaluation", timeout=1800):
            evaluate()

    None sets no deadline. It also works as a decorator, and does nothing without an agent.
    """
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not seconds > 0:
        raise ValueError(f"the timeout of the phase {name!r} must be above 0, not {timeout!r}")
    agent = _connection_for_pid(os.getpid())
    token = os.getpid() << 32 | next(_tokens) % 2**32
    if agent:
        agent.send(
            worker_messages.BeginPhase(
                token, str(name)[:100], min(float(seconds or "inf"), _NO_TIMEOUT_S)
            )
        )
    try:
        yield
    finally:
        if agent:
            agent.send(worker_messages.EndPhase(token))
