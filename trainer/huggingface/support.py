"""Decides whether snapshots can capture a Trainer at least as exactly as its own checkpoints."""

from typing import Any

from accelerate.utils import gather_object
from transformers import Trainer, TrainerCallback

from elasticd.trainer import data_position
from elasticd.trainer.frameworks import deepspeed
from elasticd.trainer.huggingface import trainer_private
from elasticd.trainer.huggingface.callback import ElasticCallback
from elasticd.trainer.huggingface.state import changing_reference_model, exports_state


def reason_against_snapshots(trainer: Trainer, trial: object) -> str:
    """Returns why the training call must rely on the Trainer's checkpoints, or an empty string.

    All ranks get the same result, even if the script adds a callback on only one of them.
    """
    if trial is not None or getattr(trainer, "hp_search_backend", None):
        return "the Trainer runs a hyperparameter search"
    reason = (
        trainer_private.reason_against_loop(trainer)
        or _reason_against_arguments(trainer)
        or _reason_against_callbacks(trainer.callback_handler.callbacks)
    )
    return str(next(filter(None, gather_object([reason])), ""))


def reason_against_prepared(trainer: Trainer) -> str:
    """Returns a reason that shows only once the Trainer has prepared its loader and its model."""
    reasons = [data_position.unsupported_reason(trainer.callback_handler.train_dataloader)]
    if trainer.is_deepspeed_enabled:
        engines = (trainer.model_wrapped, changing_reference_model(trainer))
        reasons += [deepspeed.unsupported_reason(one) for one in engines if one is not None]
    return next(filter(None, reasons), "")


def _reason_against_arguments(trainer: Trainer) -> str:
    args = trainer.args
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    optimizer = str(getattr(args.optim, "value", args.optim))
    if args.device.type not in ("cpu", "cuda"):
        return f"the device is {args.device.type}, and snapshots support only CUDA and the CPU"
    if fsdp and getattr(fsdp, "fsdp_version", 1) != 2:
        return "the model uses FSDP1: set the FSDP version to 2"
    if args.auto_find_batch_size:
        return "auto_find_batch_size may begin training again: set a fixed batch size"
    if args.ignore_data_skip:
        return "with ignore_data_skip, the position in the data is left to the script: remove it"
    if "layerwise" in optimizer or "lomo" in optimizer:
        return f"the optimizer {optimizer} keeps its state in the hooks of the backward pass"
    return ""


def _reason_against_callbacks(callbacks: list[Any]) -> str:
    """Finds a callback that may add files to the Trainer's checkpoints and load them again."""
    for callback in callbacks:
        kind = type(callback)
        if exports_state(callback) or isinstance(callback, ElasticCallback):
            continue
        if _has_own_hook(kind, "on_save") and _has_own_hook(kind, "on_train_begin"):
            return (
                f"{kind.__name__} has both on_save and on_train_begin, so it may keep state in the "
                "Trainer's checkpoints: make it an ExportableState"
            )
    return ""


def _has_own_hook(kind: type, name: str) -> bool:
    """Returns whether the hook comes from elsewhere than transformers, whose loggers have both."""
    module = getattr(getattr(kind, name, TrainerCallback), "__module__", "")
    return not module.startswith("transformers.")
