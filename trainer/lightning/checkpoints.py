"""Lightning's own checkpoints: which one a `fit` call loads, and where it saves the next ones."""

from __future__ import annotations

import functools
import logging
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elasticd.agent.external_checkpoints.file_formats import read_pickled_values
from elasticd.agent.runtime.ipc.profile import ResumePoint
from elasticd.trainer.frameworks.call_site import TrainingCall
from elasticd.trainer.lightning import lightning_private, support

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

log = logging.getLogger("elasticd")

_CALL_KEY = "elasticd_fit_call"  # in a checkpoint, the id of the `fit` call that saved it
_STATE_FILES = ("meta.pt", "*/*model_states.pt")  # in a directory of FSDP and one of DeepSpeed

_call_counts: Counter[str] = Counter()  # of this process's `fit` calls, by their description


class OwnCheckpoints:
    """Gives one `fit` call the checkpoint that the agent chose, unless a snapshot replaces it.

    Create it before the `setup` hook of any ModelCheckpoint, which chooses a directory.
    """

    def __init__(self, trainer: Trainer, hyperparameters: dict[str, object]) -> None:
        self._trainer = trainer
        self._is_first_call = not _call_counts
        self._call_id = _identify_call(hyperparameters)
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
        self._path, step = self._trainer.strategy.broadcast(self._read_agents_choice())
        if self._path:
            # This run wrote the file, and its hyperparameters may be of any class.
            if not path and options.get("weights_only", False) is None:
                options["weights_only"] = False
            path = self._path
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

    def record_call(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_CALL_KEY] = self._call_id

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

    def _read_agents_choice(self) -> tuple[str | None, int | None]:
        """Returns the checkpoint's path and step on rank 0, if this `fit` call has saved it."""
        directory = self.versions_root or self.directory or self._trainer.default_root_dir
        path = ResumePoint.from_environment().checkpoint_for(directory, is_first_call=True)
        if path is None or not self._trainer.is_global_zero:
            return None, None
        files = (file for pattern in _STATE_FILES for file in Path(path).glob(pattern))
        values = read_pickled_values(min(files, default=Path(path)), ("global_step", _CALL_KEY))
        call_id = values.get(_CALL_KEY)  # a checkpoint from before elasticd has none
        if call_id != self._call_id and not (call_id is None and self._is_first_call):
            log.warning("this call of fit() does not load %s, which another call has saved", path)
            return None, None
        step = values.get("global_step")
        return path, step if isinstance(step, int) else None


def save_on_request(trainer: Trainer) -> None:
    """Saves `last-elasticd-STEP.ckpt`, and deletes the earlier checkpoints of that name."""
    directory = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    name = f"last-elasticd-{trainer.global_step}.ckpt"
    trainer.save_checkpoint(os.path.join(directory, name))
    if trainer.is_global_zero:
        for path in Path(directory).glob("last-elasticd-*.ckpt"):
            if path.name != name:
                trainer.strategy.remove_checkpoint(path)


def let_cli_save_config_again() -> None:
    """Keeps LightningCLI from failing a restart because the first start has written `config.yaml`.

    Its callback's `setup` hook runs before that of any callback from an entry point.
    """
    is_restart = int(os.environ.get("ELASTICD_GENERATION", "1")) > 1
    if not (is_restart or ResumePoint.from_environment().checkpoint):
        return

    def overwriting(setup: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(setup)
        def wrapper(callback: Any, *args: Any, **kwargs: Any) -> None:
            callback.overwrite = True
            setup(callback, *args, **kwargs)

        return wrapper

    for name in ("lightning.pytorch.cli", "pytorch_lightning.cli"):
        kind = getattr(sys.modules.get(name), "SaveConfigCallback", None)
        if kind and not hasattr(kind.setup, "__wrapped__"):
            kind.setup = overwriting(kind.setup)


def _identify_call(hyperparameters: dict[str, object]) -> int:
    """Goes by the place in the script, because a restarted script may skip its finished calls."""
    call = TrainingCall.from_stack(hyperparameters)
    description = f"{call.site} {call.identity}" if call.may_repeat else call.site
    _call_counts[description] += 1
    return zlib.crc32(f"{description} {_call_counts[description]}".encode())


def _local_path(path: object) -> str:
    return os.path.abspath(str(path)) if path and "://" not in str(path) else ""
