"""Messages between the agent and its reapers, fork server, TCPStore host and NVML helper.

Both ends always run the agent's own code, so these messages may change between releases.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .framing import IpcMessage

if TYPE_CHECKING:
    from .import_types import PlannedImport


@dataclass(frozen=True)
class SpawnProcess(IpcMessage):
    """Asks a reaper to start its root process. Carries that process's stdout and stderr."""

    argv: list[str]
    env: dict[str, str]
    is_operator_command: bool = False  # a hook or a self-test, which is no part of the job


@dataclass(frozen=True)
class ProcessSpawned(IpcMessage):
    pid: int


@dataclass(frozen=True)
class SignalTree(IpcMessage):
    """Asks a reaper to send a signal to all its descendants."""

    number: int


@dataclass(frozen=True)
class KillRoot(IpcMessage):
    """Asks a reaper to kill its root process, but none of its other descendants."""


@dataclass(frozen=True)
class ProcessExited(IpcMessage):
    """A reaper's root process has exited. Its descendants may still be running."""

    code: int  # negative for a signal
    at: float


@dataclass(frozen=True)
class PreloadRequest(IpcMessage):
    """Asks the fork server to make those of the planned imports that it has not made yet."""

    modules: list[PlannedImport]
    job_modules: list[str]
    job_files: list[str]
    rank_variables: list[str]  # an import that reads one of these cannot be preloaded
    left_out: list[str]
    request_id: int = 0
    rank_aliases: list[str] = field(default_factory=list)  # the launcher's names for the ranks


@dataclass(frozen=True)
class ForkRequest(IpcMessage):
    """Asks the fork server to fork a reaper. Carries the reaper's socket to the agent."""


@dataclass(frozen=True)
class ForkServerPing(IpcMessage):
    """Checks that the fork server still answers."""

    request_id: int = 0


@dataclass(frozen=True)
class ForkServerResult(IpcMessage):
    """The reply to a `PreloadRequest` or a `ForkServerPing`."""

    request_id: int
    problem: str = ""  # empty on success
    module: str = ""  # the import that caused the problem, if one did
    needs_reimport: bool = False  # a new fork server may be able to preload that module
    fingerprints: dict[str, int] | None = None  # of the files read since the last reply
    can_continue: bool = False  # a backup from before that import has taken the process's place


@dataclass(frozen=True)
class ServeTCPStore(IpcMessage):
    """Asks to replace the store for `purpose` with an empty one. Carries the listening socket."""

    purpose: str
    port: int
    request_id: int = 0


@dataclass(frozen=True)
class TCPStoreReady(IpcMessage):
    request_id: int


@dataclass(frozen=True)
class ReadGpus(IpcMessage):
    cuda_order: list[str] | None = None  # the UUIDs that CUDA lists, once they are known


@dataclass(frozen=True)
class GpuReadings(IpcMessage):
    readings: list[dict[str, Any]]
    problem: str  # why there are no readings


@dataclass(frozen=True)
class GpuEvent(IpcMessage):
    uuid: str
    xid: int
