"""Keeps Checkpointers that are open at the same time at one step.

The first one is the primary, and the others are its secondaries. The primary's snapshots and
checkpoints also hold the secondaries' objects, under prefixed names, so that all are restored from
one moment. Each secondary writes checkpoints to its own directory as well.
"""

from dataclasses import dataclass, field
from pathlib import Path

from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.optimizer_watch import OptimizerWatch
from elasticd.trainer.checkpoint.stateful import State


@dataclass(eq=False)
class Member:
    """What the group knows about one Checkpointer."""

    directory: Path
    state: State
    start: int | None = None  # the step that it resumed from; None until it has
    step: int = 0  # the last one that was reported to it
    has_stepped: bool = False  # since it resumed
    resumed_apart: bool = False  # from its own directory, at another step than the primary
    is_closed: bool = False
    watch: OptimizerWatch = field(init=False)

    def __post_init__(self) -> None:
        self.watch = OptimizerWatch(self.state)

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


class Group:
    def __init__(self, primary: Member) -> None:
        self.primary = primary
        self._secondaries: dict[Member, str] = {}  # each with the prefix of its names
        self._saved: list[Member] = []  # the secondaries in the current `saved_state`
        self._awaited: list[Member] = []
        self._ahead: set[Member] = set()  # those with a step that the primary has not matched

    def add(self, secondary: Member) -> None:
        name = secondary.directory.name.replace(".", "_")
        taken = {prefix for member, prefix in self._secondaries.items() if not member.is_closed}
        prefixes = (name + "+" * count for count in range(len(taken) + 1))
        prefix = next(prefix for prefix in prefixes if prefix not in taken)
        self._secondaries = {one: old for one, old in self._secondaries.items() if old != prefix}
        self._secondaries[secondary] = prefix

    def state_of(self, secondary: Member) -> State:
        """Returns its objects and its step, under their names in the primary's checkpoints."""
        prefix = self._secondaries[secondary]
        return State.combine({f"{prefix}/": secondary.state, f"{prefix}:": _step_of(secondary)})

    def changed_state(self) -> State | None:
        """Returns what the primary has to save, if that has changed since the last call."""
        members = [m for m in self._secondaries if m.start is not None and not m.resumed_apart]
        if members == self._saved:
            return None
        self._saved = members
        states = {"": self.primary.state}
        for member in members:
            prefix = self._secondaries[member]
            states |= {f"{prefix}/": member.state, f"{prefix}:": _step_of(member)}
        return State.combine(states)

    def report(self, member: Member, step: int) -> None:
        """Records a call of `step_done`. Raises if members that resumed apart both train."""
        if member is self.primary:
            self._secondaries = {m: p for m, p in self._secondaries.items() if not m.is_closed}
            self._awaited = [one for one in self._secondaries if self._is_due_to_report(one, step)]
            self._ahead.clear()
        elif member in self._awaited:
            self._awaited.remove(member)
        else:
            self._ahead.add(member)
        member.step, member.has_stepped = step, True
        member.watch.reset()
        for secondary in self._secondaries:
            if secondary.resumed_apart and secondary.has_stepped and self._is_primary_training:
                raise CheckpointError(self._describe_mismatch(secondary))

    def would_outrun_primary(self, secondary: Member) -> bool:
        return secondary in self._ahead

    @property
    def is_step_complete(self) -> bool:
        """Whether the secondaries that keep pace with the primary have reported its last step."""
        return not self._awaited

    def has_unreported_step(self) -> bool:
        members = [self.primary, *self._saved]
        return any(member.watch.has_unreported_step() for member in members)

    @property
    def _is_primary_training(self) -> bool:
        return self.primary.has_stepped and not self.primary.is_closed

    def _is_due_to_report(self, secondary: Member, step: int) -> bool:
        if secondary.start is None:
            return False
        if secondary.resumed_apart:
            return not self.primary.has_stepped
        return secondary.step == self.primary.step < step

    def _describe_mismatch(self, secondary: Member) -> str:
        primary = self.primary
        return (
            f"the Checkpointer of {primary.directory} resumed at step {primary.start}, and that of "
            f"{secondary.directory} at step {secondary.start}. Move later checkpoints away until "
            "both directories end at the same step. To start a model from another run's weights, "
            "read them with elasticd.trainer.load()"
        )


def _step_of(member: Member) -> State:
    return State({"progress": member})
