"""The settings of `--profile` that a worker needs, passed in an environment variable."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass

PROFILE_VARIABLE = "ELASTICD_WORKER_PROFILE"


@dataclass(frozen=True)
class ProfileSettings:
    name: str
    checkpoint_dir: str  # where the trainer writes its own checkpoints
    snapshot_dir: str  # where the agents write a snapshot that must go to disk
    snapshot_every: int | None = None  # None is automatic, and 0 turns snapshots off

    @classmethod
    def from_environment(cls) -> ProfileSettings | None:
        text = os.environ.get(PROFILE_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def to_environment(self) -> dict[str, str]:
        return {PROFILE_VARIABLE: json.dumps(asdict(self))}
