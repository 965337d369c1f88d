"""The messages between an agent and the processes that it started, and their framing.

A frame is a header (length of the body, number of descriptors) and a JSON object. The two ends
may be different releases, so a reader skips the types and fields that it does not know.
Times are readings of `time.monotonic`, which all processes on a host share.
"""

from __future__ import annotations

import json
import os
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

ADDRESS_VARIABLE = "ELASTICD_AGENT"
PROCESS_VARIABLE = "ELASTICD_PROCESS"

MAX_BODY_BYTES = 8 << 20
MAX_FDS = 8
TIMEOUT_S = 600.0

_HEADER = struct.Struct("!IB")
_TYPES: dict[str, type[Message]] = {}
_JSON_TYPES: dict[str, Any] = {
    "str": str,
    "int": int,
    "float": (int, float),
    "bool": bool,
    "list": list,
    "dict": dict,
}


class WireError(ConnectionError):
    """The other end sent something that is not a message."""


@dataclass(frozen=True)
class Message:
    def __init_subclass__(cls) -> None:
        _TYPES[cls.__name__] = cls


# Between the agent and a keeper.


@dataclass(frozen=True)
class Spawn(Message):
    """Start the kept process. Carries its stdout and stderr."""

    argv: list[str]
    env: dict[str, str]


@dataclass(frozen=True)
class Spawned(Message):
    pid: int


@dataclass(frozen=True)
class SignalTree(Message):
    number: int


@dataclass(frozen=True)
class KillRoot(Message):
    """Kill the kept process, and leave the rest of its tree alone."""


@dataclass(frozen=True)
class Exited(Message):
    code: int  # negative for a signal
    at: float


# Between the agent and a worker.


@dataclass(frozen=True)
class Hello(Message):
    """Opens every connection to the agent's address."""

    process: str


@dataclass(frozen=True)
class Assign(Message):
    """A worker's place in a generation."""

    run: str
    generation: int
    env: dict[str, str]


@dataclass(frozen=True)
class Imported(Message):
    """What a worker has imported since its last report."""

    modules: list[dict[str, Any]]  # name, file, and the script's changes to the environment
    own_modules: list[str]
    watched: dict[str, int]  # path to mtime: a change here outdates the template


@dataclass(frozen=True)
class Communicated(Message):
    """The worker has completed another collective."""


@dataclass(frozen=True)
class Raised(Message):
    """The script has ended with an exception, or has asked to exit with an error."""

    at: float
    summary: str
    place: str
    traceback: str
    printed: str  # what the exception hook wrote, kept from the console


@dataclass(frozen=True)
class GaveUp(Message):
    """The failure that follows is one that a restart cannot mend."""

    reason: str
    status: int


@dataclass(frozen=True)
class Resumed(Message):
    step: int


@dataclass(frozen=True)
class Stepped(Message):
    step: int


# From a worker, through the agent, to the checkpoint writer, and back.


@dataclass(frozen=True)
class NeedWriter(Message):
    """Answered by `WriterIdle` once the saves of earlier generations have ended."""

    argv: list[str]


@dataclass(frozen=True)
class WriterIdle(Message):
    pass


@dataclass(frozen=True)
class Save(Message):
    """Carries the descriptor of one rank's snapshot."""

    ticket: int
    step: int


@dataclass(frozen=True)
class Saved(Message):
    ticket: int
    step: int
    committed: bool  # this part was the last, and completed the checkpoint
    error: str  # empty if the part was written


# Between the agent and the template.


@dataclass(frozen=True)
class Preload(Message):
    modules: list[dict[str, Any]]
    own_modules: list[str]
    watched: dict[str, int]
    rank_variables: list[str]
    left_out: list[str]


@dataclass(frozen=True)
class Fork(Message):
    """Fork a keeper. Carries that keeper's end of its connection to the agent."""


@dataclass(frozen=True)
class Check(Message):
    """Would a fork still be the same as a fresh start?"""


@dataclass(frozen=True)
class Verdict(Message):
    """Answers `Preload` and `Check`."""

    problem: str  # empty if all is well
    module: str  # the import that caused it, if one did


# Between the agent and the store host.


@dataclass(frozen=True)
class HostStore(Message):
    """Replace that purpose's store with an empty one. Carries its listening socket."""

    purpose: str
    port: int


@dataclass(frozen=True)
class StoreReady(Message):
    pass


def encode(message: Message, fd_count: int = 0) -> bytes:
    body = json.dumps({"type": type(message).__name__, **vars(message)}).encode()
    if len(body) > MAX_BODY_BYTES:
        raise WireError(f"a {type(message).__name__} of {len(body)} bytes is over the limit")
    return _HEADER.pack(len(body), fd_count) + body


def decode(body: bytes) -> Message | None:
    """Returns None for a type from a later release."""
    try:
        values = json.loads(body)
        kind = _TYPES.get(values["type"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise WireError(f"not a message: {error!r}") from None
    if kind is None:
        return None
    for field in fields(kind):
        if not isinstance(values.get(field.name), _JSON_TYPES[str(field.type).split("[")[0]]):
            raise WireError(f"{kind.__name__}.{field.name} is not a {field.type}")
    return kind(**{field.name: values[field.name] for field in fields(kind)})


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


class Connection:
    """Messages and descriptors over a Unix stream socket."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.set_inheritable(False)
        self.socket = sock
        self._buffer = bytearray()
        self._fds: deque[int] = deque()
        self._sending = threading.Lock()

    @classmethod
    def to_agent(cls) -> Connection:
        """Connects as the process that the environment names."""
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(TIMEOUT_S)
        try:
            sock.connect("\0" + os.environ[ADDRESS_VARIABLE])
        except OSError:
            sock.close()
            raise
        connection = cls(sock)
        connection.send(Hello(os.environ[PROCESS_VARIABLE]))
        return connection

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        data = encode(message, len(fds))
        with self._sending:
            while data:
                if not self._wait(select.POLLOUT, TIMEOUT_S):
                    raise TimeoutError(f"the other end read nothing for {TIMEOUT_S:.0f} s")
                data, fds = data[self.write(data, fds) :], ()

    def offer(self, message: Message) -> None:
        """Sends a short message unless the other end has fallen behind."""
        if self._wait(select.POLLOUT, 0):
            self.send(message)

    def write(self, data: bytes, fds: Sequence[int]) -> int:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
        return self.socket.sendmsg([data], rights if fds else [], socket.MSG_NOSIGNAL)

    def receive(self, timeout_s: float | None = TIMEOUT_S) -> tuple[Message, list[int]]:
        """Waits for a message. Only a server, which ends with its client, waits without limit."""
        began = time.monotonic()
        while (packet := self.poll()) is None:
            left_s = None if timeout_s is None else max(0, began + timeout_s - time.monotonic())
            if not self._wait(select.POLLIN, left_s):
                raise TimeoutError(f"no answer within {timeout_s:.0f} s")
        return packet

    def poll(self) -> tuple[Message, list[int]] | None:
        """Returns the next message if it has arrived. Raises ConnectionError at the end."""
        while (packet := self._take()) is None:
            try:
                data, fds, _, _ = socket.recv_fds(self.socket, 1 << 16, MAX_FDS)
            except BlockingIOError:
                return None
            for fd in fds:
                os.set_inheritable(fd, False)
            self._fds.extend(fds)
            if not data:
                raise ConnectionError("the connection was closed")
            if len(self._fds) > 2 * MAX_FDS:
                raise WireError("descriptors arrived without a message")
            self._buffer += data
        return packet

    def close(self) -> None:
        self.socket.close()
        while self._fds:
            os.close(self._fds.pop())

    def _take(self) -> tuple[Message, list[int]] | None:
        while len(self._buffer) >= _HEADER.size:
            length, fd_count = _HEADER.unpack_from(self._buffer)
            if length > MAX_BODY_BYTES or fd_count > len(self._fds):
                raise WireError(f"a frame claims {length} bytes and {fd_count} descriptors")
            end = _HEADER.size + length
            if len(self._buffer) < end:
                break
            message = decode(bytes(self._buffer[_HEADER.size : end]))
            del self._buffer[:end]
            fds = [self._fds.popleft() for _ in range(fd_count)]
            if message is not None:
                return message, fds
            close_all(fds)
        return None

    def _wait(self, event: int, timeout_s: float | None) -> bool:
        poller = select.poll()
        poller.register(self.socket, event)
        return bool(poller.poll(None if timeout_s is None else timeout_s * 1000))
