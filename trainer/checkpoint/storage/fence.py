"""Takes over a checkpoint directory and renews its lease, in a thread on rank 0.

The thread lets a job that restores from memory continue without waiting for slow storage.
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
        """See `staging_dirs.take_over` for `first_step`."""
        self._run = run
        self._generation = generation
        self._first_step = first_step
        self.staging_dir = staging_dirs.new_staging_dir(directory, run, generation)
        self.steps_on_disk: list[int] | None = None  # newest first, or None until the takeover
        self.error: str | None = None  # why the last attempt at a takeover failed
        self.on_change: Callable[[], None] = lambda: None
        self._is_refused = False  # another job owns the directory, so a retry is pointless
        self._first_attempt_done = threading.Event()
        self._closed = threading.Event()

    def acquire(self, timeout_s: float, is_required: bool, may_create: bool) -> None:
        """Starts the takeover, and waits up to `timeout_s` for the first attempt.

        With `is_required`, any failure raises. Otherwise only a refusal does, and after a timeout
        or an I/O error the thread keeps trying.
        """
        threading.Thread(
            target=self._hold, args=(is_required, may_create), name="elasticd-fence", daemon=True
        ).start()
        if not self._first_attempt_done.wait(timeout_s) and is_required:
            raise TimeoutError(
                f"the file system of {self.staging_dir.parent} has not responded for "
                f"{timeout_s:.0f} s: check its mount and its server"
            )
        if self.error and (is_required or self._is_refused):
            raise CheckpointError(self.error)

    def close(self) -> None:
        self._closed.set()

    def _hold(self, is_required: bool, may_create: bool) -> None:
        while not self._try_to_take_over(may_create):
            if is_required or self._is_refused or self._closed.wait(_RETRY_INTERVAL_S):
                return
        while not self._closed.wait(lease.RENEW_INTERVAL_S):
            with contextlib.suppress(OSError):  # the next save will report the error
                lease.renew(self.staging_dir)
        with contextlib.suppress(OSError):
            lease.release(self.staging_dir)

    def _try_to_take_over(self, may_create: bool) -> bool:
        directory = self.staging_dir.parent
        problem = None
        try:
            if may_create:
                directory.mkdir(parents=True, exist_ok=True)
            staging_dirs.take_over(self.staging_dir, self._run, self._generation, self._first_step)
            self.steps_on_disk = paths.list_steps(directory)
        except CheckpointError as error:
            problem = str(error)
            self._is_refused = True
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            problem = (
                f"cannot keep checkpoints in {directory} ({cause}): fix that, or choose another "
                "directory"
            )
        has_changed = problem is None or problem != self.error
        self.error = problem
        if has_changed:
            self.on_change()
        self._first_attempt_done.set()
        return problem is None
