from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .framing import (
    IpcMessage,
)

# The `problem` of an import that may be fit, if a new template makes it with what is known now.
NEEDS_REIMPORT = "has to be imported again"


@dataclass(frozen=True)
class SpawnProcess(IpcMessage):
    """Start the kept process. Carries its stdout and stderr."""

    argv: list[str]
    env: dict[str, str]


@dataclass(frozen=True)
class ProcessSpawned(IpcMessage):
    pid: int


@dataclass(frozen=True)
class SignalTree(IpcMessage):
    number: int


@dataclass(frozen=True)
class KillRoot(IpcMessage):
    """Kill the kept process, and leave the rest of its tree alone."""


@dataclass(frozen=True)
class ProcessExited(IpcMessage):
    code: int  # negative for a signal
    at: float


@dataclass(frozen=True)
class PreloadRequest(IpcMessage):
    modules: list[dict[str, Any]]
    job_modules: list[str]
    job_files: list[str]
    rank_variables: list[str]
    left_out: list[str]


@dataclass(frozen=True)
class ForkRequest(IpcMessage):
    """Fork a keeper. Carries that keeper's end of its connection to the agent."""


@dataclass(frozen=True)
class ForkServerPing(IpcMessage):
    """Is the template still answering?"""


@dataclass(frozen=True)
class ForkServerResult(IpcMessage):
    """Answers `Preload` and `Check`."""

    problem: str  # empty if all is well
    module: str  # the import that caused it, if one did
    fingerprints: dict[str, int] | None = None  # what the template has read, with the stamps


@dataclass(frozen=True)
class ServeTCPStore(IpcMessage):
    """Replace that purpose's store with an empty one. Carries its listening socket."""

    purpose: str
    port: int


@dataclass(frozen=True)
class TCPStoreReady(IpcMessage):
    pass


@dataclass(frozen=True)
class ReadGpus(IpcMessage):
    pass


@dataclass(frozen=True)
class GpuReadings(IpcMessage):
    readings: list[dict[str, Any]]
    problem: str  # why there are none


@dataclass(frozen=True)
class GpuEvent(IpcMessage):
    uuid: str
    xid: int
