"""`attach`: gives each call of `Trainer.train` the callback, its checkpoint and snapshots."""

import contextlib
import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers.trainer import Trainer
from transformers.trainer_utils import get_last_checkpoint, has_length

from elasticd.agent.runtime.ipc.profile import ProfileSettings, ResumePoint
from elasticd.trainer.frameworks.call_site import TrainingCall
from elasticd.trainer.frameworks.session import TrainerSession
from elasticd.trainer.huggingface import support
from elasticd.trainer.huggingface.callback import ElasticCallback
from elasticd.trainer.huggingface.checkpoints import CallMark
from elasticd.trainer.huggingface.loop import SnapshotLoop
from elasticd.trainer.huggingface.trainer_private import replaced

_RESUME = "resume_from_checkpoint"
# The batch size is not among these, because a script may derive it from the world size.
_IDENTIFYING_ARGUMENTS = (
    "data_seed",
    "learning_rate",
    "lr_scheduler_type",
    "max_steps",
    "num_train_epochs",
    "optim",
    "seed",
    "warmup_steps",
    "weight_decay",
)
_call_counts: Counter[object] = Counter()  # of `train`, by directory, and by directory and site


def attach() -> None:
    """Wraps `Trainer.train`, because transformers has no plug-in point. Later calls do nothing.

    `--profile huggingface` calls this function, also in the fork server. It changes only that
    method, which behaves as before in a process that has no profile.
    """
    original = Trainer.train
    if getattr(original, "is_elasticd_wrapper", False):
        return
    signature = inspect.signature(original)
    if _RESUME not in signature.parameters:
        raise TypeError(f"Trainer.train has no argument {_RESUME} in this version of transformers")

    @functools.wraps(original)
    def train(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        profile = ProfileSettings.from_environment()
        if profile is None:
            return original(trainer, *args, **kwargs)
        arguments = signature.bind(trainer, *args, **kwargs)

        def train_from(checkpoint: Any) -> Any:
            arguments.arguments[_RESUME] = checkpoint
            return original(*arguments.args, **arguments.kwargs)

        given = arguments.arguments.get(_RESUME)
        return _train(trainer, train_from, given, arguments.arguments.get("trial"), profile)

    vars(train)["is_elasticd_wrapper"] = True
    Trainer.train = train  # type: ignore[method-assign,assignment]


def _train(
    trainer: Trainer,
    train_from: Callable[[Any], Any],
    checkpoint: Any,
    trial: object,
    profile: ProfileSettings,
) -> Any:
    directory = Path(trainer.args.output_dir or "").absolute()
    chosen = ResumePoint.from_environment().checkpoint_for(directory, not _call_counts)
    mark = _mark_call(directory)
    with _elastic_callback(trainer) as callback, contextlib.ExitStack() as changes:
        if chosen and trial is None:
            saved_mark = CallMark.read(chosen)
            if mark.is_same_call(saved_mark):
                checkpoint = chosen
            elif mark.number != saved_mark.number and str(checkpoint) == chosen:
                checkpoint = None  # the script hands the agent's resume flag to every call
            if mark.number < saved_mark.number:  # the later call's checkpoint must not be rotated
                changes.enter_context(replaced(trainer.args, "save_total_limit", None))
        if profile.snapshot_every == 0:
            reason = "--snapshot-every is 0"
        else:
            reason = support.reason_against_snapshots(trainer, trial)
        if reason:
            callback.prepare(mark, reason=reason)
            return train_from(checkpoint)
        session = TrainerSession(
            _identity(trainer), str(directory), world_size=trainer.args.world_size
        )
        callback.prepare(mark, session=session)
        if checkpoint is True:  # without any checkpoint, the Trainer raises its usual error
            checkpoint = get_last_checkpoint(directory) or True  # type: ignore[no-untyped-call]
        path = os.fspath(checkpoint) if isinstance(checkpoint, str | os.PathLike) else None
        loop = SnapshotLoop(trainer, session, callback, path)
        with loop.installed():
            return train_from(checkpoint if loop.needs_checkpoint else None)


def _mark_call(directory: Path) -> CallMark:
    call = TrainingCall.from_stack({})
    site = f"{call.site}-{_call_counts[directory, call.site]}"
    mark = CallMark(_call_counts[directory], site, call.source)
    _call_counts.update([directory, (directory, call.site)])
    return mark


def _identity(trainer: Trainer) -> dict[str, object]:
    """Returns what must be unchanged for a snapshot to apply. Otherwise the checkpoint does."""
    dataset: Any = trainer.train_dataset
    return {
        "trainer": type(trainer).__name__,
        "examples": len(dataset) if has_length(dataset) else None,
        **{name: str(getattr(trainer.args, name, None)) for name in _IDENTIFYING_ARGUMENTS},
    }


@contextlib.contextmanager
def _elastic_callback(trainer: Trainer) -> Iterator[ElasticCallback]:
    """Yields the script's own `ElasticCallback`, or adds one for the duration of the block."""
    callbacks = trainer.callback_handler.callbacks
    own = next((item for item in callbacks if isinstance(item, ElasticCallback)), None)
    callback = own or ElasticCallback()
    if own is None:
        trainer.add_callback(callback)
    try:
        yield callback
    finally:
        callback.close(has_finished=False)  # it has closed itself if training has finished
        if own is None:
            trainer.pop_callback(callback)
