"""`ElasticLoop`: gives an Accelerate loop its epochs and batches, and snapshots between them."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object

from elasticd.agent.runtime.ipc.profile import ProfileSettings
from elasticd.trainer.accelerate import folders, state
from elasticd.trainer.accelerate.accelerate_private import prepared_objects
from elasticd.trainer.accelerate.position import TrainingPosition
from elasticd.trainer.accelerate.steps import StepCounter
from elasticd.trainer.checkpoint.state.state_dict import get_rng_states, set_rng_states
from elasticd.trainer.checkpoint.state.wrappers import Interchangeable
from elasticd.trainer.frameworks.session import TrainerSession

log = logging.getLogger("elasticd")


class ElasticLoop:
    """Resumes an Accelerate loop from its newest state, which is a snapshot or a saved folder.

    Create it on every rank, after `prepare` and `register_for_checkpointing`. Snapshots need
    `elasticd run --profile accelerate`. Under any launcher, the folders of `save_state` also get
    the position in the data, so that a resume from one is exact.

    ```python
    loop = ElasticLoop(accelerator, loader, args.resume_from_checkpoint)
    for epoch in loop.epochs(args.epochs):
        for batch in loop.batches():
            with accelerator.accumulate(model):
                train_on(batch)
    ```

    Arguments:

    - `accelerator`: the script's `Accelerator`.
    - `loader`: the prepared loader of the training data.
    - `resume_from`: a folder of `save_state`. It is loaded unless a snapshot is at least as new.
    - `resume_step`: that folder's number of optimizer steps. It is needed only if the folder was
      saved without this class, and is not named `step_N` or `epoch_N`.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        loader: Any,
        resume_from: str | os.PathLike[str] | None = None,
        resume_step: int | None = None,
    ) -> None:
        if not hasattr(loader, "end_of_dataloader"):
            raise TypeError(
                f"ElasticLoop was given a {type(loader).__name__} that is not prepared: pass the "
                "loader that accelerator.prepare returns"
            )
        self._accelerator = accelerator
        self._loader = loader
        self._writer = folders.PositionWriter(accelerator)
        accelerator.register_save_state_pre_hook(self._add_position)
        self._prepared = prepared = state.with_ddp_wrappers(prepared_objects(accelerator))
        self._steps = StepCounter(accelerator, state.torch_optimizers(accelerator, prepared))
        self._position = TrainingPosition(accelerator, loader, prepared.models)
        self._reported_step = 0
        self._last_save: tuple[int, Path] | None = None  # the step and the folder
        self._rng_at_resume: dict[str, Any] | None = None
        self._profile = ProfileSettings.from_environment()
        self._session = None
        if self._profile:
            identity = state.describe_training(accelerator, prepared)
            self._session = TrainerSession(identity, world_size=accelerator.num_processes)
        elif "ELASTICD_GENERATION" in os.environ and accelerator.is_main_process:
            log.warning("ElasticLoop takes no snapshots: pass elasticd --profile accelerate")
        self._restore(Path(resume_from).expanduser() if resume_from else None, resume_step)

    @property
    def step(self) -> int:
        """The number of optimizer steps done, including one that the current batch has made."""
        return self._steps.step

    @property
    def batches_done(self) -> int:
        """The number of batches of the current epoch that the loop has been given."""
        return self._position.batches_done

    def epochs(self, count: int) -> Iterator[int]:
        """Yields the epochs that remain out of `count`, and then closes the loop."""
        position, has_finished = self._position, False
        try:
            while (epoch := position.epoch) < count:
                yield epoch
                position.epoch = max(position.epoch, epoch + 1)
                # A script that resumed after its last epoch would lack that epoch's variables.
                self._finish_step(takes_snapshot=position.epoch < count)
            has_finished = True
        finally:
            self.close(has_finished)

    def batches(self) -> Iterator[Any]:
        """Yields the batches that remain of the current epoch.

        A step is snapshotted when the next batch is asked for, so after its logging and saving.
        An epoch's last step waits for the code that follows the batches, such as an evaluation.
        """
        position = self._position
        self._finish_step()
        position.begin_batches()
        if self._rng_at_resume:  # the code before this call has run once more than in the saved run
            set_rng_states(self._rng_at_resume)
            self._rng_at_resume = None
        try:
            for batch in self._loader:
                self._steps.begin_batch()
                yield batch
                self._steps.end_batch()
                self._writer.check_other_ranks(self.step)
                if not self._loader.end_of_dataloader:
                    self._finish_step()
        finally:  # also after `break`
            self._steps.end_batch()
            position.epoch, position.is_in_epoch = position.epoch + 1, False

    def close(self, has_finished: bool = True) -> None:
        """Takes no more snapshots. `epochs` calls it. Later folders still get the position."""
        if self._session:
            self._session.close(has_finished)
        self._session = None
        self._steps.close()
        self._position.close()

    def _restore(self, folder: Path | None, given_step: int | None) -> None:
        accelerator, session = self._accelerator, self._session
        found = folder and folders.read_position(accelerator, folder, self._loader, given_step)
        step = found.step if found else 0
        reason = self._find_reason_against_snapshots()
        # A snapshot of an adapter needs the frozen weights, which may come from the folder.
        may_skip_folder = not (reason or any(map(state.has_adapter, self._prepared.models)))
        snapshot_step = session.snapshot_step() if session and may_skip_folder else None
        if found and (snapshot_step is None or snapshot_step < step):
            accelerator.load_state(str(folder))
            self._position.go_to(found)
        if session and reason:
            session.start_without_snapshots(step, reason)
        elif session:
            objects = state.training_objects(accelerator, self._prepared)
            step = session.start(step, objects | {"loop": Interchangeable(self._position)}) or step
        self._steps.done = self._reported_step = step
        if found or step:
            folders.continue_numbering(accelerator)
            self._position.finish_restore()
            self._rng_at_resume = get_rng_states() if self._position.is_in_epoch else None

    def _find_reason_against_snapshots(self) -> str | None:
        """Returns the same on all ranks, even if the script adds a hook on only one of them."""
        if self._profile is None:
            return None
        directory = Path(self._profile.snapshot_dir)
        reason = state.reason_against_snapshots(
            self._accelerator, self._prepared, self._loader, directory
        )
        return next(filter(None, gather_object([reason])), None)

    def _finish_step(self, takes_snapshot: bool = True) -> None:
        """Reports a new step, saves a folder if the agent asks for one, and offers a snapshot."""
        session, step = self._session, self.step
        if not (session and self._profile) or step == self._reported_step:
            return
        self._reported_step = step
        if list(map(len, prepared_objects(self._accelerator))) != list(map(len, self._prepared)):
            session.stop_snapshots(
                "the script has prepared or registered more since it created ElasticLoop: create "
                "that last"
            )
        must_save = session.step_done(step)
        is_mid_step = not self._accelerator.sync_gradients or self._steps.has_pending_gradients()
        if (takes_snapshot or must_save) and not is_mid_step:
            session.state_ready(step)
        if must_save:
            with session.saving(step):
                self._save_unless_saved(step, Path(self._profile.checkpoint_dir, f"step_{step}"))

    def _save_unless_saved(self, step: int, folder: Path) -> None:
        """Never writes over a complete folder. With automatic naming, `folder` is ignored."""
        saved_step, saved_folder = self._last_save or (None, None)
        is_automatic = state.automatic_directory(self._accelerator) is not None
        if saved_step != step or not (is_automatic or saved_folder == folder.resolve()):
            self._accelerator.save_state(str(folder))

    def _add_position(self, models: object, weights: object, folder: str) -> None:
        self._last_save = self.step, Path(folder).resolve()
        self._writer.write(Path(folder), self.step, self._position.state_dict())
