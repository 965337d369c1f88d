"""Decides which set-ups of Lightning's Trainer a snapshot can capture exactly."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elasticd.agent.runtime import torch_private
from elasticd.trainer.lightning import lightning_private

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_OWN_PACKAGES = ("lightning", "pytorch_lightning", "elasticd")
_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
_STRATEGY_STATE_METHODS = (
    "lightning_module_state_dict",
    "optimizer_state",
    "load_model_state_dict",
    "load_optimizer_state_dict",
)
_TUNERS = ("LearningRateFinder", "BatchSizeFinder")
_RESTRUCTURING_CALLBACKS = ("BaseFinetuning", "ModelPruning")
_MAX_HOOK_OUTPUT_BYTES = 16 << 10  # more than a hook prints, and less than a model's file


def is_instance(value: object, *class_names: str) -> bool:
    """Compares class names, because each of Lightning's two packages has its own classes."""
    return any(base.__name__ in class_names for base in type(value).__mro__)


def is_tuning(trainer: Trainer) -> bool:
    """Returns whether the call is one of the Tuner's, which ends before it trains."""
    return any(map(lightning_private.ends_the_call, callbacks_of(trainer, *_TUNERS)))


def callbacks_of(trainer: Trainer, *class_names: str) -> list[Any]:
    callbacks = vars(trainer)["callbacks"]
    return [each for each in callbacks if not class_names or is_instance(each, *class_names)]


def has_script_hook(trainer: Trainer, name: str) -> bool:
    """Returns whether the module or a callback has a hook of that name that is not Lightning's."""
    owners = [trainer.lightning_module, *callbacks_of(trainer)]
    return any(_is_from_script(owner, name) for owner in owners)


def unsupported_reason(trainer: Trainer) -> str | None:
    """Returns why this Trainer gets no snapshots. The answer is the same on all ranks."""
    strategy = trainer.strategy
    name = type(strategy).__name__
    if missing := lightning_private.missing_name(trainer):
        return f"this version of Lightning has no {missing}"
    if lightning_private.starts_own_processes(trainer):
        return "the strategy starts processes of its own: use strategy='ddp'"
    if trainer.world_size != int(os.environ.get("WORLD_SIZE", "1")):
        return f"Lightning runs {trainer.world_size} ranks, which elasticd has not started"
    if is_instance(strategy, "FSDPStrategy"):
        return f"{name} uses FSDP1: use ModelParallelStrategy, which uses FSDP2"
    if not is_instance(strategy, *_STRATEGIES) or is_instance(strategy, "XLAStrategy"):
        return f"the strategy {name} is not supported"
    if any(_is_from_script(strategy, method) for method in _STRATEGY_STATE_METHODS):
        return f"the strategy {name} has its own way to save the model or the optimizer"
    for callback in callbacks_of(trainer, *_TUNERS):
        return f"the callback {type(callback).__name__} trains and resets the model by itself"
    for callback in callbacks_of(trainer, *_RESTRUCTURING_CALLBACKS):
        return f"the callback {type(callback).__name__} changes the parameters during training"
    return None


def find_side_effect(run_save_hooks: Callable[[], object]) -> str | None:
    """Runs the script's hooks for a checkpoint, and says why they must not run at each snapshot.

    All ranks must call it, because a hook may run a collective.
    """
    operations, written = torch_private.operation_counts(), _written_bytes()
    run_save_hooks()
    if torch_private.operation_counts() != operations:
        return "an on_save_checkpoint or state_dict hook runs a collective"
    if _written_bytes() - written > _MAX_HOOK_OUTPUT_BYTES:
        return "an on_save_checkpoint or state_dict hook writes files"
    return None


def _is_from_script(owner: object, method: str) -> bool:
    module = getattr(getattr(owner, method, None), "__module__", None) or ""
    return module.partition(".")[0] not in _OWN_PACKAGES


def _written_bytes() -> int:
    with contextlib.suppress(OSError):  # a sandbox may not have the file
        lines = Path("/proc/thread-self/io").read_text().splitlines()
        return int(dict(line.split(": ") for line in lines)["wchar"])
    return 0
