"""The messages between the agent and a worker, other than those about snapshots.

A worker's messages come from its probe thread or from the training library. This module is pure
data, so the agent's core imports it too.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Union

from .framing import IpcMessage

if TYPE_CHECKING:
    from .import_types import ReportedImport

# Set in a worker whose script has failed, because exit handlers cannot see the exit status.
SCRIPT_FAILED_VARIABLE = "ELASTICD_SCRIPT_FAILED"


@dataclass(frozen=True)
class Hello(IpcMessage):
    """The first message on every connection to the agent's address."""

    process: str  # the token that identifies the sender's process tree


@dataclass(frozen=True)
class RankAssignment(IpcMessage, tag="Assign"):
    """Tells a worker its generation and its rank variables."""

    run: str
    generation: int
    env: dict[str, str]
    measure_busy_share: bool = False  # whether to measure the time spent outside collectives


@dataclass(frozen=True)
class ImportReport(IpcMessage):
    """What a worker has imported since its last report."""

    modules: list[ReportedImport]  # the outermost imports
    job_modules: list[str]
    job_files: dict[str, int]  # the `origins.file_fingerprint` of each file, by path
    installed_files: dict[str, int]  # the same for installed packages and site directories
    problem: str = ""  # why the worker has stopped reporting modules


@dataclass(frozen=True)
class CollectiveProgress(IpcMessage):
    """The worker has begun or completed another collective or transfer."""

    has_completed_any: bool  # in this generation


@dataclass(frozen=True)
class BusyShareSample(IpcMessage):
    """How the worker has spent the last second or more, as shares of that time."""

    busy_share: float  # outside collectives
    cpu_wait_share: float  # waiting for a CPU
    groups: list[str]  # the process groups whose members do the same work
    # The rest is set only under NCCL.
    duration_s: float = 0.0
    collective_count: int = 0  # how many completed in that time
    gpu_uuid: str = ""  # of the GPU that the worker uses, if that is known
    is_timed: bool = True  # without NCCL's timing no wait is seen, so `busy_share` is 1


@dataclass(frozen=True)
class ProbeRequest(IpcMessage):
    """Asks the probe for the worker's state."""

    request_id: int  # unless it is 0, the response has the stacks of all threads
    read_flight_recorder: bool
    dump_path: str  # where to save the flight recorder's entries, or empty


@dataclass(frozen=True)
class ProbeResponse(IpcMessage):
    request_id: int
    is_waiting: bool  # for other ranks
    is_debugged: bool
    has_group_states: bool  # the flight recorder was read, so `groups` is valid
    groups: list[dict[str, Any]]
    threads: list[dict[str, Any]]
    is_recorder_missing: bool  # the worker has run collectives, but the flight recorder is empty
    activity: dict[str, Any] | None = None  # the fields of the agent's `WorkerActivity`


class PhaseKind(str, Enum):
    """The library's phases that the agent treats specially. The values are sent on the wire."""

    ORDINARY = "ordinary"
    RESTORE = "restore"  # a Checkpointer restores its state
    FINAL_SAVE = "final_save"  # a Checkpointer saves the last step, after the training loop
    STORAGE = "storage"  # any other load or save of a checkpoint
    SAVE_FOR_STOP = "save_for_stop"  # an external trainer saves for a graceful stop
    STOPPING = "stopping"  # the rank is ready to stop, and waits for its signal
    NCCL_ABORT = "nccl_abort"  # adds its timeout to that of the interrupt, which ends it


@dataclass(frozen=True)
class BeginPhase(IpcMessage, tag="PhaseBegan"):
    """Replaces the hang timeout with `timeout_s` until an `EndPhase` with the same token."""

    token: int
    name: str  # only for display
    timeout_s: float
    kind: str = PhaseKind.ORDINARY  # an unknown kind counts as ordinary


@dataclass(frozen=True)
class EndPhase(IpcMessage, tag="PhaseEnded"):
    token: int


@dataclass(frozen=True)
class ScriptFinished(IpcMessage):
    """The script has ended without an error. Its threads and exit handlers may still be running."""


@dataclass(frozen=True)
class ScriptFailed(IpcMessage):
    """The script has ended with an exception, or has called `sys.exit` with an error status."""

    at: float
    summary: str  # empty for `sys.exit`
    location: str
    traceback: str
    excepthook_output: str  # goes to the worker's log file, but not to the console
    is_preload_mismatch: bool = False  # a preloaded import is unsafe, so workers must start cold


@dataclass(frozen=True)
class GiveUpRequest(IpcMessage, tag="GaveUp"):
    """The worker is about to fail in a way that a restart cannot fix."""

    reason: str
    status: int  # the job's exit status


@dataclass(frozen=True)
class TrainingResumed(IpcMessage, tag="Resumed"):
    """Training starts after `step`, which is 0 in a fresh run."""

    step: int
    tier: str | None = None  # where the state was restored from


@dataclass(frozen=True)
class TrainerAttached(IpcMessage):
    """A framework's training call begins under our callback. A later message replaces this one."""

    no_snapshots_reason: str = ""  # empty if the callback takes snapshots
    # The absolute path of the directory whose entries are the trainer's checkpoints, if known.
    directory: str = ""
    # Set if each start has a new directory, ROOT/VERSION/checkpoints, as under Lightning's loggers.
    versions_root: str = ""


@dataclass(frozen=True)
class AttachFailed(IpcMessage):
    """The profile's callback could not be added to the trainer."""

    reason: str


@dataclass(frozen=True)
class StepCompleted(IpcMessage, tag="Stepped"):
    step: int
    stalled_s: float | None = None  # the total time spent on snapshots and saves so far


@dataclass(frozen=True)
class CheckpointSaved(IpcMessage, tag="Saved"):
    """An external trainer has written a checkpoint in its own format."""

    step: int


@dataclass(frozen=True)
class DelayedSignals(IpcMessage):
    """The signals that the training library delays, and for which the script has no handler."""

    numbers: list[int]


@dataclass(frozen=True)
class FunctionEntered(IpcMessage, tag="Entered"):
    """The worker has entered a restartable function."""

    timeout_s: float  # how long an interrupt of the function may take


@dataclass(frozen=True)
class FunctionRaised(IpcMessage, tag="Faltered"):
    """The restartable function has raised an exception.

    The agent answers with `InterruptFunction` if a peer's failure caused the exception, and with
    `ReraiseException` otherwise.
    """

    at: float
    summary: str
    traceback: str


@dataclass(frozen=True)
class ReraiseException(IpcMessage, tag="Raise"):
    """Tells the worker to fail with the exception that it has reported."""


@dataclass(frozen=True)
class InterruptFunction(IpcMessage, tag="Unwind"):
    """Tells the worker to leave its restartable function.

    The worker answers with `FunctionInterrupted` or `NotReusable`.
    """


@dataclass(frozen=True)
class FunctionInterrupted(IpcMessage, tag="Unwound"):
    """The worker has left its function, and calls it again at the next `RankAssignment`."""


@dataclass(frozen=True)
class NotReusable(IpcMessage, tag="Unfit"):
    """The worker's process must be replaced at the next restart."""

    reason: str


@dataclass(frozen=True)
class ResetProcessGroups(IpcMessage):
    """Tells the probe that all process groups are destroyed. The probe echoes the message."""


# The messages that the agent passes on to its core, in a `WorkerMessage` event.
StatusMessage = Union[
    StepCompleted,
    CollectiveProgress,
    BusyShareSample,
    TrainingResumed,
    TrainerAttached,
    AttachFailed,
    CheckpointSaved,
    BeginPhase,
    EndPhase,
    FunctionEntered,
    GiveUpRequest,
    ScriptFinished,
]
