"""Notices an optimizer step that `step_done` has not reported.

After one, the live state is no longer that of the last reported step. That happens when a loop
ends with `break` before `step_done`, or reports only every few steps.
"""

import weakref

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elasticd.trainer.checkpoint.state import optimizers
from elasticd.trainer.checkpoint.state.reachable import reachable_objects
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects


class OptimizerStepTracker:
    def __init__(self, state: StatefulObjects) -> None:
        self._state = state
        stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped_optimizers = stepped
        # A hook that runs before the step also notices one that a signal handler interrupts.
        self._hook = register_optimizer_step_pre_hook(lambda optimizer, *_: stepped.add(optimizer))

    def reset(self) -> None:
        self._stepped_optimizers.clear()

    def has_unreported_step(self) -> bool:
        """Optimizers of other models do not count, if the state's own parameters can be found."""
        updated = {
            id(one) for optimizer in self._stepped_optimizers for one in _parameters(optimizer)
        }
        if not updated:
            return False
        owners = reachable_objects(self._state.objects.values())
        saved = {id(one) for owner in owners for one in _parameters(owner)}
        return not saved or not saved.isdisjoint(updated)

    def close(self) -> None:
        self._hook.remove()


def _parameters(owner: object) -> list[torch.Tensor]:
    if isinstance(owner, Optimizer):
        return optimizers.parameters(owner)
    if isinstance(owner, nn.Module):
        return list(owner.parameters())
    return [owner] if isinstance(owner, nn.Parameter) else []
