"""A callback for the Hugging Face Trainer: `Trainer(callbacks=[ElasticCallback()])`."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from elasticd.trainer.client.phases import phase
from elasticd.trainer.frameworks.session import TrainerSession
from elasticd.trainer.huggingface.checkpoints import CallMark

_NOT_ATTACHED = "they need --profile huggingface, and a trainer that calls Trainer.train"


class ElasticCallback(TrainerCallback):
    """Reports the Hugging Face Trainer's steps, evaluations and saves to elasticd.

    At a planned stop or `elasticctl checkpoint`, the callback makes the Trainer save a checkpoint
    in its usual way, at the same step on all ranks. It does so under every `save_strategy`, and
    includes the optimizer's state even with `save_only_model`.

    `--profile huggingface` adds the callback by itself, and gives the Trainer snapshots too. Add it
    in the script only to pass an argument, or to use it without the profile.

    ```python
    trainer = Trainer(..., callbacks=[ElasticCallback()])
    ```

    Arguments:

    - `evaluation_timeout`: the seconds that an evaluation may take before it counts as a hang.
      By default, there is no deadline.
    """

    def __init__(self, evaluation_timeout: float | None = None) -> None:
        self._evaluation_timeout = evaluation_timeout
        self._session: TrainerSession | None = None
        self._is_session_given = False
        self._no_snapshots_reason = _NOT_ATTACHED
        self._mark: CallMark | None = None
        self._is_save_requested = False
        self._is_saving = False
        self._current_phase = contextlib.ExitStack()
        self.is_only_save_due = False  # only the agent wants a save, and no evaluation is due

    def prepare(
        self, mark: CallMark, session: TrainerSession | None = None, reason: str = ""
    ) -> None:
        """Takes a session that the caller will start, or the reason why there are no snapshots."""
        self.close(has_finished=False)
        self._mark, self._no_snapshots_reason = mark, reason
        self._session, self._is_session_given = session, session is not None

    def close(self, has_finished: bool) -> None:
        """Ends the session, if there is one."""
        if has_finished:
            self._end_phase()
        else:  # the agent must not be told that an interrupted save has succeeded
            self._is_saving = False
            error = RuntimeError("training has ended")
            self._current_phase.__exit__(RuntimeError, error, None)
        if self._session:
            self._session.close(has_finished)
        self._session = None
        self._is_session_given = self._is_save_requested = self.is_only_save_due = False

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        if self._mark:
            self._mark.add_to(state)
        if not self._is_session_given:
            self.close(has_finished=False)  # the Trainer skips `on_train_end` after an exception
            self._session = TrainerSession({}, directory=os.path.abspath(args.output_dir))
            self._session.start_without_snapshots(state.global_step, self._no_snapshots_reason)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._end_phase()

    def on_step_end(
        self, args: Any, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._session:
            self._is_save_requested = self._session.step_done(state.global_step)
        is_more_due = control.should_save or control.should_evaluate
        self.is_only_save_due = self._is_save_requested and not is_more_due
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
        self._is_save_requested = self.is_only_save_due = False
        self._end_phase()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.close(has_finished=True)

    def _begin_next_phase(self, args: Any, state: TrainerState, control: TrainerControl) -> None:
        """Begins the phase that `control` announces. The Trainer evaluates before it saves."""
        control.should_save = control.should_save or self._is_save_requested
        if self._is_saving:  # the Trainer calls `on_evaluate` for each evaluation dataset
            return
        self._end_phase()
        if control.should_evaluate:
            self._current_phase.enter_context(phase("evaluation", self._evaluation_timeout))
        elif control.should_save and self._session:
            self._is_saving = True
            self._current_phase.enter_context(self._session.saving(state.global_step))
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
