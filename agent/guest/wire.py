"""The messages between an agent and the processes that it started, and their framing.

A frame is a header (length of the body, number of descriptors) and a JSON object. The two ends
may be different releases, so a reader skips the types and fields that it does not know.
Times are readings of `time.monotonic`, which all processes on a host share.
"""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any

ADDRESS_VARIABLE = "ELASTICD_AGENT"
# Set in a worker whose script has failed. Exit handlers cannot see the exit status.
SCRIPT_FAILED_VARIABLE = "ELASTICD_SCRIPT_FAILED"
PROCESS_VARIABLE = "ELASTICD_PROCESS"

MAX_BODY_BYTES = 8 << 20
MAX_FDS = 8
TIMEOUT_S = 600.0

# The `place` of a warm worker's failure, when it finds that a preloaded import does not fit.
PRELOAD_MISMATCH = "a preloaded import"
# The `problem` of an import that may be fit, if a new template makes it with what is known now.
IMPORT_AGAIN = "has to be imported again"

HEADER = struct.Struct("!IB")
_TYPES: dict[str, type[Message]] = {}
_JSON_TYPES: dict[str, Any] = {
    "str": str,
    "int": int,
    "float": (int, float),
    "bool": bool,
    "list": list,
    "dict": dict,
    "None": type(None),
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
    paces: bool = False  # whether to measure its time outside collectives


@dataclass(frozen=True)
class Imported(Message):
    """What a worker has imported since its last report."""

    modules: list[dict[str, Any]]  # the outermost imports, as `imports.ImportLog` describes them
    own_modules: list[str]
    own_files: dict[str, int]  # each with its `origins.stamp`
    installed_files: dict[str, int]  # the same, and the site folders
    problem: str = ""  # why the worker has stopped reporting modules


@dataclass(frozen=True)
class Communicated(Message):
    """The worker has begun or completed another collective."""

    completed: bool  # any at all


@dataclass(frozen=True)
class Paced(Message):
    outside: float
    starved: float
    groups: list[str]


@dataclass(frozen=True)
class Look(Message):
    """To a probe. With a ticket other than 0, the answer has the stacks of all threads."""

    ticket: int
    deep: bool  # read the flight recorder
    record_file: str  # and save it here


@dataclass(frozen=True)
class Looked(Message):
    ticket: int
    waiting: bool
    debugged: bool
    deep: bool
    groups: list[dict[str, Any]]
    threads: list[dict[str, Any]]
    blind: bool  # it has had collectives, and the flight recorder knows of none


@dataclass(frozen=True)
class PhaseBegan(Message):
    token: int
    name: str
    timeout_s: float


@dataclass(frozen=True)
class PhaseEnded(Message):
    token: int


@dataclass(frozen=True)
class Finished(Message):
    """The script has ended well."""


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
    tier: str | None


@dataclass(frozen=True)
class Stepped(Message):
    step: int
    stalled_s: float | None = None  # by snapshots and saves, in all


@dataclass(frozen=True)
class Saved(Message):
    """A trainer has written a checkpoint of its own."""

    step: int


# Between the agent and a `restartable` function.


@dataclass(frozen=True)
class Entered(Message):
    timeout_s: float  # to unwind


@dataclass(frozen=True)
class Faltered(Message):
    """It has raised. The answer is `Unwind` if that was a peer's doing, and else `Raise`."""

    at: float
    summary: str
    traceback: str


@dataclass(frozen=True)
class Raise(Message):
    pass


@dataclass(frozen=True)
class Unwind(Message):
    """Answered by `Unwound` or `Unfit`. After the first, `Assign` calls the function again."""


@dataclass(frozen=True)
class Unwound(Message):
    pass


@dataclass(frozen=True)
class Unfit(Message):
    """At a restart, this process has to be replaced."""

    reason: str


@dataclass(frozen=True)
class Forget(Message):
    """To the probe, which answers with the same: the process groups so far are gone."""


# Between the agent and the template.


@dataclass(frozen=True)
class Preload(Message):
    modules: list[dict[str, Any]]
    own_modules: list[str]
    own_files: list[str]
    rank_variables: list[str]
    left_out: list[str]


@dataclass(frozen=True)
class Fork(Message):
    """Fork a keeper. Carries that keeper's end of its connection to the agent."""


@dataclass(frozen=True)
class Check(Message):
    """Is the template still answering?"""


@dataclass(frozen=True)
class Verdict(Message):
    """Answers `Preload` and `Check`."""

    problem: str  # empty if all is well
    module: str  # the import that caused it, if one did
    files: dict[str, int] | None = None  # what the template has read, with the stamps


# Between the agent and the store host.


@dataclass(frozen=True)
class HostStore(Message):
    """Replace that purpose's store with an empty one. Carries its listening socket."""

    purpose: str
    port: int


@dataclass(frozen=True)
class StoreReady(Message):
    pass


# Between the agent and the GPU sensor.


@dataclass(frozen=True)
class ReadGpus(Message):
    pass


@dataclass(frozen=True)
class GpuReadings(Message):
    readings: list[dict[str, Any]]
    problem: str  # why there are none


@dataclass(frozen=True)
class GpuEvent(Message):
    uuid: str
    xid: int


def encode(message: Message, fd_count: int = 0) -> bytes:
    body = json.dumps({"type": type(message).__name__, **vars(message)}).encode()
    if len(body) > MAX_BODY_BYTES:
        raise WireError(f"a {type(message).__name__} of {len(body)} bytes is over the limit")
    return HEADER.pack(len(body), fd_count) + body


def decode(body: bytes) -> Message | None:
    """Returns None for a type from a later release."""
    try:
        values = json.loads(body)
        kind = _TYPES.get(values["type"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise WireError(f"not a message: {error!r}") from None
    if kind is None:
        return None
    given = [field for field in fields(kind) if field.name in values or field.default is MISSING]
    for field in given:
        names = str(field.type).split(" | ")
        if not isinstance(
            values.get(field.name), tuple(_JSON_TYPES[n.split("[")[0]] for n in names)
        ):
            raise WireError(f"{kind.__name__}.{field.name} is not a {field.type}")
    return kind(**{field.name: values.get(field.name) for field in given})


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
