"""A Checkpointer's directory: takes it over, restores from it, and tells the agent about it.

Every rank makes the same calls. Only the first rank changes anything on disk.
"""

import threading
from pathlib import Path
from typing import Any

from elasticd.agent.snapshots import messages
from elasticd.trainer.checkpoint import folder, shelf
from elasticd.trainer.checkpoint.desk import Desk
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.fence import Fence
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.restorer import Restored, Restorer
from elasticd.trainer.checkpoint.stateful import State

STORAGE_S = 3600.0  # storage may be slow, and that is no hang
_STORAGE_WITH_SNAPSHOT_S = 5.0  # a job that has its state in memory waits no longer for it

Snapshots = list[dict[str, Any]]


class Directory:
    def __init__(
        self,
        path: Path,
        origin: tuple[str, int],
        ranks: Ranks,
        desk: Desk | None,
        period_s: float | None,
    ) -> None:
        """`origin` is the run and the generation. `period_s` is only passed on to the agent."""
        self.path = path
        self._origin = origin
        self._ranks = ranks
        self._desk = desk
        self._period_s = period_s
        self._fence: Fence | None = None
        self._start: int | None = None
        self._rescued_to: tuple[int, str] | None = None  # a step, and the directory that has it
        self._describing = threading.Lock()
        self.steps: list[int] = []  # on disk when it was taken over, as far as that is known

    @property
    def staging(self) -> Path:
        assert self._fence is not None
        return self._fence.staging

    def restore(self, state: State, preferred_step: int | None = None) -> Restored | None:
        """Returns None only if the job has never saved here. Later steps than a preferred one that
        is on disk are passed over."""
        snapshots, has_answered = self._take_over()
        restorer = Restorer(state, self._ranks, self._desk)
        restored = restorer.restore(snapshots, self._folders(preferred_step) + self._rescued())
        if restored is None and not has_answered:
            self._take_over(from_memory=False)
            restored = restorer.restore([], self._folders(preferred_step))
        if restored is None:
            self._ranks.on_first(lambda: self._check_fresh_start(restorer))
        if restorer.damaged:
            restorer.warn_of_damage()
            self.steps = self._ranks.on_first(lambda: self._set_aside(restorer))
        return restored

    def take_over(self) -> None:
        """For a state that was restored from elsewhere."""
        self._take_over()

    def take_over_unused(self) -> None:
        """For a script that starts training without a call of `restore()`."""
        snapshots, _ = self._take_over()
        if snapshots or self.steps or self._rescued():
            raise CheckpointError(f"{self.path} has checkpoints: call restore() first")
        self._ranks.on_first(lambda: self._check_fresh_start(None))

    def begin(self, step: int) -> None:
        self._start = step
        if self._ranks.rank == 0:
            self._describe()

    def remove_staging(self) -> None:
        if self._fence:
            shelf.remove_staging(self._fence.staging)

    def close(self) -> None:
        if self._fence:
            self._fence.close()

    def _take_over(self, from_memory: bool = True) -> tuple[Snapshots, bool]:
        """Returns the complete snapshots, and whether the disk has answered."""
        self.close()
        self._start = None
        first_step = self._desk.history.first_step if self._desk else None
        self._fence = fence = Fence(self.path, *self._origin, first_step)
        fence.on_change = self._describe
        found = self._ranks.on_first(lambda: self._put_fence_up(fence, from_memory))
        first_path, staging_name, snapshots, steps, self._rescued_to = found
        fence.staging, self.steps = self.path / staging_name, steps or []
        if not snapshots:
            self._ranks.on_each(lambda: self._check_shared(Path(first_path)))
        elif self.path != Path(first_path):  # with its state in memory, a job does not ask the disk
            raise self._differs_from(Path(first_path))
        return snapshots, steps is not None

    def _put_fence_up(self, fence: Fence, from_memory: bool) -> tuple[Any, ...]:
        """Runs on the first rank, and returns what the others need to know."""
        snapshots = self._desk.find() if self._desk and from_memory else []
        history = self._desk.history if self._desk else None
        rescued_to = history and history.rescued_to and (history.rescued_step, history.rescued_to)
        if snapshots:  # a directory that has gone in mid-run is a mount that may come back
            fence.put_up(_STORAGE_WITH_SNAPSHOT_S, is_needed=False, may_create=False)
        elif history and history.saved_step and not rescued_to and not self.path.exists():
            raise self._vanished(history.saved_step)
        else:
            fence.put_up(STORAGE_S, is_needed=True, may_create=True)
        return str(self.path), fence.staging.name, snapshots, fence.steps, rescued_to

    def _check_shared(self, first_path: Path) -> None:
        rank = self._ranks.rank
        is_visible = self.staging.is_dir()
        # The agents know a snapshot by its directory's path, so a second name for it will not do.
        if self.path != first_path and (self._desk or not is_visible):
            raise self._differs_from(first_path)
        if not is_visible:
            raise CheckpointError(
                f"rank {rank} does not see what rank 0 has written in {self.path}: the checkpoint "
                "directory must be on a file system that all nodes share"
            )

    def _differs_from(self, first_path: Path) -> CheckpointError:
        return CheckpointError(
            f"rank 0's checkpoint directory is {first_path}, and rank {self._ranks.rank}'s is "
            f"{self.path}: give all ranks the same directory"
        )

    def _folders(self, preferred_step: int | None) -> list[tuple[int, Path]]:
        steps = self.steps
        if preferred_step is not None and preferred_step in steps:
            steps = [step for step in steps if step <= preferred_step]
        return [(step, shelf.step_folder(self.path, step)) for step in steps]

    def _rescued(self) -> list[tuple[int, Path]]:
        if not self._rescued_to:
            return []
        step, directory = self._rescued_to
        return [(step, shelf.step_folder(Path(directory), step))]

    def _check_fresh_start(self, restorer: Restorer | None) -> None:
        """Runs on the first rank. Raises if starting from step 0 would discard saved work."""
        history = self._desk.history if self._desk else None
        saved_step = history and (history.rescued_step or history.saved_step)
        if restorer and self.steps:
            self.remove_staging()
            raise CheckpointError(
                f"no checkpoint in {self.path} is good ({restorer.problems()}). Put a good one "
                "back. To start from step 0, move them away and pass --fresh"
            )
        if last_state := shelf.newest_after_step(self.path):
            self.remove_staging()
            raise CheckpointError(
                f"{self.path} has no checkpoint of a whole step, but an earlier run left its last "
                f"state in {last_state[1].name}. Read that with elasticd.trainer.load() and use "
                "another directory, or move it away to start from step 0"
            )
        if saved_step:
            self.remove_staging()
            raise self._vanished(saved_step)

    def _vanished(self, saved_step: int) -> CheckpointError:
        return CheckpointError(
            f"this job has saved step {saved_step}, but {self.path} has no checkpoint now. Check "
            "that its file system is mounted, or put a checkpoint back. To start from step 0, pass "
            "--fresh"
        )

    def _set_aside(self, restorer: Restorer) -> list[int]:
        """Renames corrupt checkpoints, so that they do not count toward `keep`."""
        assert self._fence is not None
        damaged = [step for step, path in restorer.damaged if path.parent == self.path]
        for step in damaged:
            if (shelf.step_folder(self.path, step) / folder.SEAL).exists():
                shelf.set_aside(self.staging, step)
        if damaged:
            self._fence.steps = [step for step in self.steps if step not in damaged]
        return self._fence.steps or []

    def _describe(self) -> None:
        """Also called from the fence's thread."""
        with self._describing:
            if self._desk and (fence := self._fence):
                steps = fence.steps
                staging = None if steps is None else str(fence.staging)
                about = (self._period_s, self._start, max(steps or (), default=None), fence.problem)
                self._desk.tell(messages.Describe(staging, *about))
