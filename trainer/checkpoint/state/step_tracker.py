"""Detects an optimizer step that `step_done` has not reported.

After such a step, the live state no longer belongs to the last reported step. This happens when a
loop ends with `break` before `step_done`, or reports only every few steps.
"""

import torch
from torch import nn
from torch.optim import Optimizer

from elasticd.trainer.checkpoint.state import optimizers
from elasticd.trainer.checkpoint.state.optimizer_hook import OptimizerRecorder
from elasticd.trainer.checkpoint.state.reachable import reachable_objects
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects


class OptimizerStepTracker:
    def __init__(self, state: StatefulObjects) -> None:
        self._state = state
        self._recorder = OptimizerRecorder()

    def reset(self) -> None:
        self._recorder.stepped.clear()

    def has_unreported_step(self) -> bool:
        """Returns whether an optimizer has updated the state's parameters since `reset`.

        If no parameters can be found in the state, the step of any optimizer counts.
        """
        if not self._recorder.stepped:
            return False
        owners = reachable_objects(self._state.objects.values())
        # ZeRO-3's optimizer has no parameters between its steps.
        if not set(map(id, owners)).isdisjoint(map(id, self._recorder.stepped)):
            return True
        updated_ids = {id(p) for stepped in self._recorder.stepped for p in _parameters(stepped)}
        saved_ids = {id(p) for owner in owners for p in _parameters(owner)}
        return not saved_ids or not saved_ids.isdisjoint(updated_ids)

    def close(self) -> None:
        self._recorder.close()


def _parameters(owner: object) -> list[torch.Tensor]:
    if isinstance(owner, Optimizer):
        return optimizers.parameters(owner)
    if isinstance(owner, nn.Module):
        return list(owner.parameters())
    return [owner] if isinstance(owner, nn.Parameter) else []
