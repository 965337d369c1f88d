"""Wrappers that say how a value in a Checkpointer's state relates to that of other ranks."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StateWrapper:
    value: Any


class Replicated(StateWrapper):
    """Declares that the weights are the same on all ranks, so that one copy is saved.

    Use it for a model whose gradients the script all-reduces itself. An optimizer follows its
    parameters.
    """


class PerRank(StateWrapper):
    """Makes every rank save its own weights, even under DDP or a `Replicate` placement.

    Use it if the script changes the replicas in different ways. An optimizer follows its
    parameters.
    """


class Interchangeable(StateWrapper):
    """Declares that any rank's copy will do, although the copies differ.

    At another world size, rank R takes the copy of rank R modulo the old size.
    """


def unwrap(value: Any) -> tuple[Any, frozenset[type[StateWrapper]]]:
    """Returns the value inside any wrappers, and the wrappers' types."""
    options = set()
    while isinstance(value, StateWrapper):
        options.add(type(value))
        value = value.value
    if {Replicated, PerRank} <= options:
        raise ValueError("a value cannot be both Replicated and PerRank: remove one wrapper")
    return value, frozenset(options)
