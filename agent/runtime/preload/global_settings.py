"""Reads process-wide settings that an import may use, and that no module attribute shows."""

from __future__ import annotations

import contextlib
import locale
import signal
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from . import origins

SETTING_OWNER = "setting"  # the owner in the key of a changed setting

# The name of a setting is both its key and its description in messages.
IMPORT_HOOK_PREFIX = "the import hook "
LOGGER_PREFIX = "the logger "
_ROOT_LOGGER = LOGGER_PREFIX + "root"
_ERROR_FILTERS = "the warning filters that raise errors"
_LOCALE = "the locale"
_RECURSION_LIMIT = "the recursion limit"
_SIGNAL_HANDLERS = "the signal handlers"


class _TorchSetting(NamedTuple):
    get: Callable[[Any], object]  # takes the torch module
    reader_names: set[str]


_TENSOR_FACTORIES = {"tensor", "as_tensor", "zeros", "ones", "empty", "full", "arange", "linspace"}
_TENSOR_FACTORIES |= {"eye", "rand", "randn", "randint", "get_default_device"}
_TORCH_SETTINGS = {
    "torch's default device": _TorchSetting(
        lambda torch: torch.overrides.has_torch_function((None,)), _TENSOR_FACTORIES
    ),
    "torch's gradient mode": _TorchSetting(
        lambda torch: torch.is_grad_enabled(), {"is_grad_enabled"}
    ),
    "torch's seed": _TorchSetting(
        lambda torch: torch.initial_seed(), {"initial_seed", "get_rng_state"}
    ),
    "torch's threads": _TorchSetting(lambda torch: torch.get_num_threads(), {"get_num_threads"}),
    "torch's deterministic mode": _TorchSetting(
        lambda torch: torch.are_deterministic_algorithms_enabled(),
        {"are_deterministic_algorithms_enabled"},
    ),
    "torch's matmul precision": _TorchSetting(
        lambda torch: torch.get_float32_matmul_precision(),
        {"get_float32_matmul_precision", "allow_tf32"},
    ),
    "torch's cuDNN flags": _TorchSetting(
        lambda torch: (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        {"cudnn"},
    ),
}
# For each setting, the functions and attributes through which code reads it.
READER_NAMES = {
    _LOCALE: {"getlocale", "localeconv", "getpreferredencoding"},
    _RECURSION_LIMIT: {"getrecursionlimit"},
    _SIGNAL_HANDLERS: {"getsignal"},
    _ROOT_LOGGER: {"getEffectiveLevel", "isEnabledFor", "hasHandlers"},
    **{name: setting.reader_names for name, setting in _TORCH_SETTINGS.items()},
}
_UNSET_LOGGER = (0, True, False, (), ())  # level, propagate, disabled, handlers, filters


def read() -> dict[str, object]:
    """Returns a comparable value for each setting, by name."""
    values: dict[str, object] = {
        _LOCALE: locale.setlocale(locale.LC_ALL),
        _RECURSION_LIMIT: sys.getrecursionlimit(),
        _SIGNAL_HANDLERS: tuple(id(signal.getsignal(n)) for n in range(1, signal.SIGRTMIN)),
        _ERROR_FILTERS: [entry for entry in warnings.filters if entry[0] == "error"],
    }
    return {**values, **read_import_hooks(), **_read_loggers(), **_read_torch()}


def read_import_hooks() -> dict[str, object]:
    values: dict[str, object] = {}
    for hook in [*sys.meta_path, *sys.path_hooks]:
        name = IMPORT_HOOK_PREFIX + getattr(hook, "__qualname__", type(hook).__qualname__)
        values[name] = id(hook), values.get(name)  # several hooks can have one name
    return values


def _read_torch() -> dict[str, object]:
    values = {}
    if torch := origins.loaded_torch():
        for name, setting in _TORCH_SETTINGS.items():
            with contextlib.suppress(AttributeError, RuntimeError):  # another release may lack it
                values[name] = setting.get(torch)
    return values


def changed_names(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """Returns the names of the settings that differ.

    torch's settings appear when torch is imported, which does not count as a change.
    """
    names = before.keys() | {name for name in after if name not in _TORCH_SETTINGS}
    return sorted(name for name in names if before.get(name) != after.get(name))


def change_key(name: str) -> str:
    return f"{SETTING_OWNER} {name}"


def is_shareable(name: str) -> bool:
    """Returns whether an import that changes this setting may still be preloaded."""
    is_library_logger = name.startswith(LOGGER_PREFIX) and name != _ROOT_LOGGER
    return is_library_logger or affects_every_import(name) or name == _RECURSION_LIMIT


def affects_every_import(name: str) -> bool:
    return name == _ERROR_FILTERS or name.startswith(IMPORT_HOOK_PREFIX)


def is_torch_setting(name: str) -> bool:
    return name in _TORCH_SETTINGS


def _read_loggers() -> dict[str, object]:
    """Returns the configuration of each logger that does not have the default one."""
    logging: Any = sys.modules.get("logging")
    if not hasattr(logging, "root"):
        return {}
    root = logging.root
    values: dict[str, object] = {}
    for logger in [root, *root.manager.loggerDict.values()]:
        if isinstance(logger, logging.Logger):
            has_default_level = logger is root and logger.level == logging.WARNING
            value = (
                0 if has_default_level else logger.level,
                logger.propagate,
                logger.disabled or bool(logger is root and root.manager.disable),
                tuple(map(id, logger.handlers)),
                tuple(map(id, logger.filters)),
            )
            if value != _UNSET_LOGGER:
                values[LOGGER_PREFIX + logger.name] = value
    return values
