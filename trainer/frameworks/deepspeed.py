"""`DeepSpeedState`: a DeepSpeed engine as a value in a Checkpointer's state.

`save_checkpoint` is too slow for a snapshot at every step: it runs barriers, and gathers ZeRO-3's
small parameters again. This module calls the same `state_dict` and `load_state_dict` methods
directly. It never imports DeepSpeed.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from elasticd.trainer.checkpoint.errors import CheckpointError, IncompatibleStateError
from elasticd.trainer.checkpoint.state import tree
from elasticd.trainer.checkpoint.state.modules import ModuleState
from elasticd.trainer.checkpoint.state.state_dict import EngineState
from elasticd.trainer.frameworks import deepspeed_internals as internals
from elasticd.trainer.frameworks.deepspeed_internals import unsupported_reason

__all__ = ["DeepSpeedState", "unsupported_reason"]

_MODULE_PREFIX = "module."
_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")


class DeepSpeedState(EngineState):
    """Saves and restores a DeepSpeed engine. Each rank saves its own ZeRO partitions.

    The state has the weights, the buffers, the optimizer with its master weights and loss scaler,
    the engine's scheduler, and its counters. It has no gradients, so call `step_done` only after an
    optimizer step. With ZeRO, it can be restored only at the world size that saved it.

    ```python
    state = {"engine": DeepSpeedState(engine)}
    ```

    Arguments:

    - `engine`: the first result of `deepspeed.initialize`. It need not have an optimizer.

    Raises `CheckpointError` for an engine that cannot be captured, such as one with NVMe offload.
    """

    def __init__(self, engine: Any) -> None:
        if reason := unsupported_reason(engine):
            raise CheckpointError(
                f"this DeepSpeed engine cannot be captured: {reason}. Use its own "
                "save_checkpoint, with `elasticd run --profile deepspeed`"
            )
        self.model = engine.module
        self._engine = engine
        self._module_state = ModuleState(engine.module)
        # With this attribute, the Checkpointer notices a step that `step_done` has not reported.
        self._basic_optimizer = engine.basic_optimizer
        self._layout = _describe_layout(engine)

    def has_pending_gradients(self) -> bool:
        """Returns whether the engine has accumulated gradients that it has not applied yet."""
        return internals.has_pending_gradients(self._engine)

    def state_dict(self) -> dict[str, Any]:
        engine = self._engine
        scheduler = engine.lr_scheduler
        return {
            **{_MODULE_PREFIX + key: value for key, value in self._local_weights().items()},
            "optimizer": internals.get_optimizer_state(engine),
            "grad_scalers": [scaler.state_dict() for scaler in internals.grad_scalers(engine)],
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "counters": {name: getattr(engine, name) for name in _COUNTERS},
            "accumulation_steps": engine.gradient_accumulation_steps(),
            "layout": self._layout,
        }

    def check_state_dict(self, saved: Any) -> None:
        saved_layout = saved.get("layout", {}) if isinstance(saved, dict) else {}
        for name, value in self._layout.items():
            if saved_layout.get(name) != value:
                raise IncompatibleStateError(
                    f"DeepSpeed's {name} is {value}, but was {saved_layout.get(name)} at the save. "
                    "Run with the earlier value, or use another checkpoint directory"
                )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine = self._engine
        saved = {
            key.removeprefix(_MODULE_PREFIX): value
            for key, value in state.items()
            if key.startswith(_MODULE_PREFIX)
        }
        with torch.no_grad(), internals.released_parameters(engine):
            live = self._module_state.get_state()
            partitions = {k: p for k in live if (p := internals.partition(live[k])) is not None}
            # ZeRO-3's load overwrites each trained partition with its rounded master weights, which
            # would undo a change that the script has made since the optimizer's step.
            trained = {
                k: saved[k].to("cpu", copy=True) for k in partitions if live[k].requires_grad
            }
            internals.set_optimizer_state(engine, state["optimizer"])
            for key, partition in partitions.items():
                partition.copy_(trained.get(key, saved[key]))
            self._module_state.set_state(saved | {key: live[key] for key in partitions}, True)
        scalers = zip(internals.grad_scalers(engine), state["grad_scalers"], strict=True)
        for scaler, scaler_state in scalers:
            scaler.load_state_dict(scaler_state)
        if engine.lr_scheduler is not None:
            engine.lr_scheduler.load_state_dict(state["scheduler"])
        for name in _COUNTERS:
            setattr(engine, name, state["counters"][name])
        # The engine steps its optimizer when `micro_steps` reaches a multiple of this number, which
        # may follow from the world size.
        if (accumulation := engine.gradient_accumulation_steps()) != state["accumulation_steps"]:
            engine.micro_steps = engine.global_steps * accumulation

    def is_replicated(self, path: tree.KeyPath) -> bool:
        if path[0] != "optimizer":
            return int(self._engine.zero_optimization_stage()) < 3
        if internals.is_partitioned(self._engine):
            return False
        # An optimizer of another package may keep a parameter's state on one rank.
        package = type(self._basic_optimizer).__module__
        return package.startswith(("torch.optim.", "deepspeed.ops."))

    def _local_weights(self) -> dict[str, Any]:
        """Returns the module's state dict, with this rank's partitions of ZeRO-3's parameters."""
        state = self._module_state.get_state()
        parameters = {
            id(value): nn.Parameter(partition, value.requires_grad)  # this shares the memory
            for value in state.values()
            if (partition := internals.partition(value)) is not None
        }
        return {key: parameters.get(id(value), value) for key, value in state.items()}


def _describe_layout(engine: Any) -> dict[str, Any]:
    """Returns the settings that determine which data this rank has."""
    return {
        "ZeRO stage": int(engine.zero_optimization_stage()),
        "world size": dist.get_world_size() if internals.is_partitioned(engine) else None,
        "dtype": str(engine.get_data_types()[0]),
        "optimizer": f"{_class_name(engine.optimizer)}({_class_name(engine.basic_optimizer)})",
        "scheduler": _class_name(engine.lr_scheduler),
        "number of autocast scalers": len(internals.grad_scalers(engine)),
        "digest of the parameters' names, shapes and order": internals.layout_digest(engine),
    }


def _class_name(value: object) -> str | None:
    return None if value is None else type(value).__name__
