"""The wire's messages about snapshots. A key is `core.stock.Key`, as a dict."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .framing import IpcMessage

# Between a Checkpointer and its agent.


@dataclass(frozen=True)
class OpenSession(IpcMessage, tag="Open"):
    """Answered by `Opened`."""

    directory: str
    rank: int
    world_size: int
    keep: int
    writer_args: list[str]  # for the job's interpreter


@dataclass(frozen=True)
class SessionOpened(IpcMessage, tag="Opened", rename={"has_open_session": "is_occupied"}):
    is_admitted: bool  # a worker has the agent's memory for one Checkpointer at a time
    node: str
    has_open_session: bool = False  # it is not admitted because the worker has one open
    # What the job remembers about the directory: see `core.directory_history`.
    saved_step: int | None = None
    first_step: int | None = None
    rescued_step: int | None = None
    rescued_to: str | None = None


@dataclass(frozen=True)
class DescribeCheckpointer(
    IpcMessage,
    tag="Describe",
    rename={
        "staging_dir": "staging",
        "save_interval_s": "period_s",
        "start_step": "start",
        "staging_error": "problem",
    },
):
    """From the first rank: see `core.stock.Series`."""

    staging_dir: str | None
    save_interval_s: float | None
    start_step: int | None
    disk_step: int | None
    staging_error: str | None = None


@dataclass(frozen=True)
class RequestBuffers(IpcMessage, tag="NeedSlots"):
    """The rank gives back those that it has, and needs larger ones."""

    size: int


@dataclass(frozen=True)
class GrantBuffer(IpcMessage, tag="Lend", rename={"buffer_id": "slot"}):
    """Carries a slot that the rank may fill."""

    buffer_id: int
    size: int  # as it was asked for, which tells it from one that is already outdated


@dataclass(frozen=True)
class BufferFilled(
    IpcMessage,
    tag="Filled",
    rename={
        "buffer_id": "slot",
        "is_due_for_save": "due",
        "float_ranges": "floats",
        "snapshot_every": "every",
    },
):
    buffer_id: int
    step: int
    final: bool
    is_due_for_save: bool
    size: int
    float_ranges: list[list[int]]  # see `blocks.seal`
    snapshot_every: int  # the steps between snapshots that it wants


@dataclass(frozen=True)
class SnapshotSkipped(IpcMessage, tag="Skipped"):
    """It had no slot. The others' parts of that step can go, or they would take turns to miss."""

    step: int


@dataclass(frozen=True)
class RankPlan(
    IpcMessage,
    tag="Orders",
    rename={
        "snapshot_every": "every",
        "is_out_of_buffers": "is_full",
        "barrier_id": "call",
        "barrier_step": "call_step",
        "stops_at_barrier": "call_stops",
        "last_barrier_step": "called_step",
        "save_error": "failure",
        "fatal_error": "fatal",
        "should_exit": "is_dismissed",
    },
):
    """All that a rank has to know. Each replaces the last."""

    snapshot_every: int | None = None
    is_out_of_buffers: bool = False  # no slot will come free soon
    barrier_id: int = 0  # see `core.stock.Call`
    barrier_step: int | None = None
    stops_at_barrier: bool = False
    last_barrier_step: int | None = (
        None  # of the last call that had one, which may be an earlier call
    )
    durable_step: int | None = None
    save_error: str | None = None  # why the last step will not get to disk
    fatal_error: str | None = None  # why nothing will
    should_exit: bool = False


@dataclass(frozen=True)
class BarrierReached(
    IpcMessage, tag="Holding", rename={"barrier_id": "call", "last_step": "passed"}
):
    barrier_id: int
    last_step: int


@dataclass(frozen=True)
class ReadyToStop(IpcMessage, tag="Parked"):
    pass


@dataclass(frozen=True)
class ListSnapshots(IpcMessage, tag="Find"):
    """Answered by `Found`."""


@dataclass(frozen=True)
class SnapshotList(IpcMessage, tag="Found"):
    """The whole snapshots of the rank's directory: a key, and its parts' sizes by node and rank."""

    snapshots: list[dict[str, Any]]
    error: str = ""  # why a newer one may be missing from the list


@dataclass(frozen=True)
class FetchShard(IpcMessage, tag="Fetch"):
    """Answered by `Fetched`. For a part on another node, it carries a file to put the ranges in."""

    key: dict[str, Any]
    rank: int
    node: str
    ranges: list[list[int]]  # start and length


@dataclass(frozen=True)
class ShardFetched(IpcMessage, tag="Fetched"):
    """For a part on this node, it carries the slot."""

    error: str


@dataclass(frozen=True)
class ReportCorruption(IpcMessage, tag="Spoilt"):
    key: dict[str, Any]
    rank: int
    node: str


@dataclass(frozen=True)
class ReportFinding(IpcMessage, tag="Trouble"):
    """For the journal."""

    kind: str
    text: str


# Between the agent and the checkpoint writer.


@dataclass(frozen=True)
class WriterReady(IpcMessage):
    pass


@dataclass(frozen=True)
class WriteShard(IpcMessage, tag="Write", rename={"request_id": "ticket", "directory": "folder"}):
    """Carries the slot of one rank's part."""

    request_id: int
    size: int
    directory: str
    keep: int
    is_after_step: bool = False  # the state has changed since its step: see `shelf.py`


@dataclass(frozen=True)
class ShardWritten(
    IpcMessage, tag="Written", rename={"request_id": "ticket", "is_corrupt": "is_damaged"}
):
    request_id: int
    committed: bool = False  # this part was the last, and completed the checkpoint
    error: str = ""
    is_fenced: bool = False
    is_corrupt: bool = False
    is_fatal: bool = False  # no later snapshot could be saved either
    is_missing: bool = False  # the directory has been removed or unmounted
