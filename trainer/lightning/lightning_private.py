"""The private names of Lightning and torchmetrics that snapshots need.

Lightning has no hook between a step's validation and the loading of the next batch, and its own
resume cannot continue an epoch exactly. `missing_name` checks the names before they are used.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

_CONNECTOR, _FIT, _EPOCH = "_checkpoint_connector", "fit_loop", "fit_loop.epoch_loop"
_VALIDATION = f"{_EPOCH}.val_loop"
# The methods that `Interceptor` can wrap, as paths from the Trainer.
LOAD_CHECKPOINT = f"{_CONNECTOR}.resume_start"
RUN_FIT = f"{_FIT}.run"
SET_UP_LOADERS = f"{_FIT}.setup_data"
LOAD_LOADER_STATES = f"{_FIT}._load_combined_loader_states"  # precedes the loaders' first `iter`
BEGIN_EPOCH = f"{_FIT}.on_advance_start"
BEGIN_BATCHES = f"{_EPOCH}.on_run_start"
RUN_BATCH = f"{_EPOCH}.advance"
END_FIT = f"{_FIT}.on_run_end"

_RESTORE_STEPS = ("restore_callbacks", "restore_precision_plugin_state")
_LOGGER_FIELDS = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    "_first_loop_iter",
    "_current_fx",
)
# Without these, a ModelCheckpoint saves a restored step again while gradients accumulate.
_SAVER_FIELDS = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
    "current_score",
)
_REQUIRED_NAMES = (
    *(LOAD_CHECKPOINT, RUN_FIT, SET_UP_LOADERS, LOAD_LOADER_STATES),
    *(BEGIN_EPOCH, BEGIN_BATCHES, RUN_BATCH, END_FIT),
    *(f"{_CONNECTOR}.{name}" for name in ("dump_checkpoint", "_loaded_checkpoint", "_ckpt_path")),
    *(f"{_CONNECTOR}.{name}" for name in _RESTORE_STEPS),
    *(f"_logger_connector.{name}" for name in _LOGGER_FIELDS),
    *(f"{_FIT}.{name}" for name in ("_combined_loader", "_data_fetcher", "on_iteration_done")),
    f"{_FIT}._last_train_dl_reload_epoch",
    f"{_EPOCH}._results",
    f"{_VALIDATION}._combined_loader",
)


def missing_name(trainer: Any, paths: tuple[str, ...] = _REQUIRED_NAMES) -> str | None:
    for path in paths:
        try:
            operator.attrgetter(path)(trainer)
        except AttributeError:
            return f"Trainer.{path}"
    return None


class Interceptor(contextlib.ExitStack):
    """Wraps methods of the objects of one Trainer, until it is closed."""

    def wrap(self, root: object, path: str, wrapper: Callable[..., Any]) -> None:
        """Makes the method at `path` call `wrapper(method, *arguments)`."""
        *parents, name = path.split(".")
        owner = functools.reduce(getattr, parents, root)
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


def starts_own_processes(trainer: Any) -> bool:
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def ends_the_call(tuner_callback: Any) -> bool:
    return bool(getattr(tuner_callback, "_early_exit", False))


def dump_checkpoint(trainer: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """Returns Lightning's checkpoint dictionary, for which no rank gathers a shard."""
    strategy = trainer.strategy
    with Interceptor() as interceptor:
        interceptor.wrap(strategy, "lightning_module_state_dict", lambda _: weights)
        interceptor.wrap(strategy, "optimizer_state", lambda _, value: local_state(value))
        return dict(trainer._checkpoint_connector.dump_checkpoint(False))


def local_state(optimizer: Any) -> dict[str, Any]:
    """Returns an optimizer's state dict, or nothing for the wrappers that shard it themselves."""
    is_sharded = hasattr(optimizer, "consolidate_state_dict") or hasattr(optimizer, "optimizer")
    return {} if is_sharded else dict(optimizer.state_dict())


def restore_callbacks_and_precision(trainer: Any, checkpoint: dict[str, Any]) -> None:
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = checkpoint
    for name in _RESTORE_STEPS:
        getattr(connector, name)()
    connector._loaded_checkpoint = {}


def unprotect_resumed_checkpoint(trainer: Any) -> None:
    """Lets ModelCheckpoint delete the checkpoint that the Trainer has loaded, like any other."""
    trainer._checkpoint_connector._ckpt_path = None


def get_saver_fields(saver: Any) -> dict[str, Any]:
    return {name: getattr(saver, name) for name in _SAVER_FIELDS if hasattr(saver, name)}


def skip_sanity_check(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop.val_loop.restarting = True


def set_progress(trainer: Any, loops: dict[str, Any]) -> None:
    """Sets the counters, and leaves the loops as if they had never been interrupted.

    A loop that knows of a restart skips hooks, a validation and the plateau schedulers.
    """
    loop = trainer.fit_loop
    loop.load_state_dict({**loops["fit_loop"], "state_dict": {}})  # without the loaders' states
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()


def run_start_and_end_hooks(trainer: Any, between: Callable[[], None]) -> None:
    """Runs the hooks that Lightning skips for a run that has no step left."""
    trainer.fit_loop.on_run_start()
    between()
    trainer.fit_loop.on_run_end()


def has_work_left(trainer: Any) -> bool:
    return not trainer.fit_loop.skip


def training_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def combination_mode(trainer: Any) -> str:
    return str(trainer.fit_loop._combined_loader._mode)


def prefetched_batches(trainer: Any) -> int:
    return len(getattr(trainer.fit_loop._data_fetcher, "batches", ()))


def set_up_loaders(trainer: Any) -> None:
    trainer.fit_loop.setup_data()


def recreate_loaders(trainer: Any, epoch: int) -> None:
    """Calls `train_dataloader` as at the start of `epoch`."""
    loop = trainer.fit_loop
    counters = loop.epoch_progress.current
    current = counters.processed, counters.completed
    counters.processed = counters.completed = epoch
    loop._combined_loader = None
    loop.setup_data()
    counters.processed, counters.completed = current


def begin_batches_in_mid_epoch(trainer: Any, begin_batches: Callable[[], None]) -> None:
    """Creates new iterators, and calls `BEGIN_BATCHES` so that it creates none."""
    iter(trainer.fit_loop._data_fetcher)
    trainer.fit_loop.epoch_loop._restarting = True
    begin_batches()
    trainer.fit_loop.epoch_loop._restarting = False


def validation_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def set_up_validation_loaders(trainer: Any) -> None:
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True


def has_persistent_workers_running(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None and bool(
        getattr(loader, "persistent_workers", False)
    )


def get_metrics(trainer: Any) -> dict[str, Any]:
    """Returns the last logged values, and the epoch's sums of `self.log` and of torchmetrics.

    The Trainer's public properties are not used, because they may reduce values across ranks.
    """
    results = trainer.fit_loop.epoch_loop._results
    return {
        "logger": {name: getattr(trainer._logger_connector, name) for name in _LOGGER_FIELDS},
        "results": {
            key: _get_result(result)
            for key, result in results.items()
            if result.meta.on_epoch and not result.has_reset
        },
        "torchmetrics": {
            name: _get_metric(metric) for name, metric in _torchmetrics(trainer.lightning_module)
        },
    }


def set_metrics(trainer: Any, saved: dict[str, Any]) -> None:
    vars(trainer._logger_connector).update(copy.deepcopy(saved["logger"]))
    for name, metric in _torchmetrics(trainer.lightning_module):
        _set_metric(metric, saved["torchmetrics"].get(name, {}))
    results = trainer.fit_loop.epoch_loop._results
    results.clear()
    for key, result in saved["results"].items():
        results[key] = _make_result(trainer, sys.modules[type(results).__module__], result)


def _torchmetrics(module: Any) -> Iterator[tuple[str, Any]]:
    kind = sys.modules["torchmetrics"].Metric  # Lightning has imported it
    return ((name, child) for name, child in module.named_modules() if isinstance(child, kind))


def _get_metric(metric: Any) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}


def _set_metric(metric: Any, saved: dict[str, Any]) -> None:
    for name, value in {**saved, "_computed": None}.items():
        setattr(metric, name, copy.deepcopy(value))


def _get_result(result: Any) -> dict[str, Any]:
    meta = result.meta
    if meta.sync.group is not None:
        raise ValueError(f"the epoch's metric {meta.name!r} is logged with a sync_dist_group")
    fields = {field.name: getattr(meta, field.name) for field in dataclasses.fields(meta)}
    return {
        "meta": fields | {"reduce_fx": meta.reduce_fx.__name__, "_sync": None},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_builtin": meta.reduce_fx in (sum, min, max),
        "is_tensor": result.is_tensor,
        "state": _get_metric(result),
    }


def _make_result(trainer: Any, results_module: Any, saved: dict[str, Any]) -> Any:
    """Rebuilds what `self.log` had created. Its next call requires equal metadata."""
    meta = results_module._Metadata(**saved["meta"])
    if saved["is_builtin"]:
        meta.reduce_fx = {"sum": sum, "min": min, "max": max}[saved["meta"]["reduce_fx"]]
    meta.sync = results_module._Sync(fn=trainer.strategy.reduce, **saved["sync"])
    result = results_module._ResultMetric(meta, saved["is_tensor"])
    _set_metric(result, saved["state"])
    if not saved["is_tensor"]:
        result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
    return result
