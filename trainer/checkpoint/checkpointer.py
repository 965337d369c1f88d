"""`Checkpointer`: what a training loop calls."""

import operator
import os
import shutil
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer

from elasticd.agent.guest import wire
from elasticd.agent.snapshots import messages
from elasticd.trainer import link
from elasticd.trainer.checkpoint import helper
from elasticd.trainer.checkpoint.capture import Capturer
from elasticd.trainer.checkpoint.copier import Copier
from elasticd.trainer.checkpoint.desk import Desk
from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.fence import Fence
from elasticd.trainer.checkpoint.ranks import Ranks
from elasticd.trainer.checkpoint.restorer import Restored, Restorer
from elasticd.trainer.checkpoint.saver import ThreadSaver
from elasticd.trainer.checkpoint.snapshotter import Snapshotter
from elasticd.trainer.checkpoint.stateful import State
from elasticd.trainer.phases import phase
from elasticd.trainer.restart import unwinding

_PHASE_S = 3600.0  # storage may be slow, and that is no hang
_STORAGE_S = 5.0  # a job that has its state in memory waits no longer for it


class Checkpointer:
    """Saves `state` in the background and restores it, at any world size.

        with Checkpointer("runs/a", {"model": model, "optimizer": optimizer}) as checkpointer:
            for step in range(checkpointer.restore(), 1000):
                train_one_step()
                checkpointer.step_done(step + 1)

    Every rank makes the same calls, once the process group exists. The values of `state` are
    modules, optimizers, or anything with `state_dict` and `load_state_dict`.

    Under elasticd, a snapshot goes to memory every `snapshot_every` steps, or else as often as 2%
    of the time allows. A checkpoint goes to disk every `checkpoint_every` steps and every
    `checkpoint_seconds`, or else at an automatic interval, and when the block ends without an
    exception. The newest `keep` stay. Weights that are not finite are refused, if `check_finite`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        snapshot_every: int | None = None,
        checkpoint_every: int | None = None,
        checkpoint_seconds: float | None = None,
        keep: int = 3,
        check_finite: bool = True,
    ) -> None:
        _check_counts(snapshot_every=snapshot_every, checkpoint_every=checkpoint_every, keep=keep)
        if checkpoint_seconds is not None and not checkpoint_seconds > 0:
            raise ValueError(f"checkpoint_seconds must be above 0, not {checkpoint_seconds!r}")
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise CheckpointError("call init_process_group before making a Checkpointer")
        self.directory = Path(directory).absolute()
        self._state = State(state)
        self._modules = [value for value in state.values() if isinstance(value, Module)]
        self._checkpoint_every = checkpoint_every
        self._period_s = checkpoint_seconds or (None if checkpoint_every else 0)  # 0: automatic
        self._ranks = ranks = Ranks()
        self._link = link.connect()
        self._origin = (self._link.run, self._link.generation) if self._link else ("alone", 0)
        self._copier = copier = Copier(o for o in state.values() if isinstance(o, Optimizer))
        self._request = messages.Open(
            str(self.directory), ranks.rank, ranks.size, keep, helper.args()
        )
        self._desk = Desk.open(self._link, self._request, copier) if self._link else None
        capturer = Capturer(self._state, ranks, self._origin, check_finite)
        self._saver = (
            Snapshotter(capturer, copier, self._desk, snapshot_every)
            if self._desk
            else ThreadSaver(capturer, copier, ranks, keep, self._period_s)
        )
        self._fence: Fence | None = None
        self._start: int | None = None  # the step that it resumed from
        self._describing = threading.Lock()
        self._step = 0
        self._stalled_s = 0.0
        self._closed = False
        if self._link:
            unwinding.still_open.add(self._release)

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
        """Loads the newest good state, and returns its step: 0 if there never was one."""
        self._saver.wait()
        for module in self._modules:  # half a step may have left gradients
            module.zero_grad()
        if (desk := self._desk) and self._start is not None:
            self._ranks.on_each(lambda: desk.reopen(self._request))
        snapshots, steps = self._take_over()
        restorer = Restorer(self._state, self._ranks, self._desk)
        restored = restorer.restore(snapshots, self.directory, steps or [])
        if restored is None and steps is None:
            restored = restorer.restore([], self.directory, self._take_over(False)[1] or [])
        if restored is None and restorer.damaged:
            self._ranks.on_first(self._remove_staging)
            restorer.refuse_a_fresh_start(self.directory)
        if restorer.damaged:
            self._ranks.on_first(lambda: self._set_aside(restorer))
        self._begin(restored)
        return self._step

    def step_done(self, step: int) -> None:
        """Reports that `step` steps are done, and takes a snapshot if it is time.

        At a planned stop it does not return: the worker is signalled, or exits with status 75.
        """
        unwinding.check()
        step = operator.index(step)  # numpy's and torch's integers would not go into JSON
        if self._closed:
            raise CheckpointError("this Checkpointer is closed")
        if self._start is None:
            if any(self._take_over()):
                raise CheckpointError(f"{self.directory} has checkpoints: call restore() first")
            self._begin(None)
        if step <= self._step:
            raise ValueError(
                f"step_done({step}) after step {self._step}: pass the steps done so far"
            )
        every, last, self._step = self._checkpoint_every, self._step, step
        if self._link:
            self._link.offer(wire.Stepped(step, self._stalled_s))
        began = time.monotonic()
        self._saver.step_done(step, is_due=bool(every and step // every > last // every))
        self._stalled_s += time.monotonic() - began

    def _take_over(self, from_memory: bool = True) -> tuple[list[dict[str, Any]], list[int] | None]:
        """Returns the whole snapshots, and the steps on disk: None if the disk does not answer."""
        if self._fence:
            self._fence.close()
        self._start, self._fence = None, (fence := Fence(self.directory, *self._origin))
        fence.on_up = self._describe

        def survey() -> tuple[str, list[dict[str, Any]], list[int] | None]:
            snapshots = self._desk.find() if self._desk and from_memory else []
            fence.put_up(_STORAGE_S if snapshots else _PHASE_S, is_needed=not snapshots)
            return fence.staging.name, snapshots, fence.steps

        name, snapshots, steps = self._ranks.on_first(survey)
        fence.staging = self.directory / name
        return snapshots, steps

    def _set_aside(self, restorer: Restorer) -> None:
        assert self._fence is not None and self._fence.steps is not None
        restorer.set_aside(self._fence.staging)
        self._fence.steps = [step for step in self._fence.steps if step not in restorer.damaged]

    def _begin(self, restored: Restored | None) -> None:
        assert self._fence is not None
        self._start = self._step = restored.step if restored else 0
        self._saver.begin(self._step, self._fence)
        if self._ranks.rank == 0:
            self._describe()
        if self._link:
            self._link.tell(wire.Resumed(self._step, restored.tier if restored else None))

    def _describe(self) -> None:
        """Also from the fence's thread."""
        with self._describing:
            if self._desk and self._fence:
                steps = self._fence.steps
                staging = None if steps is None else str(self._fence.staging)
                disk_step = max(steps or (), default=None)
                self._desk.tell(messages.Describe(staging, self._period_s, self._start, disk_step))

    @phase("saving the last step", _PHASE_S)
    def _save_last_step(self) -> None:
        if self._closed or self._start is None:
            return
        unwinding.check()
        errors = self._ranks.gather(self._saver.finish(self._step))
        # Under an agent, a save that has failed is tried once more before the job ends.
        is_over = not any(errors) if self._desk else self._ranks.can_talk or self._ranks.size == 1
        if self._ranks.rank == 0 and is_over:
            self._remove_staging()
        if any(errors):
            raise CheckpointError(f"step {self._step} was not saved: {next(filter(None, errors))}")

    def _remove_staging(self) -> None:
        if self._fence:
            shutil.rmtree(self._fence.staging, ignore_errors=True)

    def _release(self) -> None:
        if self._closed:
            return
        self._closed = True
        unwinding.still_open.discard(self._release)
        if self._fence:
            self._fence.close()
        self._copier.close()
        self._saver.close()
        self._ranks.close()
        if self._link:
            self._link.connection.close()


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}")
