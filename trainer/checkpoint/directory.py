"""A Checkpointer's directory: takes it over, restores from it, and tells the agent about it.

Every rank makes the same calls. Only the first rank changes anything on disk.
"""

import threading
from pathlib import Path
from typing import Any

from elasticd.agent.runtime.ipc import snapshot_messages
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.load.loader import CheckpointLoader, RestoreResult
from elasticd.trainer.checkpoint.snapshot_client import SnapshotClient
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.checkpoint.storage import commit, disk_format, paths, staging_dirs
from elasticd.trainer.checkpoint.storage.fence import DirectoryFence
from elasticd.trainer.collectives import Collectives

STORAGE_TIMEOUT_S = 3600.0  # storage may be slow, and that is no hang
_TIMEOUT_WITH_SNAPSHOT_S = 5.0  # a job that has its state in memory waits no longer for it

SnapshotListing = list[dict[str, Any]]


class CheckpointDirectory:
    def __init__(
        self,
        path: Path,
        origin: tuple[str, int],
        ranks: Collectives,
        desk: SnapshotClient | None,
        period_s: float | None,
    ) -> None:
        """`origin` is the run and the generation. `period_s` is only passed on to the agent."""
        self.path = path
        self._run_and_generation = origin
        self._collectives = ranks
        self._snapshot_client = desk
        self._period_s = period_s
        self._fence: DirectoryFence | None = None
        self._start_step: int | None = None
        self._rescued_to: tuple[int, str] | None = None  # a step, and the directory that has it
        self._report_lock = threading.Lock()
        self.steps_on_disk: list[
            int
        ] = []  # on disk when it was taken over, as far as that is known

    @property
    def staging_dir(self) -> Path:
        assert self._fence is not None
        return self._fence.staging_dir

    def restore(
        self, state: StatefulObjects, preferred_step: int | None = None
    ) -> RestoreResult | None:
        """Returns None only if the job has never saved here. Later steps than a preferred one that
        is on disk are passed over."""
        snapshots, has_answered = self._take_over()
        restorer = CheckpointLoader(state, self._collectives, self._snapshot_client)
        restored = restorer.restore(
            snapshots, self._disk_checkpoints(preferred_step) + self._rescued_checkpoints()
        )
        if restored is None and not has_answered:
            self._take_over(from_memory=False)
            restored = restorer.restore([], self._disk_checkpoints(preferred_step))
        if restored is None:
            self._collectives.run_on_rank0(lambda: self._check_fresh_start(restorer))
        if restorer.corrupt:
            restorer.warn_about_corrupt()
            self.steps_on_disk = self._collectives.run_on_rank0(
                lambda: self._set_aside_corrupt(restorer)
            )
        return restored

    def take_over(self) -> None:
        """For a state that was restored from elsewhere."""
        self._take_over()

    def take_over_unused(self) -> None:
        """For a script that starts training without a call of `restore()`."""
        snapshots, _ = self._take_over()
        if snapshots or self.steps_on_disk or self._rescued_checkpoints():
            raise CheckpointError(f"{self.path} has checkpoints: call restore() first")
        self._collectives.run_on_rank0(lambda: self._check_fresh_start(None))

    def start_at(self, step: int) -> None:
        self._start_step = step
        if self._collectives.rank == 0:
            self._report_to_agent()

    def remove_staging_dir(self) -> None:
        if self._fence:
            staging_dirs.remove_staging_dir(self._fence.staging_dir)

    def close(self) -> None:
        if self._fence:
            self._fence.close()

    def _take_over(self, from_memory: bool = True) -> tuple[SnapshotListing, bool]:
        """Returns the complete snapshots, and whether the disk has answered."""
        self.close()
        self._start_step = None
        first_step = self._snapshot_client.history.first_step if self._snapshot_client else None
        self._fence = fence = DirectoryFence(self.path, *self._run_and_generation, first_step)
        fence.on_change = self._report_to_agent
        found = self._collectives.run_on_rank0(lambda: self._acquire_fence(fence, from_memory))
        first_path, staging_name, snapshots, steps, self._rescued_to = found
        fence.staging_dir, self.steps_on_disk = self.path / staging_name, steps or []
        if not snapshots:
            self._collectives.run_on_all(lambda: self._check_shared(Path(first_path)))
        elif self.path != Path(first_path):  # with its state in memory, a job does not ask the disk
            raise self._path_mismatch_error(Path(first_path))
        return snapshots, steps is not None

    def _acquire_fence(self, fence: DirectoryFence, from_memory: bool) -> tuple[Any, ...]:
        """Runs on the first rank, and returns what the others need to know."""
        snapshots = (
            self._snapshot_client.list_snapshots() if self._snapshot_client and from_memory else []
        )
        history = self._snapshot_client.history if self._snapshot_client else None
        rescued_to = history and history.rescued_to and (history.rescued_step, history.rescued_to)
        if snapshots:  # a directory that has gone in mid-run is a mount that may come back
            fence.acquire(_TIMEOUT_WITH_SNAPSHOT_S, is_required=False, may_create=False)
        elif history and history.saved_step and not rescued_to and not self.path.exists():
            raise self._missing_checkpoint_error(history.saved_step)
        else:
            fence.acquire(STORAGE_TIMEOUT_S, is_required=True, may_create=True)
        return str(self.path), fence.staging_dir.name, snapshots, fence.steps_on_disk, rescued_to

    def _check_shared(self, first_path: Path) -> None:
        rank = self._collectives.rank
        is_visible = self.staging_dir.is_dir()
        # The agents know a snapshot by its directory's path, so a second name for it will not do.
        if self.path != first_path and (self._snapshot_client or not is_visible):
            raise self._path_mismatch_error(first_path)
        if not is_visible:
            raise CheckpointError(
                f"rank {rank} does not see what rank 0 has written in {self.path}: the checkpoint "
                "directory must be on a file system that all nodes share"
            )

    def _path_mismatch_error(self, first_path: Path) -> CheckpointError:
        return CheckpointError(
            f"rank 0's checkpoint directory is {first_path}, and rank {self._collectives.rank}'s "
            f"is {self.path}: give all ranks the same directory"
        )

    def _disk_checkpoints(self, preferred_step: int | None) -> list[tuple[int, Path]]:
        steps = self.steps_on_disk
        if preferred_step is not None and preferred_step in steps:
            steps = [step for step in steps if step <= preferred_step]
        return [(step, paths.step_dir(self.path, step)) for step in steps]

    def _rescued_checkpoints(self) -> list[tuple[int, Path]]:
        if not self._rescued_to:
            return []
        step, directory = self._rescued_to
        return [(step, paths.step_dir(Path(directory), step))]

    def _check_fresh_start(self, restorer: CheckpointLoader | None) -> None:
        """Runs on the first rank. Raises if starting from step 0 would discard saved work."""
        history = self._snapshot_client.history if self._snapshot_client else None
        saved_step = history and (history.rescued_step or history.saved_step)
        if restorer and self.steps_on_disk:
            self.remove_staging_dir()
            raise CheckpointError(
                f"no checkpoint in {self.path} is good ({restorer.describe_corrupt()}). "
                "Put a good one back. To start from step 0, move them away and pass --fresh"
            )
        if last_state := paths.newest_after_step(self.path):
            self.remove_staging_dir()
            raise CheckpointError(
                f"{self.path} has no checkpoint of a whole step, but an earlier run left its last "
                f"state in {last_state[1].name}. Read that with elasticd.trainer.load() and use "
                "another directory, or move it away to start from step 0"
            )
        if saved_step:
            self.remove_staging_dir()
            raise self._missing_checkpoint_error(saved_step)

    def _missing_checkpoint_error(self, saved_step: int) -> CheckpointError:
        return CheckpointError(
            f"this job has saved step {saved_step}, but {self.path} has no checkpoint now. Check "
            "that its file system is mounted, or put a checkpoint back. To start from step 0, pass "
            "--fresh"
        )

    def _set_aside_corrupt(self, restorer: CheckpointLoader) -> list[int]:
        """Renames corrupt checkpoints, so that they do not count toward `keep`."""
        assert self._fence is not None
        damaged = [step for step, path in restorer.corrupt if path.parent == self.path]
        for step in damaged:
            if (paths.step_dir(self.path, step) / disk_format.MANIFEST_FILE).exists():
                commit.set_aside_corrupt(self.staging_dir, step)
        if damaged:
            self._fence.steps_on_disk = [step for step in self.steps_on_disk if step not in damaged]
        return self._fence.steps_on_disk or []

    def _report_to_agent(self) -> None:
        """Also called from the fence's thread."""
        with self._report_lock:
            if self._snapshot_client and (fence := self._fence):
                steps = fence.steps_on_disk
                staging = None if steps is None else str(fence.staging_dir)
                about = (
                    self._period_s,
                    self._start_step,
                    max(steps or (), default=None),
                    fence.error,
                )
                self._snapshot_client.send(snapshot_messages.DescribeCheckpointer(staging, *about))
