from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

from .framing import (
    IpcMessage,
)

# Set in a worker whose script has failed. Exit handlers cannot see the exit status.
SCRIPT_FAILED_VARIABLE = "ELASTICD_SCRIPT_FAILED"
# The `place` of a warm worker's failure, when it finds that a preloaded import does not fit.
PRELOAD_MISMATCH = "a preloaded import"


@dataclass(frozen=True)
class Hello(IpcMessage):
    """Opens every connection to the agent's address."""

    process: str


@dataclass(frozen=True)
class RankAssignment(IpcMessage, tag="Assign"):
    """A worker's place in a generation."""

    run: str
    generation: int
    env: dict[str, str]
    measure_busy_share: bool = False  # whether to measure its time outside collectives


@dataclass(frozen=True)
class ImportReport(IpcMessage):
    """What a worker has imported since its last report."""

    modules: list[dict[str, Any]]  # the outermost imports, as `imports.ImportLog` describes them
    job_modules: list[str]
    job_files: dict[str, int]  # each with its `origins.stamp`
    installed_files: dict[str, int]  # the same, and the site folders
    problem: str = ""  # why the worker has stopped reporting modules


@dataclass(frozen=True)
class CollectiveProgress(IpcMessage):
    """The worker has begun or completed another collective."""

    has_completed_any: bool  # any at all


@dataclass(frozen=True)
class BusyShareSample(IpcMessage):
    busy_share: float
    cpu_wait_share: float
    groups: list[str]


@dataclass(frozen=True)
class ProbeRequest(IpcMessage):
    """To a probe. With a ticket other than 0, the answer has the stacks of all threads."""

    request_id: int
    read_flight_recorder: bool  # read the flight recorder
    dump_path: str  # and save it here


@dataclass(frozen=True)
class ProbeResponse(IpcMessage):
    request_id: int
    is_waiting: bool
    is_debugged: bool
    has_group_states: bool
    groups: list[dict[str, Any]]
    threads: list[dict[str, Any]]
    is_recorder_missing: bool  # it has had collectives, and the flight recorder knows of none


class PhaseKind(str, Enum):
    """The library's phases that the agent treats specially. The values are sent on the wire."""

    ORDINARY = "ordinary"
    RESTORE = "restore"  # a Checkpointer restores its state
    FINAL_SAVE = "final_save"  # a Checkpointer saves the last step, after the training loop
    SAVE_FOR_STOP = "save_for_stop"  # an external trainer saves for a graceful stop
    STOPPING = "stopping"  # the rank is ready to stop, and waits for its signal


@dataclass(frozen=True)
class BeginPhase(IpcMessage, tag="PhaseBegan"):
    token: int
    name: str
    timeout_s: float
    kind: str = PhaseKind.ORDINARY  # an unknown kind counts as ordinary


@dataclass(frozen=True)
class EndPhase(IpcMessage, tag="PhaseEnded"):
    token: int


@dataclass(frozen=True)
class ScriptFinished(IpcMessage):
    """The script has ended well."""


@dataclass(frozen=True)
class ScriptFailed(IpcMessage):
    """The script has ended with an exception, or has asked to exit with an error."""

    at: float
    summary: str
    location: str
    traceback: str
    excepthook_output: str  # what the exception hook wrote, kept from the console
    is_preload_mismatch: bool = False  # a preloaded import is unsafe, so workers must start cold


@dataclass(frozen=True)
class GiveUpRequest(IpcMessage, tag="GaveUp"):
    """The failure that follows is one that a restart cannot mend."""

    reason: str
    status: int


@dataclass(frozen=True)
class TrainingResumed(IpcMessage, tag="Resumed"):
    step: int
    tier: str | None


@dataclass(frozen=True)
class StepCompleted(IpcMessage, tag="Stepped"):
    step: int
    stalled_s: float | None = None  # by snapshots and saves, in all


@dataclass(frozen=True)
class CheckpointSaved(IpcMessage, tag="Saved"):
    """A trainer has written a checkpoint of its own."""

    step: int


@dataclass(frozen=True)
class FunctionEntered(IpcMessage, tag="Entered"):
    timeout_s: float  # to unwind


@dataclass(frozen=True)
class FunctionRaised(IpcMessage, tag="Faltered"):
    """It has raised. The answer is `Unwind` if that was a peer's doing, and else `Raise`."""

    at: float
    summary: str
    traceback: str


@dataclass(frozen=True)
class ReraiseException(IpcMessage, tag="Raise"):
    pass


@dataclass(frozen=True)
class InterruptFunction(IpcMessage, tag="Unwind"):
    """Answered by `Unwound` or `Unfit`. After the first, `Assign` calls the function again."""


@dataclass(frozen=True)
class FunctionInterrupted(IpcMessage, tag="Unwound"):
    pass


@dataclass(frozen=True)
class NotReusable(IpcMessage, tag="Unfit"):
    """At a restart, this process has to be replaced."""

    reason: str


@dataclass(frozen=True)
class ResetProcessGroups(IpcMessage):
    """To the probe, which answers with the same: the process groups so far are gone."""
