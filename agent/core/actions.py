"""What the core asks the agent to do."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StartWorkers:
    generation: int
    restarts: int
    cold_reason: str | None  # set if they must not be forked from the template


@dataclass(frozen=True)
class SignalWorkers:
    signal: int


@dataclass(frozen=True)
class Record:
    """An entry for the journal."""

    type: str
    generation: int
    details: dict[str, Any]


Action = StartWorkers | SignalWorkers | Record
