"""Variables that get in the way of detecting faults or recovering from them."""

_TRUE_VALUES = ("1", "y", "yes", "t", "true")
_NO_WATCHDOG = "starts no NCCL watchdog, so errors and hangs go unreported"
_NO_HANDLING = "leaves ranks blocked after an NCCL error"
_NO_RECORDER = "turns the flight recorder off, so a hang's culprit cannot be named"
# By name: the values that matter (None for any), what those do, and the mend.
_RISKS: dict[str, tuple[tuple[str, ...] | None, str, str]] = {
    "CUDA_LAUNCH_BLOCKING": (
        _TRUE_VALUES,
        "makes every kernel launch wait",
        "set it only to debug",
    ),
    "TORCH_NCCL_BLOCKING_WAIT": (_TRUE_VALUES, _NO_WATCHDOG, "unset it"),
    "NCCL_BLOCKING_WAIT": (_TRUE_VALUES, _NO_WATCHDOG, "unset it"),
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": (("0",), _NO_HANDLING, "unset it"),
    "NCCL_ASYNC_ERROR_HANDLING": (("0",), _NO_HANDLING, "unset it"),
    "TORCH_FR_BUFFER_SIZE": (("0",), _NO_RECORDER, "unset it"),
    "TORCH_NCCL_TRACE_BUFFER_SIZE": (("0",), _NO_RECORDER, "unset it"),
    "NCCL_TIMEOUT": (
        None,
        "is read by neither NCCL nor torch",
        "use --hang-timeout, or init_process_group(timeout=...)",
    ),
    "NCCL_IB_DISABLE": (
        _TRUE_VALUES,
        "sends all traffic over TCP",
        "unset it if there is InfiniBand",
    ),
    "NCCL_P2P_DISABLE": (
        _TRUE_VALUES,
        "leaves NVLink unused",
        "unset it, unless P2P is broken here",
    ),
    "TORCH_DISTRIBUTED_DEBUG": (
        ("detail",),
        "adds a gloo collective to each one",
        "set it only to debug",
    ),
}


def find_risk(name: str, value: str) -> tuple[str, str] | None:
    """What is wrong, and the mend."""
    values, effect, mend = _RISKS.get(name, ((), "", ""))
    if values is None or value.strip().lower() in values:
        return f"{name}={value} {effect}", mend
    return None
