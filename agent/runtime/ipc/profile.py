"""What a worker needs to know under `--profile`, passed in environment variables."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

PROFILE_VARIABLE = "ELASTICD_WORKER_PROFILE"
RESUME_VARIABLE = "ELASTICD_WORKER_RESUME"


@dataclass(frozen=True)
class ProfileSettings:
    """The settings that are the same in all generations."""

    name: str
    checkpoint_dir: str  # where the trainer writes its own checkpoints
    snapshot_dir: str  # holds the snapshots that must go to disk, in a directory for each run
    snapshot_every: int | None = None  # None is automatic, and 0 turns snapshots off

    @classmethod
    def from_environment(cls) -> ProfileSettings | None:
        text = os.environ.get(PROFILE_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def to_environment(self) -> dict[str, str]:
        return {PROFILE_VARIABLE: json.dumps(asdict(self))}


@dataclass(frozen=True)
class ResumePoint:
    """The saved state that the leader has chosen for this generation.

    It changes at each restart, so the fork server cannot preload a module that reads it on import.
    """

    checkpoint: str | None = None  # the newest of the trainer's own checkpoints in this run
    # The first training call saved the checkpoint, in a directory that may differ at each start.
    is_for_first_call: bool = False
    # The subdirectory of `snapshot_dir` to use. A new name puts all older snapshots out of reach.
    snapshot_series: str = ""

    @classmethod
    def from_environment(cls) -> ResumePoint:
        return cls(**json.loads(os.environ.get(RESUME_VARIABLE) or "{}"))

    def to_environment(self) -> dict[str, str]:
        return {RESUME_VARIABLE: json.dumps(asdict(self))}

    def checkpoint_for(self, directory: str | os.PathLike[str], is_first_call: bool) -> str | None:
        """Returns the checkpoint if it belongs to a training call that saves below `directory`.

        A script may train several models in turn, and each must get only its own checkpoint.
        """
        if self.checkpoint is None:
            return None
        if self.is_for_first_call:
            return self.checkpoint if is_first_call else None
        is_inside = Path(directory).resolve() in Path(self.checkpoint).resolve().parents
        return self.checkpoint if is_inside else None
