"""The wire's messages about snapshots. A key is `core.stock.Key`, as a dict."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from elasticd.agent.guest.wire import Message

# Between a Checkpointer and its agent.


@dataclass(frozen=True)
class Open(Message):
    """Answered by `Opened`."""

    directory: str
    rank: int
    world_size: int
    keep: int
    writer_args: list[str]  # for the job's interpreter


@dataclass(frozen=True)
class Opened(Message):
    is_admitted: bool  # a worker has the agent's memory for one Checkpointer at a time
    node: str
    is_occupied: bool = False  # it is not admitted because the worker has one open
    # What the job remembers about the directory: see `core.directory_history`.
    saved_step: int | None = None
    first_step: int | None = None
    rescued_step: int | None = None
    rescued_to: str | None = None


@dataclass(frozen=True)
class Describe(Message):
    """From the first rank: see `core.stock.Series`."""

    staging: str | None
    period_s: float | None
    start: int | None
    disk_step: int | None
    problem: str | None = None


@dataclass(frozen=True)
class NeedSlots(Message):
    """The rank gives back those that it has, and needs larger ones."""

    size: int


@dataclass(frozen=True)
class Lend(Message):
    """Carries a slot that the rank may fill."""

    slot: int
    size: int  # as it was asked for, which tells it from one that is already outdated


@dataclass(frozen=True)
class Filled(Message):
    slot: int
    step: int
    final: bool
    due: bool
    size: int
    floats: list[list[int]]  # see `blocks.seal`
    every: int  # the steps between snapshots that it wants


@dataclass(frozen=True)
class Skipped(Message):
    """It had no slot. The others' parts of that step can go, or they would take turns to miss."""

    step: int


@dataclass(frozen=True)
class Orders(Message):
    """All that a rank has to know. Each replaces the last."""

    every: int | None = None
    is_full: bool = False  # no slot will come free soon
    call: int = 0  # see `core.stock.Call`
    call_step: int | None = None
    call_stops: bool = False
    called_step: int | None = None  # of the last call that had one, which may be an earlier call
    durable_step: int | None = None
    failure: str | None = None  # why the last step will not get to disk
    fatal: str | None = None  # why nothing will
    is_dismissed: bool = False


@dataclass(frozen=True)
class Holding(Message):
    call: int
    passed: int


@dataclass(frozen=True)
class Parked(Message):
    pass


@dataclass(frozen=True)
class Find(Message):
    """Answered by `Found`."""


@dataclass(frozen=True)
class Found(Message):
    """The whole snapshots of the rank's directory: a key, and its parts' sizes by node and rank."""

    snapshots: list[dict[str, Any]]
    error: str = ""  # why a newer one may be missing from the list


@dataclass(frozen=True)
class Fetch(Message):
    """Answered by `Fetched`. For a part on another node, it carries a file to put the ranges in."""

    key: dict[str, Any]
    rank: int
    node: str
    ranges: list[list[int]]  # start and length


@dataclass(frozen=True)
class Fetched(Message):
    """For a part on this node, it carries the slot."""

    error: str


@dataclass(frozen=True)
class Spoilt(Message):
    key: dict[str, Any]
    rank: int
    node: str


@dataclass(frozen=True)
class Trouble(Message):
    """For the journal."""

    kind: str
    text: str


# Between the agent and the checkpoint writer.


@dataclass(frozen=True)
class WriterReady(Message):
    pass


@dataclass(frozen=True)
class Write(Message):
    """Carries the slot of one rank's part."""

    ticket: int
    size: int
    folder: str
    keep: int
    is_after_step: bool = False  # the state has changed since its step: see `shelf.py`


@dataclass(frozen=True)
class Written(Message):
    ticket: int
    committed: bool = False  # this part was the last, and completed the checkpoint
    error: str = ""
    is_fenced: bool = False
    is_damaged: bool = False
    is_fatal: bool = False  # no later snapshot could be saved either
    is_missing: bool = False  # the directory has been removed or unmounted
