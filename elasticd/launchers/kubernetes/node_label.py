"""`--label-bad-node`: marks the Kubernetes node of a pod with a hardware fault, and has it leave.

The job's pods must have an affinity that avoids the label. The replacement then starts elsewhere.

Only the pod that had the fault does this. A later pod on that node is quarantined and stays, since
its arrival shows that its own replacement could come to the same node again.
"""

import asyncio
import logging

from elasticd.agent.aio import TaskSet
from elasticd.agent.core.actions import LogEvent
from elasticd.agent.core.model.cluster_state import ClusterState
from elasticd.agent.core.model.faults import Quarantine
from elasticd.agent.kubernetes.client import NODES, ApiError, KubernetesClient
from elasticd.agent.spec import KubernetesSpec
from elasticd.agent.view import AgentView
from elasticd.launchers.base import DrainCallback
from elasticd.text import escape_controls

log = logging.getLogger(__name__)

# Users' affinities and scripts name these two, so they must not change.
LABEL = "elasticd/quarantined"
REASON_ANNOTATION = "elasticd/quarantine-reason"
_HARDWARE_CAUSES = ("gpu_fault", "node_fault")
_MAX_REASON_CHARS = 1000
_MIN_LABEL_LIMIT = 3
_RETRY_INTERVAL_S = 5.0
_MAX_ATTEMPTS = 120


class NodeLabeler:
    def __init__(
        self, account: KubernetesSpec, node: str, drain: DrainCallback, tasks: TaskSet
    ) -> None:
        self._account = account
        self._node = node
        self._drain = drain
        self._has_fault = False  # this pod is quarantined for a hardware fault of its own
        self._has_decided = False  # about that quarantine
        self._tasks = tasks
        self._task: asyncio.Task[None] | None = None

    def on_event(self, event: LogEvent, view: AgentView) -> None:
        cluster = view.cluster_state
        if cluster is None or event.is_history:
            return
        member = cluster.members_by_name.get(view.me.name)  # None once this node has left
        quarantine = (
            member.quarantine if member else cluster.quarantined_machines.get(view.me.machine)
        )
        if quarantine is None or quarantine.soft:
            self._has_fault = self._has_decided = False
            if self._task:
                self._task.cancel()
            return
        entry = event.to_entry()
        if entry["type"] == "incident" and entry["action"] == "quarantine":
            self._has_fault |= entry["node"] == view.me.name and entry["cause"] in _HARDWARE_CAUSES
        # Until the job has started somewhere, a failed self-test may be the fault of the image.
        is_local = quarantine.gpu is not None or cluster.job.has_started
        if self._has_fault and is_local and not self._has_decided:
            self._has_decided = True
            if problem := _describe_excess(cluster):
                self._warn(problem)
            else:
                self._task = self._tasks.spawn(self._label_and_leave(quarantine))

    async def _label_and_leave(self, quarantine: Quarantine) -> None:
        if problem := await self._label(escape_controls(quarantine.reason)[:_MAX_REASON_CHARS]):
            self._warn(problem)
            return
        log.warning(
            "the Kubernetes node %s now has the label %s. After its repair, release it with "
            "elasticctl, and run: kubectl label node %s %s-",
            *(self._node, LABEL) * 2,
        )
        for _ in range(_MAX_ATTEMPTS):
            if await self._drain(f"its pod is to be replaced on another node than {self._node}"):
                return
            await asyncio.sleep(_RETRY_INTERVAL_S)

    async def _label(self, reason: str) -> str | None:
        """Returns why the node could not be labelled, or None if it was."""
        metadata = {"labels": {LABEL: "true"}, "annotations": {REASON_ANNOTATION: reason}}
        async with KubernetesClient(self._account) as client:
            for _ in range(_MAX_ATTEMPTS):
                try:
                    if not await client.is_allowed("patch", NODES, self._node):
                        return client.describe_rule("patch", NODES)
                    node = await client.patch(NODES, self._node, {"metadata": metadata})
                    return None if node else "there is no such node: check the variable NODE_NAME"
                except ApiError as error:
                    problem = str(error)
                    if not error.is_transient:
                        break
                await asyncio.sleep(_RETRY_INTERVAL_S)
        return problem

    def _warn(self, problem: str) -> None:
        log.warning(
            "the Kubernetes node %s is not labelled, and this pod stays: %s", self._node, problem
        )


def _describe_excess(cluster: ClusterState) -> str | None:
    """Keeps a fault that travels with the job from marking one node after another."""
    count = sum(not quarantine.soft for quarantine in cluster.quarantined_machines.values())
    limit = max(_MIN_LABEL_LIMIT, cluster.settings.max_nodes // 4)
    if count <= limit:
        return None
    return (
        f"the job has quarantined {count} machines, and labels at most {limit}. Look for a common "
        "cause, or release the repaired machines with elasticctl"
    )
