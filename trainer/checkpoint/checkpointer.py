"""`Checkpointer`: what a training loop calls."""

import logging
import operator
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch.distributed as dist

from elasticd.agent.guest import wire
from elasticd.trainer import link
from elasticd.trainer.checkpoint import cadence, folder, reader, shelf
from elasticd.trainer.checkpoint.capture import Capturer
from elasticd.trainer.checkpoint.errors import CheckpointError, Damaged
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.saver import AgentSaver, ThreadSaver
from elasticd.trainer.checkpoint.snapshot import Label, Slot
from elasticd.trainer.checkpoint.stateful import State
from elasticd.trainer.phases import phase

log = logging.getLogger("elasticd")

_PHASE_S = 3600.0  # storage may be slow, and that is no hang


class Checkpointer:
    """Saves `state` in the background and restores it, at any world size.

        with Checkpointer("runs/a", {"model": model, "optimizer": optimizer}) as checkpointer:
            for step in range(checkpointer.restore(), 1000):
                train_one_step()
                checkpointer.step_done(step + 1)

    Every rank makes the same calls, once the process group exists. The values of `state` are
    modules, optimizers, or anything with `state_dict` and `load_state_dict`.

    A checkpoint is written every `checkpoint_every` steps, every `checkpoint_seconds`, and when
    the block ends without an exception. With neither given, it is every five minutes. Every
    snapshot goes to disk, so `snapshot_every` adds checkpoints too. The newest `keep` stay.
    """

    _step: int

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        snapshot_every: int | None = None,
        checkpoint_every: int | None = None,
        checkpoint_seconds: float | None = None,
        keep: int = 3,
    ) -> None:
        counts = {
            "snapshot_every": snapshot_every,
            "checkpoint_every": checkpoint_every,
            "keep": keep,
        }
        for name, count in counts.items():
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}")
        if checkpoint_seconds is not None and not checkpoint_seconds > 0:
            raise ValueError(f"checkpoint_seconds must be above 0, not {checkpoint_seconds!r}")
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise CheckpointError("call init_process_group before making a Checkpointer")
        self.directory = Path(directory).absolute()
        self._state = State(state)
        self._intervals = [every for every in (snapshot_every, checkpoint_every) if every]
        default_s = None if checkpoint_every else cadence.DEFAULT_PERIOD_S
        self._period_s = checkpoint_seconds or default_s
        self._keep = keep
        self._ranks = Ranks()
        self._capturer = Capturer(self._state, self._ranks)
        self._link = link.connect()
        self._run = self._link.run if self._link else "alone"
        self._generation = self._link.generation if self._link else 0
        with phase("waiting for an earlier save", _PHASE_S):
            self._saver = AgentSaver(self._link) if self._link else ThreadSaver()
        self._slot = Slot()
        self._staging: Path | None = None
        self._saves = 0
        self._closed = False
        self._begin_at(0)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._save_last_step()
        except CheckpointError as failure:
            error = failure
            raise
        finally:
            if isinstance(error, CheckpointError) and self._link:
                self._link.tell(wire.GaveUp(str(error), 1))
            self._release()

    def close(self) -> None:
        """Saves the last step and waits for it, as the end of a `with` block does."""
        self.__exit__(None, None, None)

    @phase("restoring a checkpoint", _PHASE_S)
    def restore(self) -> int:
        """Loads the newest good checkpoint, and returns its step: 0 if there never was one."""
        self._saver.wait()
        steps = self._take_over()
        passed_over: dict[int, str] = {}
        for step in steps:
            problems = self._ranks.on_each(lambda: self._check(step))  # noqa: B023
            if not any(problems):
                self._ranks.on_each(lambda: self._load(step))  # noqa: B023
                self._ranks.on_first(lambda: self._set_aside(passed_over))
                return self._resume(step)
            passed_over[step] = next(filter(None, problems))
        if passed_over:
            self._ranks.on_first(self._remove_staging)
            self._staging = None
            found = "; ".join(f"step {step}: {why}" for step, why in list(passed_over.items())[:5])
            raise CheckpointError(
                f"no checkpoint in {self.directory} is good ({found}). Put a good one back, or "
                "move them away to start from step 0"
            )
        return self._resume(0)

    def step_done(self, step: int) -> None:
        """Reports that `step` steps are done, and saves if it is time."""
        step = operator.index(step)  # numpy's and torch's integers would not go into JSON
        if self._closed:
            raise CheckpointError("this Checkpointer is closed")
        if self._staging is None and self._take_over():
            self._staging = None
            raise CheckpointError(f"{self.directory} has checkpoints: call restore() first")
        if step <= self._step:
            raise ValueError(
                f"step_done({step}) after step {self._step}: pass the steps done so far"
            )
        due = any(step // every > self._step // every for every in self._intervals)
        self._step = step
        if self._link:
            self._link.offer(wire.Stepped(step))
        if self._is_time() or due:
            self._save()

    def _begin_at(self, step: int) -> None:
        self._step = self._first_step = self._saved_step = step
        self._began_at = self._saved_at = time.monotonic()
        self._next_look = step + 1

    def _resume(self, step: int) -> int:
        self._begin_at(step)
        if self._link:
            self._link.tell(wire.Resumed(step))
        return step

    def _take_over(self) -> list[int]:
        def fence() -> tuple[str, list[int]]:
            try:
                staging = shelf.take_over(self.directory, self._run, self._generation)
                return staging.name, shelf.steps_in(self.directory)
            except OSError as error:
                cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
                raise CheckpointError(
                    f"cannot keep checkpoints in {self.directory} ({cause}): mend that, or choose "
                    "another directory"
                ) from None

        name, steps = self._ranks.on_first(fence)
        self._staging = self.directory / name
        return list(steps)

    def _check(self, step: int) -> str:
        path = shelf.step_folder(self.directory, step)
        try:
            folder.verify(path, folder.read_seal(path, step), self._ranks.rank, self._ranks.size)
        except Damaged as damage:
            return str(damage)
        return ""

    def _load(self, step: int) -> None:
        path = shelf.step_folder(self.directory, step)
        seal = folder.read_seal(path, step)
        reader.load(path, seal, self._state, self._ranks.rank, self._ranks.size)

    def _set_aside(self, passed_over: dict[int, str]) -> None:
        """Or retention would count them, and delete good ones in their favour."""
        assert self._staging is not None
        for step, problem in passed_over.items():
            log.warning("passed over the checkpoint of step %d: %s", step, problem)
            if (shelf.step_folder(self.directory, step) / folder.SEAL).exists():
                shelf.set_aside(self._staging, step)

    def _is_time(self) -> bool:
        period_s, step = self._period_s, self._step
        if period_s is None or step < self._next_look:
            return False
        now, steps = time.monotonic(), step - self._first_step
        own = cadence.plan(
            step, steps, (now - self._began_at) / steps, now - self._saved_at, period_s
        )
        save_now, self._next_look = self._ranks.gather(astuple(own))[0]
        return bool(save_now)

    @phase("saving a checkpoint", _PHASE_S)
    def _save(self) -> None:
        assert self._staging is not None
        self._saver.wait()  # the writer is reading the slot. If it failed, this is the next try
        shelf.check_held(self._staging)
        tensors, small = self._capturer.capture()
        self._saves += 1
        label = Label(
            run=self._run,
            generation=self._generation,
            step=self._step,
            rank=self._ranks.rank,
            world_size=self._ranks.size,
            folder=str(self._staging / f"save-{self._saves:012d}"),
            keep=self._keep,
            weight_digests=self._capturer.weight_digests,
        )
        self._slot.fill(label, tensors, small)
        self._saver.start(self._slot.fd, self._step)
        self._saved_step, self._saved_at = self._step, time.monotonic()

    @phase("saving the last step", _PHASE_S)
    def _save_last_step(self) -> None:
        if self._closed or self._staging is None:
            return
        if self._saved_step != self._step:
            self._save()
        errors = self._ranks.gather(self._saver.wait())
        if self._ranks.rank == 0 and (self._ranks.can_talk or self._ranks.size == 1):
            self._remove_staging()
        if any(errors):
            raise CheckpointError(f"step {self._step} was not saved: {next(filter(None, errors))}")

    def _remove_staging(self) -> None:
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _release(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._saver.close()
        self._slot.close()
        self._ranks.close()
        if self._link:
            self._link.connection.close()
