"""Collects what a snapshot of an Accelerate loop holds, and finds why it could not be exact."""

import gc
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DeepSpeedSchedulerWrapper
from torch.nn.parallel import DistributedDataParallel

from elasticd.trainer import data_position
from elasticd.trainer.accelerate import accelerate_private
from elasticd.trainer.accelerate.accelerate_private import PreparedObjects
from elasticd.trainer.checkpoint.state.wrappers import Interchangeable, TrainableOnly
from elasticd.trainer.frameworks import deepspeed


def with_ddp_wrappers(prepared: PreparedObjects) -> PreparedObjects:
    """Returns the objects with each model inside its DDP wrapper, which Accelerate does not keep.

    Without the wrapper, every rank would snapshot its own copy of the weights.
    """
    # `isinstance` would raise for a dead weak proxy.
    wrappers = (o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel))
    by_model = {id(getattr(wrapper, "module", None)): wrapper for wrapper in wrappers}
    return prepared._replace(models=tuple(by_model.get(id(m), m) for m in prepared.models))


def torch_optimizers(accelerator: Accelerator, prepared: PreparedObjects) -> list[Any]:
    """Returns the optimizers without Accelerate's wrapper. Those of DeepSpeed are its engine's."""
    if accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
        return []
    return [_unwrap_optimizer(optimizer) for optimizer in prepared.optimizers]


def training_objects(accelerator: Accelerator, prepared: PreparedObjects) -> dict[str, Any]:
    """Returns the objects that `save_state` would save."""
    is_deepspeed = accelerator.distributed_type is DistributedType.DEEPSPEED
    objects: dict[str, Any] = {}
    for index, model in enumerate(prepared.models):
        value: Any = deepspeed.DeepSpeedState(model) if is_deepspeed else model
        if has_adapter(model):
            value = TrainableOnly(value)
        # Buffers and registered objects may differ by rank. `save_state` keeps those of rank 0.
        objects[f"model_{index}"] = Interchangeable(value)
    for index, optimizer in enumerate(torch_optimizers(accelerator, prepared)):
        objects[f"optimizer_{index}"] = optimizer
    for index, wrapper in enumerate(prepared.schedulers):
        if not isinstance(wrapper, DeepSpeedSchedulerWrapper):
            objects[f"scheduler_{index}"] = wrapper.scheduler
    for index, registered in enumerate(prepared.registered):
        objects[f"registered_{index}"] = Interchangeable(registered)
    if accelerator.scaler is not None:
        objects["scaler"] = accelerator.scaler
    return objects


def has_adapter(model: Any) -> bool:
    """Returns whether this is a PEFT model. `unwrap_model` would change a compiled one."""
    return any(getattr(module, "peft_config", None) for module in model.modules())


def describe_training(accelerator: Accelerator, prepared: PreparedObjects) -> dict[str, object]:
    """Returns the settings with which a snapshot must have been taken to be restored."""
    groups = [group for optimizer in prepared.optimizers for group in optimizer.param_groups]
    return {
        "models": [sum(p.numel() for p in model.parameters()) for model in prepared.models],
        "rates": [float(group.get("initial_lr", group.get("lr")) or 0) for group in groups],
        "accumulation": accelerator.gradient_accumulation_steps,
        "precision": accelerator.mixed_precision,
    }


def reason_against_snapshots(
    accelerator: Accelerator, prepared: PreparedObjects, loader: Any, snapshot_dir: Path
) -> str | None:
    """Returns why a snapshot could hold less than a folder of `save_state`, or None."""
    kind = accelerator.distributed_type
    if name := accelerate_private.find_missing_name(accelerator):
        return f"this release of Accelerate has no Accelerator.{name}: use release 1.16"
    if accelerator.device.type not in ("cpu", "cuda") or kind is DistributedType.MEGATRON_LM:
        return f"snapshots do not support {kind.value} on {accelerator.device.type}"
    if kind is DistributedType.FSDP and not accelerator.is_fsdp2:
        return "the model uses FSDP1: set fsdp_version to 2"
    modules = (str(getattr(hook, "__module__", "")) for hook in prepared.save_hooks)
    if not all(module.startswith("elasticd.") for module in modules):
        return (
            "a hook of save_state may save state that a snapshot would lack: use "
            "register_for_checkpointing instead"
        )
    automatic = automatic_directory(accelerator)
    if automatic and automatic.resolve() in snapshot_dir.resolve().parents:
        return f"Accelerate allows only its own folders in {automatic}: name its parent to elasticd"
    reasons = [data_position.unsupported_reason(loader)]
    if kind is DistributedType.DEEPSPEED:
        reasons += map(deepspeed.unsupported_reason, prepared.models)
    return next(filter(None, reasons), None)


def automatic_directory(accelerator: Accelerator) -> Path | None:
    """Returns where `save_state` puts its folders, if it names them by itself."""
    is_automatic = accelerator.project_configuration.automatic_checkpoint_naming
    return Path(accelerator.project_dir, "checkpoints") if is_automatic else None


def _unwrap_optimizer(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
