"""All that a daemon is told, and the parsers for values that several settings share."""

import re
from dataclasses import dataclass
from pathlib import Path

from elasticd.agent.spec import JobSpec
from elasticd.errors import UsageError

_MIN_SIZE = 1024


@dataclass(frozen=True)
class Config:
    job: JobSpec
    state_dir: Path | None = None
    metrics_addr: tuple[str, int] | None = None
    metrics_required: bool = False  # the user chose the address, so it must work
    print_events: bool = False
    requeue: bool = False
    directory: Path | None = None  # the job's, where that is not the daemon's own
    digest: str = ""  # tells one job of a service from the next


def parse_address(setting: str, text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([\w:.%-]+)\]|([\w:.-]+)):(\d{1,5})", text.strip())
    if not found or int(found[3]) > 65535:
        raise UsageError(f"{setting}: {text!r} is not HOST:PORT with a port up to 65535")
    return found[1] or found[2], int(found[3])


def parse_size(setting: str, text: str) -> int:
    found = re.fullmatch(r"(\d+) ?([KMG]?)(?:I?B)?", text.strip().upper())
    size = int(found[1]) << (10 * " KMG".index(found[2] or " ")) if found else 0
    if size < _MIN_SIZE:
        raise UsageError(f"{setting} takes a size of 1K or more, such as 64M; not {text!r}")
    return size
