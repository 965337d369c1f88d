"""`TrainerSession`: snapshots and progress reports for one training call of a framework."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from elasticd.agent.runtime.ipc.profile import ProfileSettings
from elasticd.trainer.checkpoint.checkpointer import Checkpointer
from elasticd.trainer.client.progress import Progress

log = logging.getLogger("elasticd")


class TrainerSession:
    """Adds snapshots to a trainer that writes its own checkpoints. All ranks make the same calls.

    `identity` holds JSON values that tell this training call from any other, such as the trainer's
    class and its number of steps. A snapshot is restored only into a call of the same identity.
    """

    def __init__(self, identity: Mapping[str, object]) -> None:
        self._profile = ProfileSettings.from_environment()
        self._name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
        self._checkpointer: Checkpointer | None = None
        self._progress: Progress | None = None

    def snapshot_step(self) -> int | None:
        """Returns the step of the newest snapshot, if it is known before the state exists.

        A trainer can then skip loading an older checkpoint of its own.
        """
        return None

    def start(self, trainer_step: int, state: Mapping[str, Any]) -> int | None:
        """Loads the newest snapshot into `state`, unless it is older than `trainer_step`.

        Returns the snapshot's step, or None if the state is unchanged.
        """
        profile = self._profile
        if profile is None or profile.snapshot_every == 0:
            self._progress = Progress(trainer_step)
            return None
        directory = Path(profile.snapshot_dir, self._name)
        self._checkpointer = Checkpointer(
            directory, state, snapshot_every=profile.snapshot_every, keep=1
        )
        return self._checkpointer.restore() or None

    def start_without_snapshots(self, trainer_step: int, reason: str) -> None:
        """Relies on the trainer's own checkpoints. `elasticctl status` shows the reason."""
        log.warning("no snapshots are taken: %s", reason)
        self._progress = Progress(trainer_step)

    def step_done(self, step: int) -> bool:
        """Reports the step, and returns whether the trainer must save a checkpoint of its own."""
        return self._progress.step_done(step) if self._progress else False

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """Marks the block in which the trainer saves a checkpoint of its own."""
        with self._progress.saving(step) if self._progress else contextlib.nullcontext():
            yield

    def state_ready(self, step: int) -> None:
        """Takes a snapshot if one is due. At a planned stop, the call does not return.

        Call it once after each `step_done`, when the step's evaluation and save are over.
        """
        if self._checkpointer:
            self._checkpointer.step_done(step)

    def close(self, has_finished: bool) -> None:
        """Ends the session. `has_finished` is False if training has raised an exception."""
        if self._checkpointer:
            self._checkpointer._release()
        if self._progress:
            self._progress.close()
        self._checkpointer = self._progress = None
