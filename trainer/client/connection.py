"""A worker's connection to its agent, where it has one."""

import contextlib
import os
import sys
from dataclasses import dataclass
from typing import NoReturn

from elasticd.agent.runtime.ipc import framing, worker_messages
from elasticd.agent.runtime.ipc.connection import IpcConnection


@dataclass(frozen=True)
class AgentConnection:
    connection: IpcConnection
    run_id: str
    generation: int

    def send(self, message: framing.IpcMessage) -> None:
        with contextlib.suppress(OSError):  # if the agent has gone, this process is about to go
            self.connection.send(message)

    def try_send(self, message: framing.IpcMessage) -> None:
        """For news that the next message will outdate. Never waits."""
        with contextlib.suppress(OSError):
            self.connection.try_send(message)


def connect() -> AgentConnection | None:
    if framing.AGENT_ADDRESS_VARIABLE not in os.environ:
        return None
    try:
        connection = IpcConnection.connect_to_agent()
        assignment, _ = connection.receive()
    except OSError:  # the variables came from a job that has ended, or that runs on another host
        return None
    assert isinstance(assignment, worker_messages.RankAssignment)
    return AgentConnection(connection, assignment.run, assignment.generation)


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
        link.send(worker_messages.GiveUpRequest(reason, status))
    else:
        print(f"error: {reason}", file=sys.stderr)
    sys.exit(status)
