"""Keeps Checkpointers that are open at the same time at one step.

The Checkpointer that was opened first is the primary, and the others are its secondaries. The
primary's snapshots and checkpoints also hold the secondaries' objects, under prefixed names, so
that all are restored to the same moment. Each secondary also saves to its own directory.
"""

from dataclasses import dataclass, field
from pathlib import Path

from elasticd.trainer.checkpoint.errors import CheckpointError
from elasticd.trainer.checkpoint.state.state_dict import StatefulObjects
from elasticd.trainer.checkpoint.state.step_tracker import OptimizerStepTracker


@dataclass(eq=False)
class CheckpointerGroupMember:
    """The progress of one Checkpointer. A secondary's step is saved with the primary's state."""

    directory: Path
    state: StatefulObjects
    start_step: int | None = None  # the step that it resumed from, or None before it has resumed
    step: int = 0  # the last step passed to `step_done`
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
        # Each secondary, with the prefix of its objects' names in the primary's checkpoints.
        self._secondaries: dict[CheckpointerGroupMember, str] = {}
        # The secondaries in the state that `state_if_changed` last returned.
        self._saved_secondaries: list[CheckpointerGroupMember] = []
        # The secondaries that have yet to report the primary's last step.
        self._pending_secondaries: list[CheckpointerGroupMember] = []
        # The secondaries that have reported a step that the primary has not.
        self._ahead_of_primary: set[CheckpointerGroupMember] = set()

    def add(self, secondary: CheckpointerGroupMember) -> None:
        taken = {prefix for member, prefix in self._secondaries.items() if not member.is_closed}
        prefix = secondary.directory.name.replace(".", "_")
        while prefix in taken:
            prefix += "+"
        # The new secondary replaces a closed one that had the same prefix.
        self._secondaries = {m: p for m, p in self._secondaries.items() if p != prefix}
        self._secondaries[secondary] = prefix

    def prefixed_state(self, secondary: CheckpointerGroupMember) -> StatefulObjects:
        """Returns a secondary's objects and step, named as in the primary's checkpoints."""
        return StatefulObjects.combine(self._states_by_prefix(secondary))

    def state_if_changed(self) -> StatefulObjects | None:
        """Returns everything that the primary must save, or None if that is unchanged."""
        members = [
            m for m in self._secondaries if m.start_step is not None and not m.resumed_separately
        ]
        if members == self._saved_secondaries:
            return None
        self._saved_secondaries = members
        states = {"": self.primary.state}
        for member in members:
            states |= self._states_by_prefix(member)
        return StatefulObjects.combine(states)

    def report_step(self, member: CheckpointerGroupMember, step: int) -> None:
        """Tracks a call of `step_done`.

        Raises `CheckpointError` if two members resumed at different steps and both are training.
        """
        if member is self.primary:
            self._secondaries = {m: p for m, p in self._secondaries.items() if not m.is_closed}
            self._pending_secondaries = [
                m for m in self._secondaries if self._is_due_to_report(m, step)
            ]
            self._ahead_of_primary.clear()
        elif member in self._pending_secondaries:
            self._pending_secondaries.remove(member)
        else:
            self._ahead_of_primary.add(member)
        member.step = step
        member.has_stepped = True
        member.step_tracker.reset()
        for secondary in self._secondaries:
            if secondary.resumed_separately and secondary.has_stepped and self._is_primary_training:
                raise CheckpointError(self._describe_mismatch(secondary))

    def is_ahead_of_primary(self, secondary: CheckpointerGroupMember) -> bool:
        return secondary in self._ahead_of_primary

    @property
    def is_step_complete(self) -> bool:
        """Whether all secondaries that step along with the primary have reported its last step."""
        return not self._pending_secondaries

    def has_unreported_step(self) -> bool:
        members = [self.primary, *self._saved_secondaries]
        return any(member.step_tracker.has_unreported_step() for member in members)

    @property
    def _is_primary_training(self) -> bool:
        return self.primary.has_stepped and not self.primary.is_closed

    def _states_by_prefix(self, secondary: CheckpointerGroupMember) -> dict[str, StatefulObjects]:
        prefix = self._secondaries[secondary]
        step_state = StatefulObjects({"progress": secondary})
        return {f"{prefix}/": secondary.state, f"{prefix}:": step_state}

    def _is_due_to_report(self, secondary: CheckpointerGroupMember, step: int) -> bool:
        """Returns whether the primary's save of `step` must wait for `secondary` to report it."""
        if secondary.start_step is None:
            return False
        if secondary.resumed_separately:
            return not self.primary.has_stepped
        return secondary.step == self.primary.step < step

    def _describe_mismatch(self, secondary: CheckpointerGroupMember) -> str:
        return (
            f"the Checkpointer of {self.primary.directory} resumed at step "
            f"{self.primary.start_step}, and that of {secondary.directory} at step "
            f"{secondary.start_step}. Move later checkpoints away until both directories end at "
            "the same step. To start a model from another run's weights, read them with "
            "elasticd.trainer.load()"
        )
