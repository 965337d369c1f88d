"""A worker's connection to its agent, where it has one."""

import contextlib
import os
import sys
from dataclasses import dataclass
from typing import NoReturn

from elasticd.agent.guest import wire
from elasticd.agent.guest.connection import Connection


@dataclass(frozen=True)
class Link:
    connection: Connection
    run: str
    generation: int

    def tell(self, message: wire.Message) -> None:
        with contextlib.suppress(OSError):  # if the agent has gone, this process is about to go
            self.connection.send(message)

    def offer(self, message: wire.Message) -> None:
        """For news that the next message will outdate. Never waits."""
        with contextlib.suppress(OSError):
            self.connection.offer(message)


def connect() -> Link | None:
    if wire.ADDRESS_VARIABLE not in os.environ:
        return None
    try:
        connection = Connection.to_agent()
        assignment, _ = connection.receive()
    except OSError:  # the variables came from a job that has ended, or that runs on another host
        return None
    assert isinstance(assignment, wire.Assign)
    return Link(connection, assignment.run, assignment.generation)


def generation() -> int:
    """The number of the job's current attempt, from 1."""
    if "ELASTICD_GENERATION" in os.environ:
        return int(os.environ["ELASTICD_GENERATION"])
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) + 1


def give_up(reason: str, status: int = 1) -> NoReturn:
    """Ends the job over something that no restart can mend, such as a bad flag.

    Under elasticd the reason is shown once, however many ranks give it, and `status` becomes the
    job's exit status: 1 for a failure, or 2 for bad usage.
    """
    if status not in (1, 2):
        raise ValueError(f"status must be 1 (failed) or 2 (bad usage), not {status}")
    if link := connect():
        link.tell(wire.GaveUp(reason, status))
    else:
        print(f"error: {reason}", file=sys.stderr)
    sys.exit(status)
