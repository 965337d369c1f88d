"""The run marker: a file that tells a run's own checkpoints from those that were there before.

The marker has three copies. One is beside the checkpoint directory, where it survives `rm -rf` of
that directory. One is inside it, which may be all that outlives a container. One is in the state
directory. The marker is also the run's lease on the directory: see `agent/lease.py`.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field

from elasticd.agent import files
from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.external_checkpoints.validation import CheckpointContent
from elasticd.agent.lease import RenewalWatch
from elasticd.agent.spec import CheckpointLayout

FILE_NAME = ".elasticd.json"
_STATE_DIR_FILE_NAME = "claim.json"


class RunMarker(Struct, frozen=True):
    directory: str
    # The directory's entries, and the checkpoint that its pointer named, at the run's first start.
    initial_mtimes_ns: dict[str, int] = field(name="found")
    initial_pointer: str | None = field(name="pointed_at")
    args_digest: str = field(name="arguments")  # of the script's arguments at the last start
    # The newest checkpoint of this run that a scan has found.
    last_checkpoint: ExternalCheckpoint | None = field(name="made", default=None)
    is_finished: bool = False
    revision: int = field(name="serial", default=0)  # the copy with the highest is current
    # What `last_checkpoint` holds.
    content: CheckpointContent = field(name="holds", default=CheckpointContent.UNKNOWN)
    has_failed: bool = False
    run_id: str | None = field(name="run", default=None)  # None once the run has ended
    # The rest is used only under a profile that has a callback.
    began_at: float = 0  # the Unix time of the run's first start
    snapshot_series: str = ""  # see `saved_snapshots.py`
    snapshot_step: int | None = None  # of the newest snapshot that a scan has found on disk
    has_callback: bool = False  # the trainer has run under the callback
    rejects_flags: bool = False  # the script does not take the profile's resume flag
    expected_checkpoint: str | None = None  # an earlier one, which the arguments ask to resume from
    may_start_over: bool = False  # the run may start from step 0 beside earlier checkpoints
    is_refused: bool = False  # the run was ended as it began to train, so nothing of it counts
    # If the trainer saves elsewhere: the directories, the one that holds them all, and the `run_id`
    # under which the last was added.
    followed: tuple[str, ...] = ()
    trainer_root: str = ""
    following_run_id: str | None = None
    layout: CheckpointLayout | None = None  # for `elasticctl checkpoints`
    format: Literal[1] = 1

    @property
    def has_saved_work(self) -> bool:
        return bool(self.last_checkpoint or self.snapshot_step)


def read_directory_name(state_dir: Path) -> str | None:
    """Returns the checkpoint directory of the last external trainer with this state directory."""
    marker = _read_file(state_dir / _STATE_DIR_FILE_NAME)
    return marker.directory if marker else None


def _read_file(path: Path) -> RunMarker | None:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), RunMarker)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError):
        raise OSError(f"{path} is corrupt, or from a later release: delete it") from None


class RunMarkerFiles:
    """The copies of one directory's run marker. All methods block, and may raise OSError."""

    def __init__(
        self, directory: Path, state_dir: Path | None, has_inner_copy: bool = True
    ) -> None:
        self._directory = directory
        self._outside_paths = [directory.with_name(f".{directory.name}{FILE_NAME}")]
        if state_dir:
            self._outside_paths.append(state_dir / _STATE_DIR_FILE_NAME)
        inner_paths = [directory / FILE_NAME] if has_inner_copy else []
        self._all_paths = [*self._outside_paths, *inner_paths]
        self._watched_run_id: str | None = None
        self._watch = RenewalWatch([])

    def read(self) -> RunMarker | None:
        markers = filter(None, map(_read_file, self._all_paths))
        matching = [marker for marker in markers if marker.directory == str(self._directory)]
        return max(matching, key=lambda marker: marker.revision, default=None)

    def renew(self) -> None:
        """Renews the lease, to show other jobs that the marker's run is still alive."""
        for path in self._all_paths:
            with contextlib.suppress(OSError):
                os.utime(path)

    def is_renewed(self, run_id: str) -> bool | None:
        """Returns whether that run renews its lease, or None if a later call must decide."""
        if run_id != self._watched_run_id:
            self._watch = RenewalWatch(self._all_paths)  # may raise, so the id is set afterward
            self._watched_run_id = run_id
        # Expiry counts only if the files are read after it, however slow that read is.
        has_expired = self._watch.has_expired
        if self._watch.find_renewed(self._all_paths):
            return True
        return False if has_expired else None

    def write(self, marker: RunMarker) -> None:
        """Writes the copies, and raises only if none could be written.

        An empty directory gets no copy, because some trainers require it to be empty.
        """
        has_contents = marker.initial_mtimes_ns or marker.has_saved_work
        paths = (
            self._all_paths if has_contents and self._directory.is_dir() else self._outside_paths
        )
        errors = []
        for path in paths:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                files.write_atomically(path, json.dumps(msgspec.to_builtins(marker)))
            except OSError as error:
                errors.append(error)
        if len(errors) == len(paths):
            raise errors[0]
