"""The leader's check that a node which asks to join runs the same job."""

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
    def __init__(self, state: ConsensusState) -> None:
        self._state = state
        self._script_differs_since: dict[str, float] = {}  # by agent instance

    def rejection_reason(self, heartbeat: Heartbeat, run_id: str, now: float) -> str | None:
        """Returns why the node is rejected, "" if it has to wait, or None if it may join.

        The joining node prints the reason, so "here" in the text means that node.
        """
        settings = self._state.settings
        problems = heartbeat.settings.describe_differences(settings)
        flags = self._state.policy.profile_flags
        if heartbeat.profile_flags not in (None, flags):
            problems.append(f"there is {heartbeat.profile_flags} here, and {flags} in the job")
        if not heartbeat.settings.has_same_command(settings):
            problems.append(self._describe_command_difference(heartbeat))
        return "; ".join(problems) or self._script_rejection_reason(heartbeat, run_id, now)

    def _describe_command_difference(self, heartbeat: Heartbeat) -> str:
        if heartbeat.settings.command_digests == ANY_COMMAND:
            return f"{_ALLOW_FLAG} is set here and not in the job: give it to all nodes or to none"
        if self._state.settings.command_digests == ANY_COMMAND:
            return f"{_ALLOW_FLAG} is set in the job and not here: give it to all nodes or to none"
        joiner, job = heartbeat.launch_command, self._state.launch_command
        differences = launch_command.describe_differences(joiner, job) if joiner and job else []
        summary = "; ".join(differences) or "the arguments differ from those of the job"
        return f"{summary}. {_MISMATCH_ADVICE}"

    def _script_rejection_reason(self, heartbeat: Heartbeat, run_id: str, now: float) -> str | None:
        joiner, job = heartbeat.launch_command, self._state.launch_command
        instance = heartbeat.sender.instance
        if not (joiner and job and launch_command.has_different_script(joiner, job, run_id)):
            self._script_differs_since.pop(instance, None)
            return None
        if len(self._script_differs_since) > MAX_NODES:
            self._script_differs_since.clear()
        # Either digest may be from before an edit, so both agents get time to read the file again.
        # The wait ends before the joining node would time out on this leader.
        since = self._script_differs_since.setdefault(instance, now)
        if now < since + self._state.settings.node_timeout / 2:
            return ""
        return (
            f"{joiner.target} has other contents here than on node {self._state.me.name}: "
            f"give both nodes the same file. {_MISMATCH_ADVICE}"
        )
