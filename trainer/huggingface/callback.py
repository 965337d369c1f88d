"""A callback for the Hugging Face Trainer: `Trainer(callbacks=[ElasticCallback()])`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from elasticd.trainer.client.phases import phase
from elasticd.trainer.client.progress import Progress


class ElasticCallback(TrainerCallback):
    """Reports the Hugging Face Trainer's steps, evaluations and saves to elasticd.

    At a planned stop or `elasticctl checkpoint`, the callback makes the Trainer save a checkpoint
    in its usual way, at the same step on all ranks. It does so under every `save_strategy`, and
    includes the optimizer's state even with `save_only_model`.

    ```python
    trainer = Trainer(..., callbacks=[ElasticCallback()])
    ```

    Arguments:

    - `evaluation_timeout`: the seconds that an evaluation may take before it counts as a hang.
      By default, there is no deadline.
    """

    def __init__(self, evaluation_timeout: float | None = None) -> None:
        self._evaluation_timeout = evaluation_timeout
        self._progress: Progress | None = None
        self._is_save_requested = False
        self._is_saving = False
        self._current_phase = contextlib.ExitStack()

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self.on_train_end()  # the Trainer skips this hook if an earlier `train()` raised
        self._progress = Progress(state.global_step)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._end_phase()

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._progress:
            self._is_save_requested = self._progress.step_done(state.global_step)
        self._begin_next_phase(args, state, control)

    def on_epoch_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._begin_next_phase(args, state, control)

    def on_evaluate(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._begin_next_phase(args, state, control)

    def on_save(self, *_: Any, **__: Any) -> None:
        self._is_save_requested = False
        self._end_phase()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._end_phase()
        if self._progress:
            self._progress.close()
        self._progress = None
        self._is_save_requested = False

    def _begin_next_phase(self, args: Any, state: TrainerState, control: TrainerControl) -> None:
        """Begins the phase that `control` announces. The Trainer evaluates before it saves."""
        control.should_save = control.should_save or self._is_save_requested
        if self._is_saving:  # the Trainer calls `on_evaluate` for each evaluation dataset
            return
        self._end_phase()
        if control.should_evaluate:
            self._current_phase.enter_context(phase("evaluation", self._evaluation_timeout))
        elif control.should_save and self._progress:
            self._is_saving = True
            self._current_phase.enter_context(self._progress.saving(state.global_step))
            if self._is_save_requested:
                self._current_phase.enter_context(_force_full_save(args))

    def _end_phase(self) -> None:
        self._is_saving = False
        self._current_phase.close()


@contextlib.contextmanager
def _force_full_save(args: Any) -> Iterator[None]:
    """Suspends the arguments under which the Trainer would save nothing to resume from.

    Under the strategy "best", it overrules all callbacks after an evaluation. The strategy "steps"
    keeps track of the best checkpoint in the same way.
    """
    original = args.save_strategy, args.save_only_model
    if args.save_strategy == "best":  # older releases lack this strategy and its enum
        args.save_strategy = type(args.save_strategy)("steps")
    args.save_only_model = False
    try:
        yield
    finally:
        args.save_strategy, args.save_only_model = original
