"""Settings of the whole process that no module's attributes show, and that an import may use."""

from __future__ import annotations

import contextlib
import locale
import signal
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from . import origins

SETTING_OWNER = "setting"  # in the key of a change, where a module's name would be
IMPORT_HOOK_PREFIX = "the import hook "
ERROR_FILTERS = "the warnings that are errors"
LOGGER_PREFIX = "the logger "

_TENSOR_FACTORIES = {"tensor", "as_tensor", "zeros", "ones", "empty", "full", "arange", "linspace"}
_TENSOR_FACTORIES |= {"eye", "rand", "randn", "randint", "get_default_device"}
# Code reads a setting through one of these names.
READER_NAMES = {
    "the locale": {"getlocale", "localeconv", "getpreferredencoding"},
    "the recursion limit": {"getrecursionlimit"},
    "the signal handlers": {"getsignal"},
    LOGGER_PREFIX + "root": {"getEffectiveLevel", "isEnabledFor", "hasHandlers"},
    "torch's default device": _TENSOR_FACTORIES,
    "torch's gradient mode": {"is_grad_enabled"},
    "torch's seed": {"initial_seed", "get_rng_state"},
    "torch's threads": {"get_num_threads"},
    "torch's deterministic mode": {"are_deterministic_algorithms_enabled"},
    "torch's matmul precision": {"get_float32_matmul_precision", "allow_tf32"},
    "torch's cuDNN flags": {"cudnn"},
}

_TORCH_GETTERS: dict[str, Callable[[Any], object]] = {
    "torch's default device": lambda torch: torch.overrides.has_torch_function((None,)),
    "torch's gradient mode": lambda torch: torch.is_grad_enabled(),
    "torch's seed": lambda torch: torch.initial_seed(),
    "torch's threads": lambda torch: torch.get_num_threads(),
    "torch's deterministic mode": lambda torch: torch.are_deterministic_algorithms_enabled(),
    "torch's matmul precision": lambda torch: torch.get_float32_matmul_precision(),
    "torch's cuDNN flags": lambda torch: (
        torch.backends.cudnn.benchmark,
        torch.backends.cudnn.deterministic,
    ),
}
_UNSET_LOGGER = (0, True, False, (), ())


def read() -> dict[str, object]:
    values: dict[str, object] = {
        "the locale": locale.setlocale(locale.LC_ALL),
        "the recursion limit": sys.getrecursionlimit(),
        "the signal handlers": tuple(id(signal.getsignal(n)) for n in range(1, signal.SIGRTMIN)),
        ERROR_FILTERS: [f for f in warnings.filters if f[0] == "error"],
    }
    return {**values, **read_import_hooks(), **_read_loggers(), **_read_torch()}


def read_import_hooks() -> dict[str, object]:
    values: dict[str, object] = {}
    for hook in [*sys.meta_path, *sys.path_hooks]:
        name = IMPORT_HOOK_PREFIX + getattr(hook, "__qualname__", type(hook).__qualname__)
        values[name] = id(hook), values.get(name)
    return values


def _read_torch() -> dict[str, object]:
    values = {}
    if torch := origins.loaded_torch():
        for name, getter in _TORCH_GETTERS.items():
            with contextlib.suppress(AttributeError, RuntimeError):  # another release of torch
                values[name] = getter(torch)
    return values


def changed_names(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """Returns the names of the settings that differ. Importing torch does not change its own."""
    names = before.keys() | {name for name in after if name not in _TORCH_GETTERS}
    return sorted(name for name in names if before.get(name) != after.get(name))


def change_key(name: str) -> str:
    return f"{SETTING_OWNER} {name}"


def is_shareable(name: str) -> bool:
    """Returns whether a preloaded import may change a setting. It may set up its own loggers."""
    is_own_logger = name.startswith(LOGGER_PREFIX) and name != LOGGER_PREFIX + "root"
    return is_own_logger or affects_every_import(name) or name == "the recursion limit"


def affects_every_import(name: str) -> bool:
    return name == ERROR_FILTERS or name.startswith(IMPORT_HOOK_PREFIX)


def is_torch_setting(name: str) -> bool:
    return name in _TORCH_GETTERS


def _read_loggers() -> dict[str, object]:
    """Returns the loggers that have been set up."""
    logging: Any = sys.modules.get("logging")
    if not hasattr(logging, "root"):
        return {}
    root, values = logging.root, {}
    for logger in [root, *root.manager.loggerDict.values()]:
        if isinstance(logger, logging.Logger):
            is_usual_level = logger is root and logger.level == logging.WARNING
            value = (
                0 if is_usual_level else logger.level,
                logger.propagate,
                logger.disabled or bool(logger is root and root.manager.disable),
                tuple(map(id, logger.handlers)),
                tuple(map(id, logger.filters)),
            )
            if value != _UNSET_LOGGER:
                values[LOGGER_PREFIX + logger.name] = value
    return dict(values)
