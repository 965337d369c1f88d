"""A callback for Lightning: `Trainer(callbacks=[ElasticCallback()])`."""

import contextlib
import os
import signal
import threading
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from elasticd.agent.runtime.ipc import framing
from elasticd.trainer.client.phases import phase
from elasticd.trainer.client.progress import Progress


class ElasticCallback(Callback):
    """Reports steps, validation and saves. At a planned stop it saves `last-elasticd-STEP.ckpt`
    beside the other checkpoints, where `ckpt_path="last"` finds it too."""

    def __init__(self, validation_timeout: float | None = 3600) -> None:
        self._validation_timeout = validation_timeout
        self._progress: Progress | None = None
        self._step = 0
        self._is_saving = False
        self._validating, self._saving = contextlib.ExitStack(), contextlib.ExitStack()

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if framing.AGENT_ADDRESS_VARIABLE in os.environ and is_main:
            # Lightning's handlers start collectives and requeue the job, which is the agent's part.
            for number in (signal.SIGTERM, signal.SIGUSR1):
                signal.signal(number, signal.SIG_DFL)
        self.teardown()  # after an exception, Lightning has not called it
        self._step = trainer.global_step
        self._progress = Progress(self._step)

    def on_train_batch_start(self, *_: Any) -> None:
        self._end_save()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._progress and trainer.global_step > self._step:  # not while accumulating
            self._step = trainer.global_step
            if self._progress.step_done(self._step):
                self._save(trainer)

    def on_save_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        """Lightning has no hook for the end of a save, so it lasts until whatever comes next."""
        if self._progress and not self._is_saving:
            self._is_saving = True
            self._saving.enter_context(self._progress.saving(trainer.global_step))

    def on_validation_start(self, *_: Any) -> None:
        self._end_save()
        self._validating.enter_context(phase("validation", self._validation_timeout))

    def on_validation_end(self, *_: Any) -> None:
        self._validating.close()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._validating.close()
        self._end_save()
        if self._progress:
            self._progress.close()
        self._progress = None

    def _save(self, trainer: Trainer) -> None:
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        name = f"last-elasticd-{self._step}.ckpt"
        self.on_save_checkpoint(trainer)
        trainer.save_checkpoint(os.path.join(folder, name))
        for older in Path(folder).glob("last-elasticd-*.ckpt") if trainer.is_global_zero else ():
            if older.name != name:
                trainer.strategy.remove_checkpoint(older)
        self._end_save()

    def _end_save(self) -> None:
        self._is_saving = False
        self._saving.close()
