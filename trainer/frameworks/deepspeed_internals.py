"""Everything that `DeepSpeedState` assumes about DeepSpeed's engine and its optimizer wrappers.

`unsupported_reason` checks these assumptions, so that an unknown version is refused instead of
being captured in part.
"""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import xxhash

_ZERO_3_OPTIMIZER = "DeepSpeedZeroOptimizer_Stage3"
_ZERO_3_WITHOUT_OPTIMIZER = "DeepSpeedZeRoOffload"  # as in the engine of a reference model
_ZERO_OPTIMIZERS = ("DeepSpeedZeroOptimizer", "BF16_Optimizer", _ZERO_3_OPTIMIZER)
_MIXED_PRECISION_OPTIMIZERS = ("FP16_Optimizer", "FP16_UnfusedOptimizer")

# These entries of an optimizer's state dict follow from the configuration, and most hold classes
# that `weights_only=True` refuses. A restore takes them from the live optimizer.
_CONSTANT_KEYS = ("param_slice_mappings", "universal_checkpoint_info", "zero_stage", "ds_version")
_PADDING_KEYS = ("group_paddings", "param_alignment_paddings", "partition_count")
_LOSS_SCALER_KEY = "loss_scaler"

_ENGINE_ATTRIBUTES = (
    "_get_zero_param_shapes",
    "_is_gradient_accumulation_boundary",
    "basic_optimizer",
    "curriculum_learning_enabled",
    "get_data_types",
    "global_samples",
    "global_steps",
    "gradient_accumulation_steps",
    "has_moe_layers",
    "lr_scheduler",
    "micro_steps",
    "mp_world_size",
    "optimizer",
    "random_ltd_enabled",
    "skipped_steps",
    "zero_elastic_checkpoint",
    "zero_offload_optimizer",
    "zero_offload_param",
    "zero_optimization_stage",
    "zero_quantized_nontrainable_weights",
)


def unsupported_reason(engine: Any) -> str | None:
    """Returns why `DeepSpeedState` cannot capture the engine exactly, or None if it can."""
    if type(engine).__name__ != "DeepSpeedEngine":
        return f"DeepSpeed's {type(engine).__name__} is not supported"
    if missing := _missing_name(engine):
        return f"this version of DeepSpeed lacks {missing}"
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    wrapper = type(engine.optimizer).__name__
    known_wrappers = (*_ZERO_OPTIMIZERS, *_MIXED_PRECISION_OPTIMIZERS, _ZERO_3_WITHOUT_OPTIMIZER)
    is_used = {
        "NVMe offload": any(offload and offload.device == "nvme" for offload in offloads),
        "mixture of experts": engine.has_moe_layers,
        "tensor parallelism": engine.mp_world_size > 1,
        "curriculum learning": engine.curriculum_learning_enabled(),
        "random layerwise token dropping": engine.random_ltd_enabled(),
        "elastic_checkpoint": engine.zero_elastic_checkpoint(),
        "zero_quantized_nontrainable_weights": engine.zero_quantized_nontrainable_weights(),
        "DeepCompile": getattr(engine, "is_deepcompile_enabled", bool)(),
        wrapper: engine.optimizer is not engine.basic_optimizer and wrapper not in known_wrappers,
    }
    features = [feature for feature, used in is_used.items() if used]
    return f"DeepSpeed's {features[0]} is not supported" if features else None


def is_partitioned(engine: Any) -> bool:
    """Older versions partition a bfloat16 model's optimizer even at ZeRO stage 0."""
    has_zero_optimizer = type(engine.optimizer).__name__ in _ZERO_OPTIMIZERS
    return has_zero_optimizer or bool(engine.zero_optimization_stage())


def has_pending_gradients(engine: Any) -> bool:
    # Accelerate sets each boundary itself, and calls `step` only at a boundary.
    if engine._is_gradient_accumulation_boundary is not None:
        return not engine._is_gradient_accumulation_boundary
    is_managed = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    return bool(is_managed and engine.micro_steps % engine.gradient_accumulation_steps())


def partition(value: Any) -> torch.Tensor | None:
    """Returns this rank's part of a ZeRO-3 parameter, or None for any other value."""
    part = getattr(value, "ds_tensor", None)
    return None if part is None else part.data


def grad_scalers(engine: Any) -> list[Any]:
    """Returns the scalers of `torch_autocast`, which DeepSpeed's own checkpoints lack."""
    scalers = (
        getattr(engine, "torch_autocast_z0_gradscaler", None),
        getattr(engine.optimizer, "torch_autocast_gradscaler", None),
    )
    return [scaler for scaler in scalers if scaler is not None]


def layout_digest(engine: Any) -> str:
    """Returns a digest of the parameters, and of their positions in ZeRO's flat buffers."""
    named = engine.module.named_parameters()
    layout: list[Any] = [(name, list(getattr(p, "ds_shape", p.shape))) for name, p in named]
    if is_partitioned(engine) and engine.basic_optimizer is not None:
        state = engine.optimizer.state_dict()
        layout += [list(group) for group in engine._get_zero_param_shapes()]
        layout += [state.get(key) for key in _PADDING_KEYS]
    return xxhash.xxh3_64_hexdigest(ascii(layout).encode())


def get_optimizer_state(engine: Any) -> dict[str, Any]:
    """Returns this rank's optimizer state, without classes. The tensors are the live ones."""
    if engine.basic_optimizer is None:
        return {}
    state = {k: v for k, v in engine.optimizer.state_dict().items() if k not in _CONSTANT_KEYS}
    if _LOSS_SCALER_KEY in state:
        state[_LOSS_SCALER_KEY] = dict(vars(state[_LOSS_SCALER_KEY]))
    return state


def set_optimizer_state(engine: Any, saved: dict[str, Any]) -> None:
    if engine.basic_optimizer is None:
        return
    optimizer = engine.optimizer
    live = optimizer.state_dict()
    state = {key: live[key] for key in _CONSTANT_KEYS if key in live} | saved
    if _LOSS_SCALER_KEY in saved:
        state[_LOSS_SCALER_KEY] = copy.copy(live[_LOSS_SCALER_KEY])
        vars(state[_LOSS_SCALER_KEY]).update(saved[_LOSS_SCALER_KEY])
    if type(optimizer).__name__ in _ZERO_OPTIMIZERS:
        # The method takes every rank's state, but reads only this rank's.
        states = [state] * dist.get_world_size(optimizer.dp_process_group)
        optimizer.load_state_dict(states, load_from_fp32_weights=True)
    else:
        optimizer.load_state_dict(state)
    _replay_bias_correction(engine.basic_optimizer)


@contextlib.contextmanager
def released_parameters(engine: Any) -> Iterator[None]:
    """Drops ZeRO-3's gathered parameters, and then gathers the persistent ones anew. Collective."""
    wrapper = type(engine.optimizer).__name__
    if wrapper == _ZERO_3_OPTIMIZER:
        engine.optimizer.checkpoint_event_prologue()
    elif wrapper == _ZERO_3_WITHOUT_OPTIMIZER:
        engine.optimizer.partition_all_parameters()
    yield
    if wrapper == _ZERO_3_OPTIMIZER:
        engine.optimizer.checkpoint_event_epilogue()


def _replay_bias_correction(optimizer: Any) -> None:
    """Steps `DeepSpeedCPUAdam`'s kernel on empty tensors, up to the restored step.

    The kernel keeps the powers of the betas as running products, which no state dict has. After a
    jump to another step, it calls `pow` instead, whose result differs in the last bits.
    """
    if type(optimizer).__name__ != "DeepSpeedCPUAdam":
        return
    group = optimizer.param_groups[-1]
    steps = max((int(state.get("step", 0)) for state in optimizer.state.values()), default=0)
    if max(group["betas"]) ** steps < 1e-9:  # float32 rounds 1 minus either result to 1
        return
    settings = (group["lr"], *group["betas"], group["eps"], group["weight_decay"], True)
    empty = [torch.empty(0, dtype=torch.float32, device="cpu")] * 4
    for step in range(1, steps + 1):
        optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, *settings, *empty)


def _missing_name(engine: Any) -> str | None:
    optimizer: Any = getattr(engine, "optimizer", None)
    wrapper = type(optimizer).__name__
    needed = [(engine, name) for name in _ENGINE_ATTRIBUTES]
    if wrapper == _ZERO_3_OPTIMIZER:
        needed += [(optimizer, f"checkpoint_event_{part}") for part in ("prologue", "epilogue")]
    if wrapper == _ZERO_3_WITHOUT_OPTIMIZER:
        needed.append((optimizer, "partition_all_parameters"))
    if wrapper in (_ZERO_3_OPTIMIZER, _ZERO_3_WITHOUT_OPTIMIZER):
        needed += [(parameter, "ds_tensor") for parameter in engine.module.parameters()]
    if wrapper in _ZERO_OPTIMIZERS:
        needed.append((optimizer, "dp_process_group"))
        if "load_from_fp32_weights" not in inspect.signature(optimizer.load_state_dict).parameters:
            return "load_state_dict(load_from_fp32_weights=...)"
    if type(basic := getattr(engine, "basic_optimizer", None)).__name__ == "DeepSpeedCPUAdam":
        needed += [(basic, "ds_opt_adam"), (basic, "opt_id")]
    missing = (
        f"{type(owner).__name__}.{name}" for owner, name in needed if not hasattr(owner, name)
    )
    return next(missing, None)
