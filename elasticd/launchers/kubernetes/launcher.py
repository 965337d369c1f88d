"""The launcher for an agent that runs in a Kubernetes pod."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping

from elasticd.agent.aio import TaskSet
from elasticd.agent.core.actions import LogEvent
from elasticd.agent.core.model import replace
from elasticd.agent.kubernetes.client import PODS, ApiError, Json, KubernetesClient
from elasticd.agent.kubernetes.pod import find_pod_identity
from elasticd.agent.kubernetes.service_account import ServiceAccountError, find_service_account
from elasticd.agent.spec import KubernetesSpec
from elasticd.agent.view import AgentView
from elasticd.config.model import DaemonConfig
from elasticd.config.settings import UserSettings
from elasticd.errors import UsageError
from elasticd.launchers.base import DrainCallback, Launcher
from elasticd.launchers.kubernetes.events import PodEventRecorder
from elasticd.launchers.kubernetes.node_label import NodeLabeler

_READ_TIMEOUT_S = 2.0
_FLUSH_TIMEOUT_S = 2.0
_MIN_GRACE_S = 2.0  # the kubelet gives a container this long, even with a grace period of 0


class KubernetesLauncher(Launcher):
    def __init__(self, env: Mapping[str, str]) -> None:
        super().__init__(env)
        self._pod = find_pod_identity(env)
        self._account: KubernetesSpec | None = None
        self._account_problem = ""
        try:
            self._account = find_service_account(env)
        except ServiceAccountError as error:
            self._account_problem = str(error)
        self._labels_bad_node = False
        self._tasks = TaskSet()
        self._recorder: PodEventRecorder | None = None
        self._labeler: NodeLabeler | None = None

    def with_defaults(self, settings: UserSettings) -> UserSettings:
        self._labels_bad_node = settings.label_bad_node
        # Only a job that needs the API server anyway waits for it here.
        needs_server = settings.label_bad_node or settings.rdzv_backend == "kubernetes"
        if needs_server and not (self._pod.node or settings.dry_run):
            node = asyncio.run(self._read_pod()).get("spec", {}).get("nodeName", "")
            self._pod = replace(self._pod, node=node)
        if settings.label_bad_node and not settings.dry_run:
            self._check_can_label(settings.names["label_bad_node"])
        return replace(
            settings,
            failure_domain=settings.failure_domain or self._pod.node or None,
            platform_id=self._pod.platform_id,
        )

    def on_start(self, drain: DrainCallback) -> None:
        if self._account and self._pod.name:
            self._recorder = PodEventRecorder(self._account, self._pod, self._tasks)
        if self._account and self._labels_bad_node:
            self._labeler = NodeLabeler(self._account, self._pod.node, drain, self._tasks)

    async def time_left_s(self, signal_number: int) -> float | None:
        """Returns None if the pod cannot be read. Its grace period may then be of any length."""
        pod = await self._read_pod()
        seconds = pod.get("metadata", {}).get("deletionGracePeriodSeconds")
        # The kubelet also stops a pod that is not being deleted, as for a failed liveness probe.
        # It signals only the container's command. Another sender may never kill the agent.
        if seconds is None and signal_number == signal.SIGTERM and _is_containers_command():
            seconds = pod.get("spec", {}).get("terminationGracePeriodSeconds")
        return None if seconds is None else max(float(seconds), _MIN_GRACE_S)

    def on_event(self, event: LogEvent, view: AgentView) -> None:
        if self._recorder:
            self._recorder.on_event(event, view)
        if self._labeler:
            self._labeler.on_event(event, view)

    async def on_exit(self, config: DaemonConfig, view: AgentView) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_FLUSH_TIMEOUT_S)
        await self._tasks.cancel()

    def _check_can_label(self, flag: str) -> None:
        if self._account_problem:
            raise UsageError(f"{flag} needs the API server, but {self._account_problem}")
        if not self._pod.node:
            raise UsageError(
                f"{flag} needs the name of this pod's node: set the variable NODE_NAME from the "
                "field spec.nodeName"
            )

    async def _read_pod(self) -> Json:
        """Returns this pod's object, or an empty one if it cannot be read in time."""
        account, name = self._account, self._pod.name

        async def read(client: KubernetesClient) -> Json | None:
            is_allowed = await client.is_allowed("get", PODS, name)
            return await client.get(PODS, name) if is_allowed else None

        if account and name:
            with contextlib.suppress(ApiError, asyncio.TimeoutError):
                async with KubernetesClient(account) as client:
                    return await asyncio.wait_for(read(client), _READ_TIMEOUT_S) or {}
        return {}


def _is_containers_command() -> bool:
    """Returns whether PID 1 has started this process, and so passes the kubelet's signal on to it.

    PID 1 also adopts a background job of a terminal that has closed, which has another session.
    """
    return os.getppid() == 1 and os.getsid(0) == 1
