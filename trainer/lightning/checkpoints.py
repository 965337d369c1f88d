"""Lightning's own checkpoints: which one a `fit` call loads, and where it saves the next ones."""

from __future__ import annotations

import contextlib
import logging
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from elasticd.agent.external_checkpoints.file_formats import read_pickled_values
from elasticd.agent.runtime.ipc.profile import ResumePoint
from elasticd.trainer.lightning import calls, lightning_private, support

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

log = logging.getLogger("elasticd")

_STATE_FILES = ("meta.pt", "*/*model_states.pt")  # in a directory of FSDP and one of DeepSpeed


class _Choice(NamedTuple):
    """What rank 0 has found out about the checkpoint that the agent chose."""

    path: str | None = None  # if this call has saved it
    step: int | None = None
    is_private: bool = False  # it belongs to this user, and is not writable by all
    refusal: str = ""  # why the call must not start from step 0


class OwnCheckpoints:
    """Gives one `fit` call the checkpoint that the agent chose, unless a snapshot replaces it.

    Create it before the `setup` hook of any ModelCheckpoint, which chooses a directory.
    """

    def __init__(self, trainer: Trainer, hyperparameters: dict[str, object]) -> None:
        self._trainer = trainer
        self.call = calls.FitCall(hyperparameters, trainer.is_global_zero)
        savers = support.callbacks_of(trainer, "ModelCheckpoint")
        self._savers_without_directory = [saver for saver in savers if saver.dirpath is None]
        self._savers = savers
        self._path: str | None = None  # the agent's choice, if it belongs to this call
        self._skipped_step: int | None = None
        self._has_loaded = False
        self._is_resuming_run = False
        self._repeated_step = lightning_private.Interceptor()

    @property
    def versions_root(self) -> str:
        """The directory in which each start makes a `version_N` for its checkpoints, if any."""
        logger = self._trainer.logger
        if (
            logger is None
            or self._trainer.checkpoint_callback not in self._savers_without_directory
        ):
            return ""
        root = logger.save_dir or self._trainer.default_root_dir
        return _local_path(os.path.join(root, str(logger.name)))

    @property
    def directory(self) -> str:
        return _local_path(getattr(self._trainer.checkpoint_callback, "dirpath", None))

    @property
    def step(self) -> int:
        """The step from which Lightning would continue by itself."""
        return self._trainer.global_step if self._skipped_step is None else self._skipped_step

    @property
    def oldest_snapshot_step(self) -> int:
        """Prefers a snapshot of the step before a checkpoint's, because only that resume is exact.

        Lightning saves a step before it validates, so a fault often falls between the two.
        """
        return self.step - max(1, len(self._trainer.optimizers))

    def load(
        self,
        snapshot_step: Callable[[], int | None],
        load: Callable[..., None],
        path: Any = None,
        **options: Any,
    ) -> None:
        """Replaces Lightning's call that loads the script's `ckpt_path`."""
        if self._has_loaded:  # the learning rate finder loads a checkpoint of its own
            load(path, **options)
            return
        self._has_loaded = True
        choice: _Choice = self._trainer.strategy.broadcast(self._read_agents_choice())
        self._path, step = choice.path, choice.step
        if choice.refusal and not path:
            raise RuntimeError(choice.refusal)
        # By default, `torch.load` refuses hyperparameters of most classes, such as Hydra's.
        if choice.is_private and not path and options.get("weights_only", False) is None:
            options["weights_only"] = False
        path = self._path or path
        self._is_resuming_run = bool(self._path)
        # A snapshot leaves out frozen weights, which may be in the checkpoint alone.
        has_frozen = not all(p.requires_grad for p in self._trainer.lightning_module.parameters())
        can_skip = not has_frozen and (not path or step is not None)
        newest = snapshot_step() if can_skip else None
        if newest is not None and newest >= (step or self._trainer.global_step):
            lightning_private.skip_sanity_check(self._trainer)
            self._skipped_step, path = step, None
        load(path, **options)
        self._is_resuming_run = True  # any later load is that of a snapshot

    def keep_directories(self, checkpoint: dict[str, Any]) -> None:
        """Keeps saving into the run's first `version_N`, although the logger has made a new one.

        A ModelCheckpoint whose directory has changed would forget its best checkpoints.
        """
        for saver in self._savers_without_directory if self._is_resuming_run else ():
            saved = checkpoint.get("callbacks", {}).get(saver.state_key, {})
            saver.dirpath = saved.get("dirpath", saver.dirpath)

    def continue_from_snapshot(self) -> None:
        """Lets the ModelCheckpoints treat the agent's choice as an undisturbed run would."""
        if not self._path:
            return
        lightning_private.unprotect_resumed_checkpoint(self._trainer)
        for saver in self._savers:
            known = (saver.best_model_path, saver.last_model_path, *saver.best_k_models)
            if not any(map(self._is_agents_choice, known)):  # it is newer than the snapshot
                self._repeated_step.wrap(saver, "file_exists", self._exists_and_must_be_kept)

    def end_repeated_step(self) -> None:
        self._repeated_step.close()

    def _exists_and_must_be_kept(self, exists: Callable[..., bool], path: str, *args: Any) -> bool:
        return exists(path, *args) and not self._is_agents_choice(path)

    def _is_agents_choice(self, path: str) -> bool:
        return bool(path) and os.path.realpath(path) == os.path.realpath(self._path or "")

    def _read_agents_choice(self) -> _Choice:
        point = ResumePoint.from_environment()
        directories = [self.versions_root or self.directory or self._trainer.default_root_dir]
        directories += filter(None, (_local_path(saver.dirpath) for saver in self._savers))
        is_inside = any(point.checkpoint_for(each, is_first_call=True) for each in directories)
        path = point.checkpoint
        if not (path and is_inside and self._trainer.is_global_zero):
            return _Choice()
        files = (file for pattern in _STATE_FILES for file in Path(path).glob(pattern))
        file = min(files, default=Path(path))
        values = read_pickled_values(file, ("global_step", calls.CALL_KEY))
        if self.call.has_saved(values.get(calls.CALL_KEY)):
            step = values.get("global_step")
            return _Choice(path, step if isinstance(step, int) else None, _is_private(file))
        if self.call.has_moved:
            return _Choice(
                refusal=f"this call of fit() would start from step 0 beside {path}, although a "
                "call in another place of the script has not finished. To resume, move the call "
                "back, or pass its checkpoint as ckpt_path. Otherwise use another directory"
            )
        log.warning("this call of fit() does not load %s, which another call has saved", path)
        return _Choice()


def save_on_request(trainer: Trainer) -> None:
    """Saves `last-elasticd-STEP.ckpt`, and deletes those of earlier steps."""
    directory = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    trainer.save_checkpoint(os.path.join(directory, f"last-elasticd-{trainer.global_step}.ckpt"))
    if trainer.is_global_zero:
        for path in Path(directory).glob("last-elasticd-*.ckpt"):
            step = path.stem.removeprefix("last-elasticd-")
            if step.isdecimal() and int(step) < trainer.global_step:
                trainer.strategy.remove_checkpoint(path)


def _is_private(file: Path) -> bool:
    with contextlib.suppress(OSError):
        status = file.stat()
        return status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH
    return False


def _local_path(path: object) -> str:
    return os.path.abspath(str(path)) if path and "://" not in str(path) else ""
