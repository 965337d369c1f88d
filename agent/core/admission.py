"""As the leader: whether a node that asks to join runs the same job."""

from elasticd.agent.core import launch_command
from elasticd.agent.core.knowledge import Knowledge
from elasticd.agent.core.messages import Beat
from elasticd.agent.core.roster import MAX_NODES
from elasticd.agent.core.settings import ANY_COMMAND

_ALLOW_FLAG = "--allow-different-commands"
_FIX = (
    "If this is another job, give it its own --rdzv-id and endpoint. If the nodes differ on "
    f"purpose, give {_ALLOW_FLAG} to all of them"
)


class Admission:
    def __init__(self, known: Knowledge) -> None:
        self._known = known
        self._script_differs_since: dict[str, float] = {}  # by agent instance

    def objection(self, beat: Beat, run: str, now: float) -> str | None:
        """Returns why the node is refused; "" if it has to wait; or None if it may join."""
        settings = self._known.settings
        problems = beat.settings.differences(settings)
        if not beat.settings.has_same_command(settings):
            problems.append(self._command_difference(beat))
        return "; ".join(problems) or self._script_objection(beat, run, now)

    def _command_difference(self, beat: Beat) -> str:
        if beat.settings.command_digests == ANY_COMMAND:
            return f"{_ALLOW_FLAG} is set here and not in the job: give it to all nodes or to none"
        if self._known.settings.command_digests == ANY_COMMAND:
            return f"{_ALLOW_FLAG} is set in the job and not here: give it to all nodes or to none"
        here, job = beat.command, self._known.command
        differences = launch_command.differences(here, job) if here and job else []
        return f"{'; '.join(differences) or 'the arguments differ from those of the job'}. {_FIX}"

    def _script_objection(self, beat: Beat, run: str, now: float) -> str | None:
        here, job, instance = beat.command, self._known.command, beat.sender.instance
        if not (here and job and launch_command.has_other_contents(here, job, run)):
            self._script_differs_since.pop(instance, None)
            return None
        if len(self._script_differs_since) > MAX_NODES:
            self._script_differs_since.clear()
        # Either digest may be from before an edit, so both agents get time to read the file again.
        # The wait ends before the node would give up on this leader.
        since = self._script_differs_since.setdefault(instance, now)
        if now < since + self._known.settings.node_timeout / 2:
            return ""
        return (
            f"{here.target} has other contents here than on node {self._known.me.name}: give both "
            f"nodes the same file. {_FIX}"
        )
