"""The launcher for an agent that runs in a Kubernetes pod."""

from elasticd.agent.core.model import replace
from elasticd.config.settings import UserSettings
from elasticd.launchers.base import Launcher


class KubernetesLauncher(Launcher):
    def with_defaults(self, settings: UserSettings) -> UserSettings:
        machine = settings.failure_domain or self._env.get("NODE_NAME")
        return replace(settings, failure_domain=machine)
