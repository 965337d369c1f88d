"""Without an agent: every snapshot goes to disk, from a thread. Ranks agree by collectives."""

import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from dataclasses import astuple
from pathlib import Path

from elasticd.agent.runtime.ipc.snapshot_messages import WriteShard
from elasticd.agent.snapshots import checksums
from elasticd.trainer import heap
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.save import intervals
from elasticd.trainer.checkpoint.save.planner import SavePlanner
from elasticd.trainer.checkpoint.snapshot_format import MappedBuffer
from elasticd.trainer.checkpoint.stager import Stager
from elasticd.trainer.checkpoint.storage import staging_dirs, writer
from elasticd.trainer.client.phases import phase
from elasticd.trainer.collectives import Collectives

log = logging.getLogger("elasticd")

SAVE_TIMEOUT_S = 1800.0


class ThreadSaver:
    def __init__(
        self,
        capturer: SavePlanner,
        copier: Stager,
        ranks: Collectives,
        keep: int,
        period_s: float | None,
    ) -> None:
        self._planner = capturer
        self._stager = copier
        self._collectives = ranks
        self._keep = keep
        self._period_s = intervals.DEFAULT_PERIOD_S if period_s == 0 else period_s
        self._fd = os.memfd_create("elasticd-snapshot")
        self._buffer: MappedBuffer | None = None
        self._executor = ThreadPoolExecutor(1, "checkpoint-writer")
        self._in_flight: Future[str] | None = None
        self._last_error = ""
        self._fatal_error = ""  # why training must not go on
        self._save_count = 0

    def set_planner(self, capturer: SavePlanner) -> None:
        self._planner = capturer

    def start_at(self, step: int, staging: Path, is_on_disk: bool) -> None:
        self._staging_dir = staging
        self._first_step = step
        self._saved_step = step if is_on_disk else None
        self._fatal_error = ""
        self._began_at = self._saved_at = time.monotonic()
        self._next_check_step = step + 1

    def step_done(self, step: int, is_due: bool) -> None:
        if self._fatal_error:
            raise CheckpointError(self._fatal_error)
        if self._is_save_due(step) or is_due:
            self._save(step)

    def finish(self, step: int) -> str:
        """Returns why the step is not on disk."""
        if self._saved_step != step:
            self._save(step)
        return self.wait()

    def save_after_step(self, step: int, staging: Path) -> str:
        """Saves the live state as `after-step-N`. Returns why it is not on disk."""
        self._staging_dir = staging
        self._save(step, is_after_step=True)
        return self.wait()

    def wait(self) -> str:
        try:
            error = self._in_flight.result(SAVE_TIMEOUT_S) if self._in_flight else ""
        except FutureTimeout:
            minutes = SAVE_TIMEOUT_S / 60
            raise TimeoutError(f"a checkpoint has taken {minutes:.0f} minutes to write") from None
        self._in_flight = None
        return error

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        self.wait()
        self._buffer = None
        os.close(self._fd)

    def _is_save_due(self, step: int) -> bool:
        if self._period_s is None or step < self._next_check_step:
            return False
        now, steps = time.monotonic(), step - self._first_step
        step_s = (now - self._began_at) / steps
        own = intervals.decide_save(step, steps, step_s, now - self._saved_at, self._period_s)
        save_now, self._next_check_step = self._collectives.run_on_rank0(lambda: astuple(own))
        return bool(save_now)

    @phase("saving a checkpoint", 2 * SAVE_TIMEOUT_S)
    def _save(self, step: int, is_after_step: bool = False) -> None:
        self.wait()  # the writer is reading the slot. If it failed, this is the next try
        staging_dirs.check_not_fenced(self._staging_dir)
        contents = self._planner.build_payload(step)
        if self._buffer is None or len(self._buffer.memory) < checksums.size_with_checksums(
            contents.size
        ):
            heap.trim()  # or the slot would come on top of what the activations have freed
            os.ftruncate(self._fd, contents.buffer_size)
            self._buffer = MappedBuffer(self._fd)
        self._stager.stage(contents, self._buffer, on_done=lambda: None)
        self._save_count += 1
        folder = self._staging_dir / (
            "after-step" if is_after_step else f"save-{self._save_count:012d}"
        )
        order = WriteShard(0, contents.size, str(folder), self._keep, is_after_step)
        self._in_flight = self._executor.submit(
            self._write, order, contents.layout.float_ranges, step
        )
        self._saved_step, self._saved_at = step, time.monotonic()

    def _write(self, order: WriteShard, floats: list[list[int]], step: int) -> str:
        if checksums.append_checksums(self._fd, order.size, floats):
            written = writer.write_snapshot(self._fd, order)
            error, self._fatal_error = (
                written.error,
                written.error if written.is_fatal else self._fatal_error,
            )
        else:
            error = self._fatal_error = (
                f"rank {self._collectives.rank}'s weights are not finite at step {step}. The "
                "last good checkpoint is kept. If such values are intended, pass check_finite=False"
            )
            writer.mark_failure(
                Path(order.directory), self._collectives.rank, self._collectives.world_size
            )
        if error and error != self._last_error:
            log.warning("step %d was not saved: %s", step, error)
        self._last_error = error
        return error
