"""Answers questions about this node, and puts them to the others."""

import functools
from typing import Any

from elasticd.agent.cluster.client import Client
from elasticd.agent.core.blame import Worker, failure_of
from elasticd.agent.core.leader import Leader
from elasticd.agent.core.membership import Follower
from elasticd.agent.health.inspector import Inspector
from elasticd.agent.health.monitor import Monitor
from elasticd.agent.offload import in_thread
from elasticd.agent.workers import saved
from elasticd.agent.workers.worker import Services

_ANSWER_S = 5.0


class Inquiry:
    def __init__(
        self, client: Client, services: Services, monitor: Monitor, inspector: Inspector
    ) -> None:
        self._client = client
        self._node = client.node
        self._services = services
        self._monitor = monitor
        self._inspector = inspector
        client.node.known.describe = self.describe
        client.answers |= {
            topic: functools.partial(self._answer, topic)
            for topic in ("nodes", "imports", "stacks", "saved_stacks", "logs")
        }

    def describe(self) -> dict[str, Any]:
        """This node's part of the status."""
        attempt, leaving = self._node.attempt, self._node.leaving
        cold_reason = self._node.warmth.cold_reason or self._services.template.cold_reason
        left_out = self._services.template.left_out
        return {
            "workers": [_describe_worker(worker) for worker in attempt.workers] if attempt else [],
            "step": attempt and attempt.step,
            **self._monitor.describe(self._node.known.quarantine),
            "snapshot_bytes": self._services.steward.vault.size,
            "restart": {"warm": cold_reason is None, "reason": cold_reason, "left_out": left_out},
            "leaving": leaving and leaving.reason,
            "broken": self._node.known.report.broken,
        }

    def known_nodes(self) -> dict[str, Any]:
        """The descriptions at hand, by name: a leader has every node's."""
        role = self._node.membership.role
        contacts = role.roster.contacts if isinstance(role, Leader) else {}
        described = {name: contact.detail for name, contact in contacts.items()}
        return described | {self._client.me.name: self.describe()}

    async def all_nodes(self) -> dict[str, Any]:
        role, others = self._node.membership.role, None
        if isinstance(role, Follower):
            others = await self._client.query(role.leader.address, "nodes", {})
        return (others or {}) | self.known_nodes()

    async def _answer(self, topic: str, question: dict[str, Any]) -> dict[str, Any]:
        if topic == "nodes":
            return self.known_nodes()
        if topic == "imports":
            return self._services.template.lend()
        if topic == "stacks":
            return {"ranks": await self._inspector.stacks()}
        root = self._services.logs.root
        return await in_thread(
            lambda: saved.answer(root, topic, question), _ANSWER_S, "reading logs"
        )


def _describe_worker(worker: Worker) -> dict[str, Any]:
    if failure_of(worker):
        state = "failed"
    elif worker.exited:
        state = "exited"
    else:
        state = "starting" if worker.pid is None else "running"
    return {"rank": worker.rank, "pid": worker.pid, "state": state}
