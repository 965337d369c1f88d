"""A callback for Lightning: `Trainer(callbacks=[ElasticCallback()])`.

Lightning is published as two packages with separate classes, and each one's Trainer accepts only
its own `Callback`. The callback derives from those that the script uses, because importing the
other would slow every start.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elasticd.agent.runtime.ipc import framing
from elasticd.trainer.client.phases import phase
from elasticd.trainer.client.progress import Progress

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _imported_callback_classes() -> list[type]:
    return [importlib.import_module(name).Callback for name in _PACKAGES if name in sys.modules]


if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer
elif imported := _imported_callback_classes():
    Callback = imported[0]
elif importlib.util.find_spec("pytorch_lightning") and not importlib.util.find_spec("lightning"):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class ElasticCallback(Callback):
    """Reports Lightning's steps, validations and saves to elasticd.

    At a planned stop or `elasticctl checkpoint`, the callback saves `last-elasticd-STEP.ckpt`
    beside the other checkpoints, where `ckpt_path="last"` also finds it. Under an agent, the
    callback removes Lightning's handlers for SIGTERM and SIGUSR1. It works with the Trainers of
    both `lightning.pytorch` and `pytorch_lightning`.

    ```python
    trainer = Trainer(..., callbacks=[ElasticCallback()])
    ```

    Arguments:

    - `validation_timeout`: the seconds that a validation may take before it counts as a hang.
      By default, there is no deadline.
    """

    def __init__(self, validation_timeout: float | None = None) -> None:
        for base in _imported_callback_classes():  # the script may import Lightning after this file
            if not issubclass(ElasticCallback, base):
                ElasticCallback.__bases__ += (base,)
        self._validation_timeout = validation_timeout
        self._progress: Progress | None = None
        self._step = 0
        self._is_saving = False
        self._validating = contextlib.ExitStack()
        self._saving = contextlib.ExitStack()

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if framing.AGENT_ADDRESS_VARIABLE in os.environ and is_main:
            # Lightning's handlers run collectives and requeue the job. The agent does the stopping.
            for number in (signal.SIGTERM, signal.SIGUSR1):
                signal.signal(number, signal.SIG_DFL)
        self.teardown()  # Lightning skips this hook if an earlier `fit()` raised
        self._step = trainer.global_step
        self._progress = Progress(self._step)

    def on_train_batch_start(self, *_: Any) -> None:
        self._end_save()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # The step does not advance for a batch that only accumulates gradients.
        if self._progress and trainer.global_step > self._step:
            self._step = trainer.global_step
            if self._progress.step_done(self._step):
                self._save(trainer)

    def on_save_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        """Begins the saving phase. Lightning has no hook for its end, so the next hook ends it."""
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
        checkpoint_dir = getattr(trainer.checkpoint_callback, "dirpath", None)
        directory = checkpoint_dir or trainer.default_root_dir
        name = f"last-elasticd-{self._step}.ckpt"
        self.on_save_checkpoint(trainer)
        trainer.save_checkpoint(os.path.join(directory, name))
        if trainer.is_global_zero:
            for path in Path(directory).glob("last-elasticd-*.ckpt"):
                if path.name != name:
                    trainer.strategy.remove_checkpoint(path)
        self._end_save()

    def _end_save(self) -> None:
        self._is_saving = False
        self._saving.close()
