"""What to run on this node. The command line and a config file both come down to this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntFlag
from pathlib import Path


class Stream(IntFlag):
    """Numbered as in torchrun's --redirects and --tee."""

    NONE = 0
    STDOUT = 1
    STDERR = 2


class Entry(Enum):
    SCRIPT = "script"
    MODULE = "module"
    PROGRAM = "program"  # not started through Python


@dataclass(frozen=True)
class Command:
    entry: Entry
    target: str
    args: tuple[str, ...]
    python: str


@dataclass(frozen=True)
class LogSpec:
    max_bytes: int = 128 << 20  # for each stream of each rank in each generation
    log_dir: Path | None = None
    # By local rank.
    redirects: Mapping[int, Stream] = field(default_factory=dict)
    tee: Mapping[int, Stream] = field(default_factory=dict)
    console_ranks: frozenset[int] | None = None
    prefix_template: str | None = None
    filters: Mapping[Stream, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class JobSpec:
    name: str
    run_id: str
    node_name: str
    command: Command
    workers: int
    env: Mapping[str, str]
    logs: LogSpec = field(default_factory=LogSpec)
    role: str = "default"
    master_addr: str = "localhost"
    master_port: int = 0  # 0: a free one for each generation
    max_restarts: int | None = None
    shutdown_timeout_s: float = 30.0
    stop_signals: tuple[str, ...] = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
    virtual_local_rank: bool = False
    cold: bool = False
