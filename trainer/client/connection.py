"""Connects a worker to its agent, and reads what the agent tells it in the environment."""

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
        # If the agent has exited, the reaper is about to end this process.
        with contextlib.suppress(OSError):
            self.connection.send(message)

    def try_send(self, message: framing.IpcMessage) -> None:
        """Sends without waiting, or drops the message. Suits one that the next supersedes."""
        with contextlib.suppress(OSError):
            self.connection.try_send(message)


def connect() -> AgentConnection | None:
    """Opens a new connection to the agent. Returns None if this process has no agent."""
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
    """Returns the number of the job's current generation, counted from 1.

    Each restart or change of membership begins a generation. Under torchrun, the result is the
    restart count plus 1.
    """
    if "ELASTICD_GENERATION" in os.environ:
        return int(os.environ["ELASTICD_GENERATION"])
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) + 1


def elastic_node_range() -> tuple[int, int] | None:
    """Returns the minimum and maximum of `--nnodes`, if elasticd may change the number of nodes.

    Returns None for a job of fixed size, and without an agent.
    """
    minimum, _, maximum = os.environ.get("ELASTICD_NNODES", "").partition(":")
    return None if minimum == maximum else (int(minimum), int(maximum))


def give_up(reason: str, status: int = 1) -> NoReturn:
    """Ends the job without a restart, for an error that a restart cannot fix, such as a bad flag.

    Without an agent, the process prints the reason and exits.

    Arguments:

    - `reason`: the message for the user. elasticd shows it once, however many ranks give it.
    - `status`: the job's exit status: 1 for a failure, or 2 for bad usage.
    """
    if status not in (1, 2):
        raise ValueError(f"status must be 1 (failed) or 2 (bad usage), not {status}")
    if agent := connect():
        agent.send(worker_messages.GiveUpRequest(reason, status))
    else:
        print(f"error: {reason}", file=sys.stderr)
    sys.exit(status)
