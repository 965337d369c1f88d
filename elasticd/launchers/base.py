"""The interface between elasticd and the platform that has started it."""

from collections.abc import Callable, Mapping

from elasticd.agent.core.actions import LogEvent
from elasticd.agent.view import AgentView
from elasticd.config.model import DaemonConfig
from elasticd.config.settings import UserSettings


class Launcher:
    """A plain host, where the user gives every setting. Each platform has a subclass."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env

    def with_defaults(self, settings: UserSettings) -> UserSettings:
        """Fills in what the platform knows and the user has not given.

        That is how to find the peers, the node's name and failure domain, and the grace period.
        """
        return settings

    def run_agent(self, settings: UserSettings, run: Callable[[], int]) -> int:
        """Calls `run` in one process of this node, and returns the exit status."""
        return run()

    async def time_left_s(self, signal_number: int) -> float | None:
        """Returns the seconds from this stop signal until the platform kills the agent.

        Returns None if the platform does not say. `--grace-period` then applies, if it is set.
        """
        return None

    def on_event(self, event: LogEvent, view: AgentView) -> None:
        """Receives each event of the journal. Runs on the event loop, so it must not block."""

    async def on_exit(self, config: DaemonConfig, view: AgentView) -> None:
        """Runs after the agent has finished, and before the process exits."""
