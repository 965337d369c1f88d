"""Restores a snapshot into Lightning's loops, and tells the session when it can take one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from elasticd.trainer.checkpoint.state.state_dict import get_rng_states, set_rng_states
from elasticd.trainer.checkpoint.state.wrappers import Interchangeable, TrainableOnly
from elasticd.trainer.frameworks import deepspeed
from elasticd.trainer.frameworks.ddp_buckets import DdpBuckets
from elasticd.trainer.frameworks.session import TrainerSession
from elasticd.trainer.lightning import lightning_private, support
from elasticd.trainer.lightning.checkpoints import OwnCheckpoints
from elasticd.trainer.lightning.loaders import TrainerLoaders
from elasticd.trainer.lightning.state import TrainerState

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class FitSnapshots:
    """Starts the session of one `fit` call, and passes each finished step to it.

    A step is finished just before Lightning loads the next batch or begins the next epoch. Its
    validation, its saves and the hooks at the end of an epoch are then over.

    A restore in mid-epoch lets Lightning begin that epoch again, because the script's hooks for
    the start of an epoch often create attributes that later hooks need. What those hooks have done
    to the saved state is then undone.
    """

    def __init__(
        self,
        trainer: Trainer,
        session: TrainerSession,
        checkpoints: OwnCheckpoints,
        interceptor: lightning_private.Interceptor,
        end_save: Callable[[], None],
    ) -> None:
        self._trainer = trainer
        self._session = session
        self._checkpoints = checkpoints
        self._interceptor = interceptor
        self._end_save = end_save
        self._buckets: DdpBuckets | None = None
        self._loaders = TrainerLoaders(trainer, interceptor)
        self.state = TrainerState(trainer)
        self._engine: deepspeed.DeepSpeedState | None = None
        self._optimization: list[int] = []
        self._restored_generators: dict[str, Any] | None = None  # until the restore is complete
        self._must_check_hooks = False
        self._first_step = 0
        self.pending_step: int | None = None  # reported as done, but not yet as ready
        interceptor.wrap(trainer, lightning_private.RUN_FIT, self._run_fit)
        interceptor.wrap(trainer, lightning_private.BEGIN_EPOCH, self._begin_epoch)
        interceptor.wrap(trainer, lightning_private.BEGIN_BATCHES, self._begin_batches)
        interceptor.wrap(trainer, lightning_private.RUN_BATCH, self._run_batch)
        interceptor.wrap(trainer, lightning_private.END_FIT, self._end_fit)

    def _run_fit(self, run: Callable[[], None]) -> None:
        is_restored = self._start_session()
        self._first_step = self._trainer.global_step
        if is_restored:
            self._restored_generators = get_rng_states()
            self._checkpoints.continue_from_snapshot()
            self._loaders.recreate()
            self.state.restore_datamodule()
        if is_restored and not lightning_private.has_work_left(self._trainer):
            # These hooks may change the weights, as WeightAveraging does at the end.
            lightning_private.run_start_and_end_hooks(self._trainer, self._resume_between_epochs)
        else:
            run()

    def _start_session(self) -> bool:
        """Returns whether a snapshot was restored."""
        trainer, session, checkpoints = self._trainer, self._session, self._checkpoints
        session.directory = checkpoints.directory
        model: Any = trainer.strategy.model
        state: dict[str, Any] = {}
        if support.is_instance(trainer.strategy, "DeepSpeedStrategy"):
            if reason := deepspeed.unsupported_reason(model):
                session.start_without_snapshots(checkpoints.step, reason)
                return False
            self._engine = deepspeed.DeepSpeedState(model)
            state["engine"] = TrainableOnly(self._engine)
        else:
            state["model"] = Interchangeable(TrainableOnly(model))
            self._buckets = DdpBuckets(model)
            self._interceptor.callback(self._buckets.close)
            state["buckets"] = Interchangeable(self._buckets)
            for index, optimizer in enumerate(trainer.optimizers):
                state[f"optimizer{index}"] = Interchangeable(optimizer)
        for index, config in enumerate(trainer.lr_scheduler_configs):
            state[f"scheduler{index}"] = Interchangeable(config.scheduler)
        state |= {"trainer": Interchangeable(self.state), "data": Interchangeable(self._loaders)}
        self._optimization = self._describe_optimization()
        step = session.start(checkpoints.step, state, checkpoints.oldest_snapshot_step)
        self._must_check_hooks = session.takes_snapshots
        return step is not None

    def _begin_epoch(self, begin_epoch: Callable[[], None]) -> None:
        if not self._restored_generators:
            self._loaders.is_in_epoch = False
            self._report_ready()
        elif not self._loaders.is_in_epoch:
            self._resume_between_epochs()
        begin_epoch()

    def _begin_batches(self, begin_batches: Callable[..., None], *args: Any) -> None:
        if not self._restored_generators:
            self._loaders.is_in_epoch = True
            begin_batches(*args)
            return
        generators = self._finish_restore("on_train_start", "on_train_epoch_start")
        begin = functools.partial(begin_batches, *args)
        lightning_private.begin_batches_in_mid_epoch(self._trainer, begin)
        set_rng_states(generators)

    def _run_batch(self, run_batch: Callable[..., None], *args: Any) -> None:
        self._report_ready()
        run_batch(*args)

    def _end_fit(self, end_fit: Callable[[], None]) -> None:
        self._loaders.is_in_epoch = False
        if self._trainer.global_step > self._first_step:
            self.pending_step = self._trainer.global_step
            self._report_ready(is_last=True)
        end_fit()

    def _resume_between_epochs(self) -> None:
        set_rng_states(self._finish_restore("on_train_start"))

    def _finish_restore(self, *repeated_hooks: str) -> dict[str, Any]:
        """Returns the restored states of the global generators, for the caller to set last."""
        generators, self._restored_generators = self._restored_generators, None
        assert generators is not None
        if any(support.has_script_hook(self._trainer, name) for name in repeated_hooks):
            self._session.reload()
            self.state.restore_datamodule()
        if self._buckets:
            self._buckets.rebuild()
        self.state.finish_restore()
        self._loaders.finish_restore()
        return generators

    def _report_ready(self, is_last: bool = False) -> None:
        step = self.pending_step
        # DeepSpeed accumulates across the end of an epoch, so its steps may lag Lightning's.
        if step is None or (self._engine and self._engine.has_pending_gradients()):
            return
        self.pending_step = None
        self._end_save()
        self._checkpoints.end_repeated_step()
        self.state.is_ready = True
        if reason := self._find_new_reason():
            self._session.stop_snapshots(reason)
        self._session.state_ready(step, is_last)

    def _find_new_reason(self) -> str | None:
        if self._must_check_hooks:
            self._must_check_hooks = False
            if reason := support.find_side_effect(self.state.state_dict):
                return reason
        if not self._session.takes_snapshots:
            return None
        if self._describe_optimization() != self._optimization:
            return "an optimizer, its parameters or a scheduler has changed during training"
        return self._loaders.reason

    def _describe_optimization(self) -> list[int]:
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        return [*map(id, [*trainer.optimizers, *schedulers]), *(len(g["params"]) for g in groups)]
