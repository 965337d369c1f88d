"""Without an agent: every snapshot goes to disk, from a thread. Ranks agree by collectives."""

import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from dataclasses import astuple
from pathlib import Path

from elasticd.agent.snapshots import blocks
from elasticd.agent.snapshots.messages import Write
from elasticd.trainer import heap
from elasticd.trainer.checkpoint import cadence, shelf, writer
from elasticd.trainer.checkpoint.capture import Capturer
from elasticd.trainer.checkpoint.copier import Copier
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.snapshot import Slot
from elasticd.trainer.phases import phase

log = logging.getLogger("elasticd")

SAVE_S = 1800.0


class ThreadSaver:
    def __init__(
        self, capturer: Capturer, copier: Copier, ranks: Ranks, keep: int, period_s: float | None
    ) -> None:
        self._capturer = capturer
        self._copier = copier
        self._ranks = ranks
        self._keep = keep
        self._period_s = cadence.DEFAULT_PERIOD_S if period_s == 0 else period_s
        self._fd = os.memfd_create("elasticd-snapshot")
        self._slot: Slot | None = None
        self._thread = ThreadPoolExecutor(1, "checkpoint-writer")
        self._in_flight: Future[str] | None = None
        self._last_error = ""
        self._fatal = ""  # why training must not go on
        self._saves = 0

    def use(self, capturer: Capturer) -> None:
        self._capturer = capturer

    def begin(self, step: int, staging: Path, is_on_disk: bool) -> None:
        self._staging = staging
        self._first_step = step
        self._saved_step = step if is_on_disk else None
        self._fatal = ""
        self._began_at = self._saved_at = time.monotonic()
        self._next_look = step + 1

    def step_done(self, step: int, is_due: bool) -> None:
        if self._fatal:
            raise CheckpointError(self._fatal)
        if self._is_time(step) or is_due:
            self._save(step)

    def finish(self, step: int) -> str:
        """Returns why the step is not on disk."""
        if self._saved_step != step:
            self._save(step)
        return self.wait()

    def save_after(self, step: int, staging: Path) -> str:
        """Saves the live state as `after-step-N`. Returns why it is not on disk."""
        self._staging = staging
        self._save(step, is_after_step=True)
        return self.wait()

    def wait(self) -> str:
        try:
            error = self._in_flight.result(SAVE_S) if self._in_flight else ""
        except FutureTimeout:
            minutes = SAVE_S / 60
            raise TimeoutError(f"a checkpoint has taken {minutes:.0f} minutes to write") from None
        self._in_flight = None
        return error

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self.wait()
        self._slot = None
        os.close(self._fd)

    def _is_time(self, step: int) -> bool:
        if self._period_s is None or step < self._next_look:
            return False
        now, steps = time.monotonic(), step - self._first_step
        step_s = (now - self._began_at) / steps
        own = cadence.plan(step, steps, step_s, now - self._saved_at, self._period_s)
        save_now, self._next_look = self._ranks.on_first(lambda: astuple(own))
        return bool(save_now)

    @phase("saving a checkpoint", 2 * SAVE_S)
    def _save(self, step: int, is_after_step: bool = False) -> None:
        self.wait()  # the writer is reading the slot. If it failed, this is the next try
        shelf.check_held(self._staging)
        contents = self._capturer.capture(step)
        if self._slot is None or len(self._slot.memory) < blocks.sealed_size(contents.size):
            heap.trim()  # or the slot would come on top of what the activations have freed
            os.ftruncate(self._fd, contents.slot_size)
            self._slot = Slot(self._fd)
        self._copier.copy(contents, self._slot, publish=lambda: None)
        self._saves += 1
        folder = self._staging / ("after-step" if is_after_step else f"save-{self._saves:012d}")
        order = Write(0, contents.size, str(folder), self._keep, is_after_step)
        self._in_flight = self._thread.submit(self._write, order, contents.layout.floats, step)
        self._saved_step, self._saved_at = step, time.monotonic()

    def _write(self, order: Write, floats: list[list[int]], step: int) -> str:
        if blocks.seal(self._fd, order.size, floats):
            written = writer.write(self._fd, order)
            error, self._fatal = written.error, written.error if written.is_fatal else self._fatal
        else:
            error = self._fatal = (
                f"rank {self._ranks.rank}'s weights are not finite at step {step}. The last good "
                "checkpoint is kept. If such values are intended, pass check_finite=False"
            )
            writer.mark_failure(Path(order.folder), self._ranks.rank, self._ranks.size)
        if error and error != self._last_error:
            log.warning("step %d was not saved: %s", step, error)
        self._last_error = error
        return error
