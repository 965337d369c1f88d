"""Records incidents, quarantines and the job's failure as Kubernetes events.

The leader records each of them, on the pod that is at fault. It uses its own pod if no pod is.
"""

import asyncio
import secrets
import time
from collections import deque

from elasticd.agent.aio import TaskSet
from elasticd.agent.core.actions import LogEvent
from elasticd.agent.core.journal_events import JournalEntry
from elasticd.agent.core.model.cluster_state import ClusterState
from elasticd.agent.core.model.job import JobState
from elasticd.agent.kubernetes.client import EVENTS, ApiError, Json, KubernetesClient
from elasticd.agent.kubernetes.pod import PodIdentity
from elasticd.agent.spec import KubernetesSpec
from elasticd.agent.view import AgentView
from elasticd.state.event_text import format_event

_MAX_PENDING = 256
_MAX_MESSAGE_BYTES = 1024  # Kubernetes's limit
_MAX_POD_NAME_CHARS = 200  # leaves room in an event's name for a suffix
_RETRY_INTERVAL_S = 5.0
_MAX_ATTEMPTS = 60


class PodEventRecorder:
    def __init__(self, account: KubernetesSpec, own_pod: PodIdentity, tasks: TaskSet) -> None:
        self._account = account
        self._own_pod = own_pod
        self._pending: deque[Json] = deque()
        self._tasks = tasks
        # The state that logs a node's loss may already hold the pod that has replaced it.
        self._cluster: ClusterState | None = None
        self._previous_cluster: ClusterState | None = None
        self._fatal_pod: PodIdentity | None = None  # of the incident that ends the job

    def on_event(self, event: LogEvent, view: AgentView) -> None:
        cluster = view.cluster_state
        if cluster is not self._cluster:
            self._previous_cluster, self._cluster = self._cluster, cluster
        entry = event.to_entry()
        reason = _reason_of(entry)
        if reason is None or event.is_history or cluster is None or cluster.leader != view.me:
            return
        pod = self._fatal_pod if entry["type"] == "job_ended" else self._find_pod(event)
        if entry["type"] == "incident" and entry["action"] == "fail":
            self._fatal_pod = self._fatal_pod or pod
        if len(self._pending) < _MAX_PENDING:  # of a flood, the first events name the cause
            self._pending.append(self._build_event(entry, reason, pod or self._own_pod))
            if len(self._pending) == 1:
                self._tasks.spawn(self._send_pending())

    def _find_pod(self, event: LogEvent) -> PodIdentity | None:
        is_loss = event.details.get("cause") == "node_lost"
        for cluster in (self._cluster, self._previous_cluster):
            member = cluster and cluster.members_by_name.get(event.details.get("node") or "")
            if not member or (is_loss and cluster is self._cluster and not member.lost_reason):
                continue
            platform_id = member.peer.platform_id
            return PodIdentity.from_platform_id(platform_id) if platform_id else None
        return None

    def _build_event(self, entry: JournalEntry, reason: str, pod: PodIdentity) -> Json:
        # The further lines hold the workers' output, which not every reader of events may see.
        summary = format_event(entry).partition("\n")[0].encode()
        if len(summary) > _MAX_MESSAGE_BYTES:
            summary = summary[: _MAX_MESSAGE_BYTES - 3] + b"..."
        # A repeated request has the same name, so it cannot create a second event.
        name = f"{pod.name[:_MAX_POD_NAME_CHARS].rstrip('.-')}.{secrets.token_hex(8)}"
        target = {"namespace": self._account.namespace, "name": pod.name, "uid": pod.uid}
        timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        return {
            "metadata": {"name": name},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **target},
            "type": "Normal" if entry["type"] == "released" else "Warning",
            "reason": reason,
            "message": summary.decode(errors="ignore"),
            "source": {"component": "elasticd"},
            "reportingComponent": "elasticd",
            "firstTimestamp": timestamp,
            "lastTimestamp": timestamp,
            "count": 1,
        }

    async def _send_pending(self) -> None:
        """Empties the queue. Drops its events if they are refused, or after a long outage."""
        async with KubernetesClient(self._account) as client:
            for _ in range(_MAX_ATTEMPTS):
                try:
                    if await client.is_allowed("create", EVENTS):
                        while self._pending:
                            await client.create(EVENTS, self._pending[0])
                            self._pending.popleft()
                    break
                except ApiError as error:
                    if not error.is_transient:
                        break
                await asyncio.sleep(_RETRY_INTERVAL_S)
            self._pending.clear()


def _reason_of(entry: JournalEntry) -> str | None:
    """Returns the event's reason in Kubernetes's style, or None if the entry gets no event."""
    if entry["type"] == "incident":
        return entry["cause"].title().replace("_", "")
    if entry["type"] in ("quarantined", "released"):
        return entry["type"].title()
    if entry["type"] == "job_ended" and entry["state"] == JobState.FAILED.value:
        return "JobFailed"
    return None
