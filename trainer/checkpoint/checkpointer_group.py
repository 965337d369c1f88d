"""Keeps Checkpointers that are open at the same time at one step.

The first one is the primary, and the others are its secondaries. The primary's snapshots and
checkpoints also hold the secondaries' objects, under prefixed names, so that all are restored from
one moment. Each secondary writes checkpoints to its own directory as well.
"""

from dataclasses import dataclass, field
from pathlib import Path

from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.checkpoint.state.step_tracker import OptimizerStepTracker


@dataclass(eq=False)
class CheckpointerGroupMember:
    """What the group knows about one Checkpointer."""

    directory: Path
    state: StatefulObjects
    start_step: int | None = None  # the step that it resumed from; None until it has
    step: int = 0  # the last one that was reported to it
    has_stepped: bool = False  # since it resumed
    resumed_separately: bool = False  # from its own directory, at another step than the primary
    is_closed: bool = False
    step_tracker: OptimizerStepTracker = field(init=False)

    def __post_init__(self) -> None:
        self.step_tracker = OptimizerStepTracker(self.state)

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


class CheckpointerGroup:
    def __init__(self, primary: CheckpointerGroupMember) -> None:
        self.primary = primary
        self._secondaries: dict[
            CheckpointerGroupMember, str
        ] = {}  # each with the prefix of its names
        self._saved_secondaries: list[
            CheckpointerGroupMember
        ] = []  # the secondaries in the current `saved_state`
        self._pending_secondaries: list[CheckpointerGroupMember] = []
        self._ahead_of_primary: set[CheckpointerGroupMember] = (
            set()
        )  # those with a step that the primary has not matched

    def add(self, secondary: CheckpointerGroupMember) -> None:
        name = secondary.directory.name.replace(".", "_")
        taken = {prefix for member, prefix in self._secondaries.items() if not member.is_closed}
        prefixes = (name + "+" * count for count in range(len(taken) + 1))
        prefix = next(prefix for prefix in prefixes if prefix not in taken)
        self._secondaries = {one: old for one, old in self._secondaries.items() if old != prefix}
        self._secondaries[secondary] = prefix

    def prefixed_state(self, secondary: CheckpointerGroupMember) -> StatefulObjects:
        """Returns its objects and its step, under their names in the primary's checkpoints."""
        prefix = self._secondaries[secondary]
        return StatefulObjects.combine(
            {f"{prefix}/": secondary.state, f"{prefix}:": _step_state(secondary)}
        )

    def state_if_changed(self) -> StatefulObjects | None:
        """Returns what the primary has to save, if that has changed since the last call."""
        members = [
            m for m in self._secondaries if m.start_step is not None and not m.resumed_separately
        ]
        if members == self._saved_secondaries:
            return None
        self._saved_secondaries = members
        states = {"": self.primary.state}
        for member in members:
            prefix = self._secondaries[member]
            states |= {f"{prefix}/": member.state, f"{prefix}:": _step_state(member)}
        return StatefulObjects.combine(states)

    def report_step(self, member: CheckpointerGroupMember, step: int) -> None:
        """Records a call of `step_done`. Raises if members that resumed apart both train."""
        if member is self.primary:
            self._secondaries = {m: p for m, p in self._secondaries.items() if not m.is_closed}
            self._pending_secondaries = [
                one for one in self._secondaries if self._is_due_to_report(one, step)
            ]
            self._ahead_of_primary.clear()
        elif member in self._pending_secondaries:
            self._pending_secondaries.remove(member)
        else:
            self._ahead_of_primary.add(member)
        member.step, member.has_stepped = step, True
        member.step_tracker.reset()
        for secondary in self._secondaries:
            if secondary.resumed_separately and secondary.has_stepped and self._is_primary_training:
                raise CheckpointError(self._describe_mismatch(secondary))

    def is_ahead_of_primary(self, secondary: CheckpointerGroupMember) -> bool:
        return secondary in self._ahead_of_primary

    @property
    def is_step_complete(self) -> bool:
        """Whether the secondaries that keep pace with the primary have reported its last step."""
        return not self._pending_secondaries

    def has_unreported_step(self) -> bool:
        members = [self.primary, *self._saved_secondaries]
        return any(member.step_tracker.has_unreported_step() for member in members)

    @property
    def _is_primary_training(self) -> bool:
        return self.primary.has_stepped and not self.primary.is_closed

    def _is_due_to_report(self, secondary: CheckpointerGroupMember, step: int) -> bool:
        if secondary.start_step is None:
            return False
        if secondary.resumed_separately:
            return not self.primary.has_stepped
        return secondary.step == self.primary.step < step

    def _describe_mismatch(self, secondary: CheckpointerGroupMember) -> str:
        primary = self.primary
        return (
            f"the Checkpointer of {primary.directory} resumed at step {primary.start_step}, and that of "
            f"{secondary.directory} at step {secondary.start_step}. Move later checkpoints away until "
            "both directories end at the same step. To start a model from another run's weights, "
            "read them with elasticd.trainer.load()"
        )


def _step_state(member: CheckpointerGroupMember) -> StatefulObjects:
    return StatefulObjects({"progress": member})
