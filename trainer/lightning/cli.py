"""Keeps LightningCLI from failing a restart because the first start has written `config.yaml`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import fsspec.core

from elasticd.agent.runtime.ipc.profile import ResumePoint
from elasticd.trainer.lightning.calls import run_directory


def keep_saved_config() -> None:
    """Patches the class, because its `setup` hook precedes that of a callback from a plug-in."""
    for name in ("lightning.pytorch.cli", "pytorch_lightning.cli"):
        kind = getattr(sys.modules.get(name), "SaveConfigCallback", None)
        if kind and not hasattr(kind.setup, "__wrapped__"):
            kind.setup = _unless_saved(kind.setup)


def _unless_saved(setup: Callable[..., None]) -> Callable[..., None]:
    """Leaves the file of this run as it is. Lightning still refuses the file of another run."""

    @functools.wraps(setup)
    def wrapper(callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        marker = run_directory() / "has-saved-cli-config"
        if callback.save_to_log_dir and not callback.overwrite:
            is_resuming = os.path.exists(marker) or bool(ResumePoint.from_environment().checkpoint)
            # Reading `log_dir` is a collective.
            storage, path = fsspec.core.url_to_fs(f"{trainer.log_dir}/{callback.config_filename}")
            is_saved = trainer.is_global_zero and is_resuming and storage.isfile(path)
            if trainer.strategy.broadcast(is_saved):
                callback.save_to_log_dir = False
        setup(callback, trainer, *args, **kwargs)
        if trainer.is_global_zero:
            with contextlib.suppress(OSError):
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()

    return wrapper
