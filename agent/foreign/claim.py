"""The claim, which tells a run's own checkpoints from what was in the folder before it.

It has copies beside the folder, where `rm -rf` of the folder does not reach it, in the folder,
which may be all that outlives a container, and in the state directory.
"""

import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from elasticd.agent import files
from elasticd.agent.core.record import Resume
from elasticd.agent.foreign.contents import Holds

NAME = ".elasticd.json"
LEASE_S = 10.0  # a running job renews its claim several times as often


@dataclass(frozen=True)
class Claim:
    directory: str
    found: dict[str, int]  # what was there at first, with its time
    pointed_at: str | None  # at first
    arguments: str  # their digest, at the last start
    made: Resume | None = None  # the newest of its own that was ever seen
    is_finished: bool = False
    serial: int = 0
    holds: Holds = Holds.UNKNOWN  # what `made` holds
    has_failed: bool = False
    run: str | None = None  # the id of the run that is using the folder, until that ends
    format: Literal[1] = 1


_CLAIM = TypeAdapter(Claim)


class ClaimFiles:
    """The copies of one folder's claim. All methods block, and raise OSError."""

    def __init__(self, directory: Path, state_dir: Path | None) -> None:
        self._directory = directory
        self._inside = directory / NAME
        self._outside = [directory.with_name(f".{directory.name}{NAME}")]
        self._outside += [state_dir / "claim.json"] if state_dir else []
        self._observed: tuple[str, list[int], float] | None = None  # a run, its renewals, and when

    def read(self) -> Claim | None:
        claims = []
        for place in (*self._outside, self._inside):
            try:
                claims.append(_CLAIM.validate_python(json.loads(place.read_bytes())))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (ValueError, RecursionError):
                raise OSError(f"{place} is damaged, or from a later release: delete it") from None
        ours = [claim for claim in claims if claim.directory == str(self._directory)]
        return max(ours, key=lambda claim: claim.serial, default=None)

    def renew(self) -> None:
        """Shows other jobs that the claim's run is still alive."""
        for place in (*self._outside, self._inside):
            with contextlib.suppress(OSError):
                os.utime(place)

    def is_renewed(self, run: str) -> bool | None:
        """Returns whether another run is renewing the claim, or None if it is too early to tell.

        Hosts' clocks differ, so this looks for a change between calls, and not at the age.
        """
        times, now = [], time.monotonic()
        for place in (*self._outside, self._inside):
            with contextlib.suppress(OSError), place.open("rb") as file:  # NFS revalidates on open
                times.append(os.fstat(file.fileno()).st_mtime_ns)
        if self._observed is None or self._observed[0] != run:
            self._observed = (run, times, now)
        _, first_times, first_at = self._observed
        if times != first_times:
            return True
        return False if now >= first_at + LEASE_S else None

    def write(self, claim: Claim) -> None:
        """One copy is enough. An empty folder stays empty, since some trainers refuse any other."""
        has_contents = bool(claim.found or claim.made) and self._directory.is_dir()
        places = [*self._outside, self._inside] if has_contents else self._outside
        errors = []
        for place in places:
            try:
                place.parent.mkdir(parents=True, exist_ok=True)
                files.replace(place, json.dumps(asdict(claim)))
            except OSError as error:
                errors.append(error)
        if len(errors) == len(places):
            raise errors[0]
