"""Reads the objects that an `Accelerator` saves, for which it has no public accessor."""

from typing import Any, NamedTuple

from accelerate import Accelerator

_ATTRIBUTES = (
    "_models",
    "_optimizers",
    "_schedulers",
    "_custom_objects",
    "_save_model_state_pre_hook",
)


class PreparedObjects(NamedTuple):
    models: tuple[Any, ...] = ()
    optimizers: tuple[Any, ...] = ()
    schedulers: tuple[Any, ...] = ()
    registered: tuple[Any, ...] = ()
    save_hooks: tuple[Any, ...] = ()


def find_missing_name(accelerator: Accelerator) -> str | None:
    return next((name for name in _ATTRIBUTES if not hasattr(accelerator, name)), None)


def prepared_objects(accelerator: Accelerator) -> PreparedObjects:
    """Returns what has been prepared or registered, as far as this release shows it."""
    groups = (getattr(accelerator, name, ()) for name in _ATTRIBUTES)
    return PreparedObjects(*(tuple(g.values() if isinstance(g, dict) else g) for g in groups))
