"""Takes snapshots between the Trainer's steps, and continues its loop from one."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from transformers.trainer import Trainer
from transformers.trainer_utils import has_length

from elasticd.trainer.checkpoint.state.state_dict import get_rng_states, set_rng_states
from elasticd.trainer.checkpoint.state.wrappers import Interchangeable
from elasticd.trainer.data_position import DataPosition
from elasticd.trainer.frameworks.ddp_buckets import DdpBuckets
from elasticd.trainer.frameworks.session import TrainerSession
from elasticd.trainer.huggingface import checkpoints, state, support, trainer_private
from elasticd.trainer.huggingface.callback import ElasticCallback
from elasticd.trainer.huggingface.log_history import LogHistory
from elasticd.trainer.huggingface.trainer_private import EpochCall, RunningMetrics, wrapped


@dataclass
class LoopPosition:
    """Where the Trainer's loop is, and the sizes for which that holds."""

    world_size: int
    batch_size: int
    accumulation_steps: int
    steps_in_epoch: int
    epoch: int = 0
    is_within_epoch: bool = False  # otherwise `epoch` has yet to begin
    has_ended: bool = False

    def has_sizes_of(self, other: "LoopPosition") -> bool:
        sizes = ("world_size", "batch_size", "accumulation_steps", "steps_in_epoch")
        return all(getattr(self, name) == getattr(other, name) for name in sizes)


class SnapshotLoop:
    """Wraps a few methods of one Trainer, for the duration of one call of `train`.

    A snapshot is taken just before the next batches are read, or after an epoch's own evaluation
    and save. All that belongs to the step is then over, so a restore repeats none of it.

    The snapshot is restored before the callbacks' `on_train_begin`, as the Trainer's own checkpoint
    is. The Trainer has chosen its first epoch by then, so the epochs that are done are passed over.
    """

    def __init__(
        self,
        trainer: Trainer,
        session: TrainerSession,
        callback: ElasticCallback,
        checkpoint: str | None,
    ) -> None:
        """`checkpoint` is the one from which the Trainer would resume without a snapshot."""
        self._trainer = trainer
        self._session = session
        self._callback = callback
        self._checkpoint = checkpoint
        self._output_dir = os.fspath(trainer.args.output_dir or "")
        self._superseded_step = self._find_superseded_step()
        self._changes = contextlib.ExitStack()  # undoes the changes to the Trainer
        self._callback_states = state.CallbackStates(trainer)
        self._ready_step = 0  # the last step that the session has been given
        # These are set while the loop has yet to reach the point of a restored snapshot.
        self._restored_generators: dict[str, Any] | None = None
        self._resumed_batch_count = 0

    @property
    def needs_checkpoint(self) -> bool:
        """False if a snapshot will replace all that the Trainer would load from its checkpoint."""
        return self._superseded_step is None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        handler = self._trainer.callback_handler
        with wrapped(handler, "on_train_begin", self._begin_training), self._changes:
            yield

    def _find_superseded_step(self) -> int | None:
        """Returns the checkpoint's step if a snapshot is at least as new, and otherwise None."""
        # A snapshot without frozen weights fits only after the adapter's checkpoint is loaded,
        # which may hold some of them.
        if not self._checkpoint or state.leaves_out_frozen_weights(self._trainer):
            return None
        snapshot_step, step = self._session.snapshot_step(), checkpoints.step_of(self._checkpoint)
        return None if snapshot_step is None or step is None or step > snapshot_step else step

    def _begin_training(self, notify: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._loader: Any = trainer.callback_handler.train_dataloader
        trainer_step = self._superseded_step or trainer.state.global_step
        if reason := support.reason_against_prepared(trainer):
            self._session.start_without_snapshots(trainer_step, reason)
            return notify(*args, **kwargs)
        self._start_session(trainer_step)
        for change in (
            wrapped(trainer, "get_batch_samples", self._read_batches),
            wrapped(trainer, "get_resumed_dataloader", self._skip_batches),
            trainer_private.intercept_epochs(trainer, self._run_epoch),
            trainer_private.intercept_saves(trainer, self._save_checkpoint),
        ):
            self._changes.enter_context(change)
        return notify(*args, **kwargs)

    def _start_session(self, trainer_step: int) -> None:
        trainer = self._trainer
        loaded = self._checkpoint if self.needs_checkpoint else None
        self._history = LogHistory(trainer.state, self._output_dir, loaded)
        self._data = DataPosition(self._loader)
        self._position = self._initial_position()
        metrics = RunningMetrics(trainer)
        buckets = DdpBuckets(trainer.model_wrapped)
        self._changes.callback(buckets.close)
        per_rank = {
            "buckets": buckets,
            "callbacks": self._callback_states,
            "counters": state.TrainerCounters(trainer.state),
            "data": self._data,
            "log_history": self._history,
            "loop": self._position,
            "metrics": metrics,
        }
        objects = state.training_objects(trainer)
        objects |= {name: Interchangeable(value) for name, value in per_rank.items()}
        restored_step = self._session.start(trainer_step, objects)
        self._ready_step = trainer.state.global_step
        if restored_step is not None:
            buckets.rebuild()
            self._changes.enter_context(metrics.count_earlier_time())
            self._prepare_to_resume()

    def _initial_position(self) -> LoopPosition:
        args = self._trainer.args
        steps_in_epoch = self._trainer.state.max_steps
        if has_length(self._loader):
            batch_count = len(self._loader)
            steps_in_epoch = max(1, math.ceil(batch_count / args.gradient_accumulation_steps))
        return LoopPosition(
            args.world_size, args.train_batch_size, args.gradient_accumulation_steps, steps_in_epoch
        )

    def _prepare_to_resume(self) -> None:
        trainer, position = self._trainer, self._position
        current = self._initial_position()
        if not position.has_sizes_of(current):
            # The Trainer computes the position from the step in this way, for its own checkpoint.
            current.epoch, steps = divmod(trainer.state.global_step, current.steps_in_epoch)
            current.is_within_epoch = steps > 0
            current.has_ended = position.has_ended
            vars(position).update(asdict(current))
            self._resumed_batch_count = steps * current.accumulation_steps
            self._data.skip(self._resumed_batch_count)
        elif position.is_within_epoch:
            self._resumed_batch_count = self._data.batches_done
        else:
            self._data.start_new_epoch()
        self._reservation = self._changes.enter_context(contextlib.ExitStack())
        self._reservation.enter_context(self._data.reserved())  # a callback may look at a batch
        self._restored_generators = get_rng_states()
        self._callback_states.apply()
        handler = trainer.callback_handler
        self._notify_epoch_begin = handler.on_epoch_begin
        self._changes.enter_context(wrapped(handler, "on_epoch_begin", self._begin_epoch))
        self._changes.enter_context(trainer_private.skip_evaluation_on_start(trainer))

    def _begin_epoch(self, notify: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Holds back the event of a resumed loop until `_run_epoch` knows the epoch's number."""
        if self._restored_generators is None:
            return notify(*args, **kwargs)
        return self._trainer.control

    def _run_epoch(self, call: EpochCall) -> None:
        trainer, position = self._trainer, self._position
        # By itself, the Trainer would run one more step after loading its last checkpoint.
        if position.has_ended or trainer.state.global_step >= trainer.state.max_steps:
            self._undo_effects_of_hooks()
            trainer.control.should_training_stop = True
            return
        if self._restored_generators is None:
            position.epoch, position.is_within_epoch = call.epoch, True
            call.run()
        elif call.epoch < position.epoch:
            return
        else:
            self._resume_epoch(call)
        position.epoch, position.is_within_epoch = call.epoch + 1, False
        is_last_epoch = position.epoch >= trainer.state.num_train_epochs
        position.has_ended = trainer.control.should_training_stop or is_last_epoch
        self._offer_state()

    def _resume_epoch(self, call: EpochCall) -> None:
        """Runs the rest of the snapshot's epoch, or all of it if it had yet to begin."""
        trainer, position = self._trainer, self._position
        self._undo_effects_of_hooks()
        # As for its own checkpoint, the Trainer announces an epoch again that had begun already.
        trainer.control = self._notify_epoch_begin(trainer.args, trainer.state, trainer.control)
        if position.is_within_epoch:
            self._undo_effects_of_hooks()
        self._restored_generators = None
        position.epoch, position.is_within_epoch = call.epoch, True
        self._reservation.close()
        call.run_after(self._resumed_batch_count)

    def _undo_effects_of_hooks(self) -> None:
        """Restores what callbacks may have changed in an event that they have now got twice."""
        if self._restored_generators is not None:
            self._callback_states.apply()
            set_rng_states(self._restored_generators)

    def _skip_batches(self, _: Callable[..., Any], loader: Any, batch_count: int) -> Any:
        """Skips in the loader itself, because the position in a copy would not be recorded."""
        self._data.skip(batch_count)
        return loader

    def _read_batches(self, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._offer_state_within_epoch()
        return read(*args, **kwargs)

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._callback.is_only_save_due:
            # At a stop, the snapshot is then safe even if time runs out during the Trainer's save.
            self._offer_state_within_epoch()
        save(*args, **kwargs)
        step = self._trainer.state.global_step
        self._history.record_checkpoint(checkpoints.path_of(self._output_dir, step))

    def _offer_state_within_epoch(self) -> None:
        """Offers the state, unless the epoch is about to end, which may log, evaluate and save."""
        control = self._trainer.control
        is_exhausted = getattr(self._loader, "end_of_dataloader", False)
        if not (is_exhausted or control.should_epoch_stop or control.should_training_stop):
            self._offer_state()

    def _offer_state(self) -> None:
        step, has_ended = self._trainer.state.global_step, self._position.has_ended
        if step > self._ready_step or has_ended:
            self._ready_step = step
            self._session.state_ready(step, is_last=has_ended)
