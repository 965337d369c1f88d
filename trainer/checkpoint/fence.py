"""Takes a checkpoint directory over, on the first rank. A job that has its state in memory need
not wait for storage, so that can go on in the background."""

import threading
from collections.abc import Callable
from pathlib import Path

from elasticd.trainer.checkpoint import shelf
from elasticd.trainer.checkpoint.errors import CheckpointError

_AGAIN_S = 2.0


class Fence:
    def __init__(self, directory: Path, run: str, generation: int) -> None:
        self._origin = (run, generation)
        self.staging = shelf.staging_folder(directory, run, generation)
        self.steps: list[int] | None = None  # on disk, the newest first. None until it is up
        self.on_up: Callable[[], None] = lambda: None
        self._error: CheckpointError | None = None
        self._tried = threading.Event()
        self._closed = threading.Event()

    def put_up(self, patience_s: float, is_needed: bool) -> None:
        """Unless it is needed at once, it keeps trying after this has returned."""
        threading.Thread(target=self._try, args=[is_needed], name="fence", daemon=True).start()
        if not self._tried.wait(patience_s) and is_needed:
            raise TimeoutError(f"{self.staging.parent} has not answered for {patience_s:.0f} s")
        if self._error and is_needed:
            raise self._error

    def close(self) -> None:
        self._closed.set()

    def _try(self, once: bool) -> None:
        directory = self.staging.parent
        while self.steps is None and not self._closed.is_set():
            try:
                # A directory that has gone in mid-run is a mount that may come back.
                if once:
                    directory.mkdir(parents=True, exist_ok=True)
                shelf.take_over(self.staging, *self._origin)
                self.steps = shelf.steps_in(directory)
                self.on_up()
            except CheckpointError as error:
                self._error, once = error, True
            except OSError as error:
                cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
                self._error = CheckpointError(
                    f"cannot keep checkpoints in {directory} ({cause}): mend that, or choose "
                    "another directory"
                )
            self._tried.set()
            if once or (self.steps is None and self._closed.wait(_AGAIN_S)):
                return
