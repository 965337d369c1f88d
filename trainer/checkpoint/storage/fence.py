"""Takes a checkpoint directory over and holds its lease, on the first rank.

A job that has its state in memory need not wait for storage, so this goes on in the background.
"""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from elasticd.agent import lease
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.storage import paths, staging_dirs

_RETRY_INTERVAL_S = 2.0


class DirectoryFence:
    def __init__(self, directory: Path, run: str, generation: int, first_step: int | None) -> None:
        """`first_step` is the newest step on disk when this run first used the directory."""
        self._run_and_generation = (run, generation)
        self._first_step = first_step
        self.staging_dir = staging_dirs.new_staging_dir(directory, run, generation)
        self.steps_on_disk: list[int] | None = (
            None  # on disk, the newest first. None until it is up
        )
        self.error: str | None = None  # why it is not up
        self.on_change: Callable[[], None] = lambda: None
        self._is_refused = False  # the directory is another job's, so trying again is of no use
        self._first_attempt_done = threading.Event()
        self._closed = threading.Event()

    def acquire(self, patience_s: float, is_required: bool, may_create: bool) -> None:
        """Unless it is needed at once, it keeps trying after this has returned."""
        arguments = (is_required, may_create)
        threading.Thread(
            target=self._run, args=arguments, name="elasticd-fence", daemon=True
        ).start()
        if not self._first_attempt_done.wait(patience_s) and is_required:
            raise TimeoutError(f"{self.staging_dir.parent} has not answered for {patience_s:.0f} s")
        if self.error and (is_required or self._is_refused):
            raise CheckpointError(self.error)

    def close(self) -> None:
        self._closed.set()

    def _run(self, is_needed: bool, may_create: bool) -> None:
        while not self._try_to_take_over(may_create):
            if is_needed or self._is_refused or self._closed.wait(_RETRY_INTERVAL_S):
                return
        while not self._closed.wait(lease.RENEW_INTERVAL_S):
            with contextlib.suppress(OSError):  # the next save reports what is wrong
                lease.renew(self.staging_dir)
        with contextlib.suppress(OSError):
            lease.release(self.staging_dir)

    def _try_to_take_over(self, may_create: bool) -> bool:
        directory, problem = self.staging_dir.parent, None
        try:
            if may_create:
                directory.mkdir(parents=True, exist_ok=True)
            staging_dirs.take_over(self.staging_dir, *self._run_and_generation, self._first_step)
            self.steps_on_disk = paths.list_steps(directory)
        except CheckpointError as error:
            problem, self._is_refused = str(error), True
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            problem = (
                f"cannot keep checkpoints in {directory} ({cause}): fix that, or choose another "
                "directory"
            )
        has_changed, self.error = problem is None or problem != self.error, problem
        if has_changed:
            self.on_change()
        self._first_attempt_done.set()
        return problem is None
