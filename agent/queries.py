"""Answers questions about this node, and puts them to the others."""

import functools
from typing import Any

from elasticd.agent.aio import run_in_thread
from elasticd.agent.core.consensus.leader import Leader
from elasticd.agent.core.consensus.roles import Follower
from elasticd.agent.core.diagnosis.root_cause import WorkerStatus, worker_failure
from elasticd.agent.health.monitor import HealthMonitor
from elasticd.agent.logs import reader
from elasticd.agent.rendezvous.client import RendezvousClient
from elasticd.agent.workers.inspector import WorkerInspector
from elasticd.agent.workers.worker import WorkerContext

_LOG_READ_TIMEOUT_S = 5.0


class QueryHandler:
    def __init__(
        self,
        client: RendezvousClient,
        services: WorkerContext,
        monitor: HealthMonitor,
        inspector: WorkerInspector,
    ) -> None:
        self._client = client
        self._node = client.node
        self._context = services
        self._health_monitor = monitor
        self._inspector = inspector
        self.query_handlers = {
            topic: functools.partial(self._handle_query, topic)
            for topic in ("nodes", "imports", "stacks", "saved_stacks", "logs")
        }

    def describe_node(self) -> dict[str, Any]:
        """This node's part of the status."""
        attempt, leaving = self._node.worker_group, self._node.leave_result
        cold_reason = (
            self._node.warm_start_history.cold_reason or self._context.fork_server.cold_reason
        )
        left_out = self._context.fork_server.left_out
        return {
            "workers": [_describe_worker(worker) for worker in attempt.workers] if attempt else [],
            "step": attempt and attempt.step,
            **self._health_monitor.describe(self._node.consensus_state.quarantine),
            "snapshot_bytes": self._context.snapshots.buffer_pool.total_bytes,
            "restart": {"warm": cold_reason is None, "reason": cold_reason, "left_out": left_out},
            "leaving": leaving and leaving.reason,
            "broken": self._node.consensus_state.report.cannot_run_workers,
        }

    def describe_known_nodes(self) -> dict[str, Any]:
        """The descriptions at hand, by name: a leader has every node's."""
        role = self._node.consensus.role
        contacts = role.node_tracker.nodes if isinstance(role, Leader) else {}
        described = {name: contact.node_status for name, contact in contacts.items()}
        return described | {self._client.me.name: self.describe_node()}

    async def describe_all_nodes(self) -> dict[str, Any]:
        role, others = self._node.consensus.role, None
        if isinstance(role, Follower):
            others = await self._client.rpc.query(role.leader.address, "nodes", {})
        return (others or {}) | self.describe_known_nodes()

    async def _handle_query(self, topic: str, question: dict[str, Any]) -> dict[str, Any]:
        if topic == "nodes":
            return self.describe_known_nodes()
        if topic == "imports":
            return self._context.fork_server.share_plan()
        if topic == "stacks":
            return {"ranks": await self._inspector.collect_stacks()}
        root = self._context.logs.root
        return await run_in_thread(
            lambda: reader.query_logs(root, topic, question), _LOG_READ_TIMEOUT_S, "reading logs"
        )


def _describe_worker(worker: WorkerStatus) -> dict[str, Any]:
    if worker_failure(worker):
        state = "failed"
    elif worker.exited:
        state = "exited"
    else:
        state = "starting" if worker.pid is None else "running"
    return {"rank": worker.rank, "pid": worker.pid, "state": state}
