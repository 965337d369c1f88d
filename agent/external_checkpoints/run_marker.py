"""The claim, which tells a run's own checkpoints from what was in the folder before it.

It has copies beside the folder, where `rm -rf` of the folder does not reach it, in the folder,
which may be all that outlives a container, and in the state directory.
"""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field

from elasticd.agent import files
from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.external_checkpoints.validation import CheckpointContent

FILE_NAME = ".elasticd.json"
LEASE_EXPIRY_S = 10.0  # a running job renews its claim several times as often


class RunMarker(Struct, frozen=True):
    directory: str
    initial_mtimes_ns: dict[str, int] = field(
        name="found"
    )  # what was there at first, with its time
    initial_pointer: str | None = field(name="pointed_at")  # at first
    args_digest: str = field(name="arguments")  # their digest, at the last start
    last_checkpoint: ExternalCheckpoint | None = field(
        name="made", default=None
    )  # the newest of its own that was ever seen
    is_finished: bool = False
    revision: int = field(name="serial", default=0)
    content: CheckpointContent = field(
        name="holds", default=CheckpointContent.UNKNOWN
    )  # what `made` holds
    has_failed: bool = False
    run_id: str | None = field(
        name="run", default=None
    )  # the id of the run that is using the folder, until that ends
    format: Literal[1] = 1


class RunMarkerFiles:
    """The copies of one folder's claim. All methods block, and raise OSError."""

    def __init__(self, directory: Path, state_dir: Path | None) -> None:
        self._directory = directory
        self._inside_path = directory / FILE_NAME
        self._outside_paths = [directory.with_name(f".{directory.name}{FILE_NAME}")]
        self._outside_paths += [state_dir / "claim.json"] if state_dir else []
        self._first_observation: tuple[str, list[int], float] | None = (
            None  # a run, its renewals, and when
        )

    def read(self) -> RunMarker | None:
        claims = []
        for place in (*self._outside_paths, self._inside_path):
            try:
                claims.append(msgspec.convert(json.loads(place.read_bytes()), RunMarker))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (ValueError, RecursionError):
                raise OSError(f"{place} is damaged, or from a later release: delete it") from None
        ours = [claim for claim in claims if claim.directory == str(self._directory)]
        return max(ours, key=lambda claim: claim.revision, default=None)

    def renew(self) -> None:
        """Shows other jobs that the claim's run is still alive."""
        for place in (*self._outside_paths, self._inside_path):
            with contextlib.suppress(OSError):
                os.utime(place)

    def is_renewed(self, run: str) -> bool | None:
        """Returns whether another run is renewing the claim, or None if it is too early to tell.

        Hosts' clocks differ, so this looks for a change between calls, and not at the age.
        """
        times, now = [], time.monotonic()
        for place in (*self._outside_paths, self._inside_path):
            with contextlib.suppress(OSError), place.open("rb") as file:  # NFS revalidates on open
                times.append(os.fstat(file.fileno()).st_mtime_ns)
        if self._first_observation is None or self._first_observation[0] != run:
            self._first_observation = (run, times, now)
        _, first_times, first_at = self._first_observation
        if times != first_times:
            return True
        return False if now >= first_at + LEASE_EXPIRY_S else None

    def write(self, claim: RunMarker) -> None:
        """One copy is enough. An empty folder stays empty, since some trainers refuse any other."""
        has_contents = (
            bool(claim.initial_mtimes_ns or claim.last_checkpoint) and self._directory.is_dir()
        )
        places = [*self._outside_paths, self._inside_path] if has_contents else self._outside_paths
        errors = []
        for place in places:
            try:
                place.parent.mkdir(parents=True, exist_ok=True)
                files.write_atomically(place, json.dumps(msgspec.to_builtins(claim)))
            except OSError as error:
                errors.append(error)
        if len(errors) == len(places):
            raise errors[0]
