"""`StepCounter`: tells the batches that end with an optimizer step from those that accumulate."""

from collections.abc import Sequence
from typing import Any

from accelerate import Accelerator
from torch.optim import Optimizer


class StepCounter:
    """Follows `accelerator.accumulate`, and otherwise the optimizers' own `step` calls.

    A loop that accumulates by hand leaves `sync_gradients` True at every batch.
    """

    def __init__(self, accelerator: Accelerator, optimizers: Sequence[Any]) -> None:
        self.done = 0  # before the current batch
        self._accelerator = accelerator
        self._optimizers = [one for one in optimizers if isinstance(one, Optimizer)]
        self._stepped: set[Optimizer] = set()  # in the current or the last batch
        self._counter_at_start: int | None = None  # None outside a batch
        self._hooks = [one.register_step_post_hook(self._record) for one in self._optimizers]

    @property
    def step(self) -> int:
        return self.done + self._has_stepped()

    def begin_batch(self) -> None:
        self._counter_at_start = self._accelerator.step
        self._stepped.clear()

    def end_batch(self) -> None:
        self.done, self._counter_at_start = self.step, None

    def has_pending_gradients(self) -> bool:
        """Returns whether an optimizer that has not just stepped may be accumulating."""
        waiting = (one for one in self._optimizers if one not in self._stepped)
        groups = (group for one in waiting for group in one.param_groups)
        return any(p.grad is not None for group in groups for p in group["params"])

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _has_stepped(self) -> bool:
        accelerator = self._accelerator
        if self._counter_at_start is None or not accelerator.sync_gradients:
            return False
        # After an overflow, the scaler ends the step without calling the optimizer.
        has_accumulated = accelerator.step != self._counter_at_start
        return has_accumulated or bool(self._stepped) or not self._optimizers

    def _record(self, optimizer: Optimizer, *_: object) -> None:
        self._stepped.add(optimizer)
