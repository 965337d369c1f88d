"""The process in which an agent runs the writer."""

import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from elasticd.agent.guest import wire
from elasticd.agent.guest.connection import Connection
from elasticd.trainer.checkpoint import writer

_THREADS = 8
_MAIN = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as h; h.main()"


def argv() -> list[str]:
    """Starts it with this process's interpreter and packages."""
    return [sys.executable, "-c", _MAIN, json.dumps([os.path.abspath(entry) for entry in sys.path])]


def main() -> None:
    agent = Connection.to_agent()

    def save(order: wire.Save, fd: int) -> None:
        outcome = writer.write(fd)
        os.close(fd)
        agent.send(wire.Saved(order.ticket, order.step, outcome.committed, outcome.error))

    with ThreadPoolExecutor(_THREADS) as pool, contextlib.suppress(ConnectionError):
        while True:
            order, fds = agent.receive(None)
            if isinstance(order, wire.Save):
                pool.submit(save, order, fds[0])
