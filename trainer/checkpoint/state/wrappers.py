"""Wrappers that declare which parts and which ranks' copies of a value a Checkpointer saves."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StateWrapper:
    value: Any


class Replicated(StateWrapper):
    """Declares that a value's weights are equal on all ranks, so that only one copy is saved.

    Use it for a model whose gradients the script all-reduces itself. DDP and DTensors need no
    wrapper. An optimizer's state is treated like the parameters that it belongs to.

    ```python
    state = {"model": Replicated(model), "optimizer": optimizer}
    ```

    Arguments:

    - `value`: a value of a `Checkpointer`'s state, usually a module. It may be wrapped in
      `Interchangeable`, but not in `PerRank`.
    """


class PerRank(StateWrapper):
    """Makes every rank save its own weights, even under DDP or a `Replicate` placement.

    Use it if the script changes the replicas in different ways. An optimizer's state is treated
    like the parameters that it belongs to.

    ```python
    state = {"model": PerRank(model), "optimizer": optimizer}
    ```

    Arguments:

    - `value`: a value of a `Checkpointer`'s state, usually a module. It may be wrapped in
      `Interchangeable`, but not in `Replicated`.
    """


class Interchangeable(StateWrapper):
    """Declares that any rank's copy of a value is acceptable, although the copies differ.

    Without this wrapper, a value that differs between ranks can be restored only at the world size
    that saved it. With it, rank R gets the copy of rank R modulo the old world size. The wrapper
    takes effect at the restore, so you can add it after a restore has been refused.

    ```python
    state = {"model": model, "metrics": Interchangeable(metrics)}
    ```

    Arguments:

    - `value`: any value of a `Checkpointer`'s state.
    """


class TrainableOnly(StateWrapper):
    """Leaves a model's frozen weights out of snapshots and checkpoints, as LoRA needs.

    The script must build the same frozen weights at each start, before it creates the
    `Checkpointer`. A restore compares their digests, and raises `CheckpointError` before it changes
    anything if one differs. A frozen weight that changes during training is saved from then on.

    ```python
    state = {"model": TrainableOnly(model), "optimizer": optimizer}
    ```

    Arguments:

    - `value`: a module or a `DeepSpeedState`. It may be in any of the other wrappers.
    """


def unwrap(value: Any) -> tuple[Any, frozenset[type[StateWrapper]]]:
    """Returns the value inside any wrappers, and the wrappers' types."""
    wrappers = set()
    while isinstance(value, StateWrapper):
        wrappers.add(type(value))
        value = value.value
    if {Replicated, PerRank} <= wrappers:
        raise ValueError("a value cannot be both Replicated and PerRank: remove one wrapper")
    return value, frozenset(wrappers)
