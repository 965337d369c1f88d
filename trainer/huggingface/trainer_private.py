"""All uses of the private names of transformers and TRL.

The Trainer decides where in the data to resume before it calls any callback, and it has no hook
after an epoch's evaluation and save. Its running loss is private too.
"""

import contextlib
import functools
import inspect
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from transformers.trainer import Trainer

from elasticd.trainer.huggingface.log_history import to_json

_EPOCH_ARGUMENTS = frozenset(
    {"epoch", "epochs_trained", "resume_from_checkpoint", "steps_trained_in_current_epoch"}
)
_WRAPPED_METHODS = (
    "_evaluate",
    "_finalize_training",
    "_inner_training_loop",
    "_load_rng_state",
    "_run_epoch",
    "_save_checkpoint",
    "get_batch_samples",
    "get_resumed_dataloader",
)
# A trainer that replaces one of these has a loop of its own, or more state in its checkpoints.
_STANDARD_METHODS = (
    "_init_training_state",
    "_inner_training_loop",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_run_epoch",
    "get_resumed_dataloader",
)
_LOOP_COUNTERS = ("_globalstep_last_logged", "_initial_global_step", "_total_loss_scalar")
_TRL_COUNTERS = ("_total_train_tokens",)
# TRL's other trainers keep more between steps, such as GRPO's buffer of generations.
_CAPTURED_TRL_TRAINERS = frozenset(
    {"_BaseTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer"}
)


def reason_against_loop(trainer: Trainer) -> str:
    """Returns why this module cannot drive the trainer's loop, or an empty string."""
    version = f"transformers {transformers.__version__}"
    for name in _WRAPPED_METHODS:
        if not hasattr(Trainer, name):
            return f"{version} has no Trainer.{name}"
    for name in _STANDARD_METHODS:
        method = getattr(trainer, name, None)
        if method and getattr(method, "__module__", None) != Trainer.__module__:
            return f"{type(trainer).__name__} replaces Trainer.{name}"
    if missing := _EPOCH_ARGUMENTS - inspect.signature(trainer._run_epoch).parameters.keys():
        return f"Trainer._run_epoch of {version} has no argument {min(missing)}"
    names_in_loop = inspect.unwrap(Trainer._inner_training_loop).__code__.co_names
    for name in ("_tr_loss", "_evaluate", "_finalize_training", "_run_epoch", *_LOOP_COUNTERS):
        if name not in names_in_loop:
            return f"the training loop of {version} has no {name}"
    for kind in type(trainer).__mro__:
        if kind.__module__.startswith("trl.") and kind.__name__ not in _CAPTURED_TRL_TRAINERS:
            return f"TRL's {kind.__name__} keeps state between steps that a snapshot would lack"
    return ""


@contextlib.contextmanager
def replaced(target: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of one object for the duration of the block. Its class is unchanged."""
    attributes = vars(target)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)


def wrapped(
    target: object, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Within the block, a method calls `wrapper`, with the original as the first argument."""
    return replaced(target, name, functools.partial(wrapper, getattr(target, name)))


class EpochCall:
    """One call of the method that trains for an epoch, and then logs, evaluates and saves."""

    def __init__(
        self, trainer: Trainer, method: Callable[..., None], arguments: dict[str, Any]
    ) -> None:
        self._trainer = trainer
        self._method = method
        self._arguments = arguments
        self.epoch: int = arguments["epoch"]

    def run(self) -> None:
        self._method(**self._arguments)

    def run_after(self, batch_count: int) -> None:
        """Runs the epoch as if `batch_count` batches were done, without loading any generator."""
        self._arguments |= {
            "epochs_trained": self.epoch,
            "resume_from_checkpoint": "snapshot",
            "steps_trained_in_current_epoch": batch_count,
        }
        with (
            replaced(self._trainer, "get_resumed_dataloader", lambda loader, _: loader),
            replaced(self._trainer, "_load_rng_state", lambda _: None),
        ):
            self.run()


def intercept_epochs(
    trainer: Trainer, handle: Callable[[EpochCall], None]
) -> contextlib.AbstractContextManager[None]:
    """Within the block, the Trainer passes each epoch to `handle` instead of running it."""

    def run_epoch(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(method).bind(*args, **kwargs).arguments
        handle(EpochCall(trainer, method, arguments))

    return wrapped(trainer, "_run_epoch", run_epoch)


def intercept_saves(
    trainer: Trainer, wrapper: Callable[..., None]
) -> contextlib.AbstractContextManager[None]:
    """Wraps the method that writes the Trainer's own checkpoint, as `wrapped` does."""
    return wrapped(trainer, "_save_checkpoint", wrapper)


class RunningMetrics:
    """The sums from which the Trainer and TRL compute the next logged values and the final ones."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._began_at = time.monotonic()
        self._earlier_s = 0.0  # the training time before the restore
        is_trl = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
        self._trl_metrics = getattr(trainer, "_metrics", {}) if is_trl else {}
        names = (*_LOOP_COUNTERS, *_TRL_COUNTERS, "current_flos")
        self._counters = [name for name in names if hasattr(trainer, name)]

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "counters": {name: getattr(trainer, name) for name in self._counters},
            "loss": trainer._tr_loss,
            "seconds": self._earlier_s + time.monotonic() - self._began_at,
            "is_training": trainer.model.training,  # TRL chooses by it which metrics to log
            # As text, because a snapshot is planned anew whenever the keys of the state change.
            "trl": to_json(self._trl_metrics),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer).update(saved["counters"])
        trainer._tr_loss.copy_(saved["loss"])
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        self._earlier_s = saved["seconds"]
        trainer.model.train(saved["is_training"])
        for mode, metrics in json.loads(saved["trl"]).items():
            self._trl_metrics[mode].clear()
            self._trl_metrics[mode].update(metrics)

    def count_earlier_time(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, the final speeds divide all steps by the time of all steps."""

        def finalize(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(method).bind(*args, **kwargs)
            if "start_time" in call.arguments:
                call.arguments["start_time"] -= self._earlier_s
            return method(*call.args, **call.kwargs)

        return wrapped(self._trainer, "_finalize_training", finalize)


def skip_evaluation_on_start(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Within the block, the Trainer leaves out the evaluation of `eval_on_start`.

    The argument itself stays as it is, because checkpoints and loggers record it.
    """
    is_first_pending = trainer.args.eval_on_start

    def evaluate(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_first_pending
        is_skipped, is_first_pending = is_first_pending, False
        return {} if is_skipped else method(*args, **kwargs)

    return wrapped(trainer, "_evaluate", evaluate)
