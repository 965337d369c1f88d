"""The validated configuration with which a daemon runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from elasticd.agent.spec import JobSpec
from elasticd.config.settings import FLAG_NAMES


@dataclass(frozen=True)
class DaemonConfig:
    job: JobSpec
    state_dir: Path | None = None
    metrics_addr: tuple[str, int] | None = None
    metrics_required: bool = False  # the user chose the address, so a failure to bind is an error
    print_events: bool = False
    requeue: bool = False
    grace_period_s: float | None = None  # from a stop signal until the platform kills the agent
    working_dir: Path | None = None  # of the job; None for the daemon's own
    shared_variables: tuple[tuple[str, str], ...] = ()  # must be the same on all nodes
    job_digest: str = ""  # changes when a service is given another job
    warnings: tuple[str, ...] = field(default=(), compare=False)  # logged when the job starts
    # For error messages: the flag or TOML key of each field of UserSettings, as the user wrote it.
    names: Mapping[str, str] = field(default_factory=lambda: FLAG_NAMES, repr=False, compare=False)
