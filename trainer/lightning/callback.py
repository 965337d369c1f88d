"""The callback that `--profile lightning` adds to each Trainer, and that a script may add itself.

Lightning is published as two packages with separate classes, and each one's Trainer accepts only
its own `Callback`. The callback derives from those that the script uses, because importing the
other would slow every start.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import signal
import sys
import threading
from typing import TYPE_CHECKING, Any

from elasticd.agent.runtime.ipc import framing
from elasticd.agent.runtime.ipc.profile import ProfileSettings
from elasticd.trainer.checkpoint.state import optimizers
from elasticd.trainer.client.phases import phase
from elasticd.trainer.frameworks.session import TrainerSession
from elasticd.trainer.lightning import checkpoints, cli, lightning_private, support
from elasticd.trainer.lightning.snapshots import FitSnapshots

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_IDENTITY_SETTINGS = ("max_steps", "max_epochs", "min_steps", "min_epochs", "precision")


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
    """Reports Lightning's steps, validations and saves to elasticd, and takes snapshots.

    `--profile lightning` adds the callback by itself. Add it to pass an argument; the Trainer then
    has only yours. Without the profile, the callback takes no snapshots. It works with the Trainers
    of both `lightning.pytorch` and `pytorch_lightning`.

    At a planned stop or `elasticctl checkpoint`, the callback saves `last-elasticd-STEP.ckpt`
    beside the other checkpoints, where `ckpt_path="last"` also finds it. Under an agent, the
    callback removes Lightning's handlers for SIGTERM and SIGUSR1.

    ```python
    trainer = Trainer(..., callbacks=[ElasticCallback(validation_timeout=600)])
    ```

    Arguments:

    - `validation_timeout`: the seconds that a validation may take before it counts as a hang.
      By default, there is no deadline.
    """

    def __init__(self, validation_timeout: float | None = None) -> None:
        for base in _imported_callback_classes():  # the script may import Lightning after this file
            if not issubclass(ElasticCallback, base):
                ElasticCallback.__bases__ += (base,)
        self.is_from_profile = False
        self._validation_timeout = validation_timeout
        self._session: TrainerSession | None = None
        self._checkpoints: checkpoints.OwnCheckpoints | None = None
        self._snapshots: FitSnapshots | None = None
        self._no_snapshots_reason = ""
        self._step: int | None = None  # None until training has begun
        self._is_saving = False
        self._interceptor = lightning_private.Interceptor()
        self._validating = contextlib.ExitStack()
        self._saving = contextlib.ExitStack()

    def setup(self, trainer: Trainer, *_: Any, stage: str = "fit", **__: Any) -> None:
        if not self._keep_if_preferred(trainer) or stage != "fit" or support.is_tuning(trainer):
            return
        self._close(has_finished=False)
        self._session = session = TrainerSession(_identity(trainer), world_size=trainer.world_size)
        profile = ProfileSettings.from_environment()
        self._no_snapshots_reason = "the job does not run under --profile lightning"
        if profile is None or profile.name != "lightning":
            return
        self._checkpoints = own = checkpoints.OwnCheckpoints(trainer, _hyperparameters(trainer))
        session.versions_root = own.versions_root
        self._no_snapshots_reason = support.unsupported_reason(trainer) or ""
        if session.takes_snapshots and not self._no_snapshots_reason:
            self._snapshots = FitSnapshots(trainer, session, own, self._interceptor, self._end_save)
        if not lightning_private.missing_name(trainer, (lightning_private.LOAD_CHECKPOINT,)):
            snapshot_step = session.snapshot_step if self._snapshots else lambda: None
            load = functools.partial(own.load, snapshot_step)
            self._interceptor.wrap(trainer, lightning_private.LOAD_CHECKPOINT, load)

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        # A restore reports changed hyperparameters, and must not take a checkpoint's for those.
        for optimizer in trainer.optimizers if self._snapshots else ():
            optimizers.initial_hyperparameters(optimizer)

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._checkpoints:
            self._checkpoints.keep_directories(checkpoint)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if framing.AGENT_ADDRESS_VARIABLE in os.environ and is_main:
            # Lightning's handlers run collectives and requeue the job. The agent does the stopping.
            for number in (signal.SIGTERM, signal.SIGUSR1):
                signal.signal(number, signal.SIG_DFL)
        if self._session is None:
            return
        self._step = trainer.global_step
        if self._snapshots is None:
            self._session.directory = self._checkpoints.directory if self._checkpoints else ""
            self._session.start_without_snapshots(self._step, self._no_snapshots_reason)

    def on_train_batch_start(self, *_: Any) -> None:
        self._end_save()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # The step does not advance for a batch that only accumulates gradients.
        if self._session is None or self._step is None or trainer.global_step <= self._step:
            return
        self._step = trainer.global_step
        if self._snapshots:
            self._snapshots.pending_step = self._step
        if self._session.step_done(self._step):
            self._begin_save(trainer)
            checkpoints.save_on_request(trainer)
            self._end_save()

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Begins the saving phase. Lightning has no hook for its end, so the next hook ends it."""
        if self._snapshots and self._snapshots.state.is_dumping:
            return
        if self._checkpoints:
            self._checkpoints.call.record_save(checkpoint)
        self._begin_save(trainer)

    def on_validation_start(self, *_: Any) -> None:
        self._end_save()
        self._validating.enter_context(phase("validation", self._validation_timeout))

    def on_validation_end(self, *_: Any) -> None:
        self._validating.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        """Lightning calls this hook in place of `teardown`. An open save may be incomplete."""
        self._saving.__exit__(type(exception), exception, exception.__traceback__)
        self._close(has_finished=False)

    def teardown(self, *_: Any, stage: str = "fit", **__: Any) -> None:
        if stage == "fit":
            if self._checkpoints:
                self._checkpoints.call.record_finish()
            self._close(has_finished=True)

    def _keep_if_preferred(self, trainer: Trainer) -> bool:
        """Removes this callback from a Trainer that has another. The script's own is preferred."""
        callbacks = support.callbacks_of(trainer)
        ours = [each for each in callbacks if isinstance(each, ElasticCallback)]
        if self is min(ours, key=lambda each: each.is_from_profile, default=self):
            return True
        vars(trainer)["callbacks"] = [each for each in callbacks if each is not self]
        return False

    def _begin_save(self, trainer: Trainer) -> None:
        if self._session and self._step is not None and not self._is_saving:
            self._is_saving = True
            self._saving.enter_context(self._session.saving(trainer.global_step))

    def _end_save(self) -> None:
        self._is_saving = False
        self._saving.close()

    def _close(self, has_finished: bool) -> None:
        self._validating.close()
        self._end_save()
        self._interceptor.close()
        if self._session:
            self._session.close(has_finished)
        self._session = self._checkpoints = self._snapshots = self._step = None


def create_for_profile() -> ElasticCallback:
    cli.keep_saved_config()
    callback = ElasticCallback()
    callback.is_from_profile = True
    return callback


def _identity(trainer: Trainer) -> dict[str, object]:
    settings = {name: getattr(trainer, name) for name in _IDENTITY_SETTINGS}
    return {**settings, "strategy": type(trainer.strategy).__name__, **_hyperparameters(trainer)}


def _hyperparameters(trainer: Trainer) -> dict[str, object]:
    """Leaves out strings, because a name may hold the time of the start."""
    by_class: dict[str, object] = {}
    for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None)):
        values = dict(getattr(owner, "hparams", {})).items()
        numbers = {str(name): value for name, value in values if type(value) in (int, float, bool)}
        by_class[type(owner).__qualname__] = numbers
    return by_class
