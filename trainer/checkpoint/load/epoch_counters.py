"""Decides how a loop goes on that was saved at the last batch of an epoch.

A loop that keeps its epoch in the state enters the saved epoch again, and must find it empty. One
that does not can only compute its epoch from the step, so it is in the next epoch already.
"""

from collections.abc import Iterable, Iterator
from numbers import Integral

import torch

from elasticd.trainer.checkpoint.state import tree
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.data_position import DataPosition


def prepare_loaders(
    restored: StatefulObjects, states: Iterable[StatefulObjects], step: int
) -> None:
    """Tells the loaders of `restored` whether any of `states` may hold the loop's epoch."""
    positions = [value for value in restored.objects.values() if isinstance(value, DataPosition)]
    if positions and step:
        has_epoch = any(_may_hold_epoch(state, step) for state in states)
        for position in positions:
            position.skip_empty_rest(not has_epoch)


def _may_hold_epoch(state: StatefulObjects, step: int) -> bool:
    for name, value in state.objects.items():
        if name in state.modules:
            if any("epoch" in key.lower() for key, _ in value.named_buffers()):
                return True
        elif not (name in state.optimizers | state.engines or isinstance(value, DataPosition)):
            is_from_torch = type(value).__module__.startswith(("torch.optim", "torch.amp"))
            for key, number in _numbers(state, name):
                is_small = 2 * number <= step  # a counter of steps or samples is larger
                if key.endswith("last_epoch"):  # a scheduler calls its steps so
                    is_epoch = is_small
                else:
                    is_epoch = "epoch" in key or (is_small and not is_from_torch)
                if is_epoch:
                    return True
    return False


def _numbers(state: StatefulObjects, name: str) -> Iterator[tuple[str, int]]:
    for path, leaf in tree.flatten(state.get_state(name), (name,), whole=True).items():
        if type(leaf) is torch.Tensor and leaf.numel() == 1:
            leaf = leaf.item()
        key = tree.flat_key(path).lower()
        if isinstance(leaf, Integral) and not isinstance(leaf, bool):
            yield key, int(leaf)
        elif "epoch" in key and isinstance(leaf, float):
            yield key, 0
