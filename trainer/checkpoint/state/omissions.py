"""Finds training state that the first step used and that no Checkpointer saves.

Such state would start from its initial value after every restart, and nothing would show it.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.state import tree
from elasticd.trainer.checkpoint.state.optimizers import parameters
from elasticd.trainer.checkpoint.state.reachable import reachable_objects
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects

T = TypeVar("T")

_left_out: weakref.WeakSet[Any] = weakref.WeakSet()
_open_checks: weakref.WeakSet["OmissionCheck"] = weakref.WeakSet()


def leave_out(value: T) -> T:
    """Declares that a module, optimizer, scheduler, scaler or sampler need not be saved.

    Returns `value`.
    """
    _left_out.add(value)
    return value


def record_sampler_use(sampler: object) -> None:
    """Records that a sampler was asked for a batch."""
    for check in list(_open_checks):
        check.samplers.add(sampler)


class OmissionCheck:
    """Records the optimizers and samplers that are used from now until `finish` or `close`.

    Those of an earlier stage of the script may still exist, and are no omission.
    """

    def __init__(self) -> None:
        self.samplers: weakref.WeakSet[Any] = weakref.WeakSet()
        stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped_optimizers = stepped
        hook = register_optimizer_step_post_hook(lambda optimizer, *_: stepped.add(optimizer))
        self._remove_hook = weakref.finalize(self, hook.remove)
        _open_checks.add(self)

    def check_once(self, states: Iterable[StatefulObjects]) -> None:
        """Raises `CheckpointError` if `states` lack something. Later calls do nothing."""
        if self not in _open_checks:
            return
        self.close()
        if omitted := self._find_omitted(_SavedObjects(states)):
            raise CheckpointError(
                f"the state lacks {' and '.join(sorted(set(omitted)))}, so a restart could not "
                "continue exactly. Add each to the Checkpointer's state, or pass it to "
                "elasticd.trainer.leave_out() if it need not be saved"
            )

    def close(self) -> None:
        _open_checks.discard(self)
        self._remove_hook()

    def _find_omitted(self, saved: "_SavedObjects") -> list[str]:
        omitted = [one for one in self.samplers if not saved.is_saved(one, "global_batch_size")]
        stepped = [one for one in self._stepped_optimizers if saved.is_updated_by(one)]
        omitted += [
            one
            for one in stepped
            if any(one.state.values()) and not saved.is_saved(one, "param_groups")
        ]
        optimizers = [*saved.optimizers, *stepped]
        for one in _schedulers_and_scalers() if optimizers else ():
            if isinstance(one, GradScaler):
                # Nothing ties a scaler to its optimizer, so any saved one may be the one in use.
                if one.is_enabled() and not (
                    saved.has_scaler or saved.is_saved(one, "growth_factor")
                ):
                    omitted.append(one)
            elif getattr(one, "optimizer", None) in optimizers and not saved.is_saved(
                one, "_last_lr"
            ):
                omitted.append(one)
        return [f"the {type(one).__name__}" for one in omitted] + [
            f"the module whose parameters {type(one).__name__} updates"
            for one in saved.optimizers
            if saved.lacks_parameters_of(one)
        ]


class _SavedObjects:
    """What the states save, as far as that can be seen from outside the user's own classes."""

    def __init__(self, states: Iterable[StatefulObjects]) -> None:
        objects = []
        self._other_keys: set[str] = set()
        self._has_other_tensors = False
        for state in states:
            for name, value in state.objects.items():
                objects.append(value)
                leaves = tree.flatten(state.get_state(name))  # this also reshards an FSDP module
                if not isinstance(value, nn.Module | Optimizer | LRScheduler | GradScaler):
                    self._other_keys.update(*(tree.flat_key(path).split(".") for path in leaves))
                    self._has_other_tensors |= any(map(torch.is_tensor, leaves.values()))
        self.optimizers = [value for value in objects if isinstance(value, Optimizer)]
        saved = reachable_objects(objects)
        self.has_scaler = any(isinstance(value, GradScaler) for value in saved)
        self._parameters = _parameter_ids(saved)
        self._accounted_for = [*saved, *reachable_objects(_left_out)]
        self._ids = set(map(id, self._accounted_for))

    def is_saved(self, value: object, typical_key: str) -> bool:
        """A user's class may reach `value` through a global. Its state then has `typical_key`."""
        return id(value) in self._ids or typical_key in self._other_keys

    def is_updated_by(self, optimizer: Optimizer) -> bool:
        return not self._parameters.isdisjoint(map(id, parameters(optimizer)))

    def lacks_parameters_of(self, optimizer: Optimizer) -> bool:
        if self._has_other_tensors:  # those may be copies of the parameters
            return False
        known = _parameter_ids(self._accounted_for)
        return any(p.requires_grad and id(p) not in known for p in parameters(optimizer))


def _parameter_ids(objects: list[Any]) -> set[int]:
    modules = [value for value in objects if isinstance(value, nn.Module)]
    ids = {id(parameter) for module in modules for parameter in module.parameters()}
    return ids | {id(value) for value in objects if isinstance(value, torch.Tensor)}


def _schedulers_and_scalers() -> list[Any]:
    """Asks the garbage collector, since an optimizer does not refer to either."""
    classes: list[type] = [LRScheduler, GradScaler]
    for known in classes:
        classes.extend(known.__subclasses__())
    wanted = set(classes)
    return [value for value in gc.get_objects() if type(value) in wanted]
