"""The process in which an agent runs the writer. Its argument is the worker's `sys.path`."""

import contextlib
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

_THREADS = 64  # writes that are stuck on one file system must not hold up a rescue to another


def args() -> list[str]:
    return [os.path.abspath(__file__), json.dumps([os.path.abspath(entry) for entry in sys.path])]


def main() -> None:
    # A scheduler sends these to every process of a job, just when the last save is due.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    if sys.argv[1:]:
        sys.path[:] = json.loads(sys.argv[1])
    from elasticd.agent.guest.connection import Connection
    from elasticd.agent.snapshots.messages import Write, WriterReady
    from elasticd.trainer.checkpoint import writer

    agent = Connection.to_agent()

    def save(order: Write, fd: int) -> None:
        written = writer.write(fd, order)
        os.close(fd)
        agent.send(written)

    with ThreadPoolExecutor(_THREADS) as pool, contextlib.suppress(ConnectionError):
        agent.send(WriterReady())
        while True:
            order, fds = agent.receive(None)
            if isinstance(order, Write):
                pool.submit(save, order, fds[0])


if __name__ == "__main__":
    main()
