"""As the leader: whether a node that asks to join runs the same job."""

from elasticd.agent.core.consensus.state import ConsensusState
from elasticd.agent.core.controller.node_tracker import MAX_NODES
from elasticd.agent.core.messages import Heartbeat
from elasticd.agent.core.model import launch_command
from elasticd.agent.core.model.settings import ANY_COMMAND

_ALLOW_FLAG = "--allow-different-commands"
_MISMATCH_ADVICE = (
    "If this is another job, give it its own --rdzv-id and endpoint. If the nodes differ on "
    f"purpose, give {_ALLOW_FLAG} to all of them"
)


class AdmissionCheck:
    def __init__(self, known: ConsensusState) -> None:
        self._consensus_state = known
        self._script_differs_since: dict[str, float] = {}  # by agent instance

    def rejection_reason(self, beat: Heartbeat, run: str, now: float) -> str | None:
        """Returns why the node is refused; "" if it has to wait; or None if it may join."""
        settings = self._consensus_state.settings
        problems = beat.settings.describe_differences(settings)
        if not beat.settings.has_same_command(settings):
            problems.append(self._command_difference(beat))
        return "; ".join(problems) or self._script_rejection_reason(beat, run, now)

    def _command_difference(self, beat: Heartbeat) -> str:
        if beat.settings.command_digests == ANY_COMMAND:
            return f"{_ALLOW_FLAG} is set here and not in the job: give it to all nodes or to none"
        if self._consensus_state.settings.command_digests == ANY_COMMAND:
            return f"{_ALLOW_FLAG} is set in the job and not here: give it to all nodes or to none"
        here, job = beat.launch_command, self._consensus_state.launch_command
        differences = launch_command.describe_differences(here, job) if here and job else []
        return f"{'; '.join(differences) or 'the arguments differ from those of the job'}. {_MISMATCH_ADVICE}"

    def _script_rejection_reason(self, beat: Heartbeat, run: str, now: float) -> str | None:
        here, job, instance = (
            beat.launch_command,
            self._consensus_state.launch_command,
            beat.sender.instance,
        )
        if not (here and job and launch_command.has_different_script(here, job, run)):
            self._script_differs_since.pop(instance, None)
            return None
        if len(self._script_differs_since) > MAX_NODES:
            self._script_differs_since.clear()
        # Either digest may be from before an edit, so both agents get time to read the file again.
        # The wait ends before the node would give up on this leader.
        since = self._script_differs_since.setdefault(instance, now)
        if now < since + self._consensus_state.settings.node_timeout / 2:
            return ""
        return (
            f"{here.target} has other contents here than on node {self._consensus_state.me.name}: give both "
            f"nodes the same file. {_MISMATCH_ADVICE}"
        )
