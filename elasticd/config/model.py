"""All that a daemon is told, and the parsers for values that several settings share."""

from dataclasses import dataclass
from pathlib import Path

from elasticd.agent.spec import JobSpec


@dataclass(frozen=True)
class DaemonConfig:
    job: JobSpec
    state_dir: Path | None = None
    metrics_addr: tuple[str, int] | None = None
    metrics_required: bool = False  # the user chose the address, so it must work
    print_events: bool = False
    requeue: bool = False
    working_dir: Path | None = None  # the job's, where that is not the daemon's own
    job_digest: str = ""  # tells one job of a service from the next
