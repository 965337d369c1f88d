"""The leader's view of the nodes. It is not stored: the next leader learns it from their beats."""

from typing import Any

from msgspec import Struct, field

from elasticd.agent.core.messages import Heartbeat, NodeReport, WorkerGroupState
from elasticd.agent.core.model.cluster_state import Peer, StateVersion
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.model.telemetry import Telemetry

MAX_NODES = 16_384


class TrackedNode(Struct):
    peer: Peer
    added_at: float
    last_heartbeat_at: float
    report: NodeReport | None = None
    accepted_version: StateVersion | None = None
    is_committed: bool = False
    telemetry: Telemetry = field(default_factory=Telemetry)
    node_status: dict[str, Any] = field(default_factory=dict)
    exit_reason: str | None = None  # why it is known to have exited
    failure_reported_at: float | None = None  # when it first told of its present failure
    leaving_at: float | None = None


class NodeTracker:
    def __init__(self, settings: JobSettings, now: float) -> None:
        self._settings = settings
        self.leading_since = now
        # The job counts as stalled only once the nodes have had a moment to say otherwise.
        self.last_progress_at = now - settings.node_timeout / 2 + settings.heartbeat_s / 2
        self.nodes: dict[str, TrackedNode] = {}  # by name
        self._by_address: dict[str, TrackedNode] = {}
        self._by_requested_rank: dict[int, TrackedNode] = {}
        self._conflict_since: dict[str, float] = {}  # rivals for a name or a seat, and since when

    def add(self, peer: Peer, now: float) -> TrackedNode:
        if earlier := self._by_address.get(peer.address):
            earlier.exit_reason = earlier.exit_reason or "its agent was restarted"
        self.remove(peer.name)
        contact = self.nodes[peer.name] = self._by_address[peer.address] = TrackedNode(
            peer, now, now
        )
        if peer.requested_node_rank is not None and self._settings.rdzv_backend == "static":
            self._by_requested_rank[peer.requested_node_rank] = contact
        return contact

    def remove(self, name: str) -> None:
        if contact := self.nodes.pop(name, None):
            contact.exit_reason = contact.exit_reason or "it was given up"
            if self._by_address.get(contact.peer.address) is contact:
                del self._by_address[contact.peer.address]

    def get(self, peer: Peer) -> TrackedNode | None:
        contact = self.nodes.get(peer.name)
        return contact if contact and contact.peer.instance == peer.instance else None

    def rejection_reason(self, peer: Peer, now: float) -> str | None:
        """Why a newcomer is refused; empty if it has to wait; None if it may come in.

        It may be the successor of the node that has its name. That one gets to show that it lives.
        """
        if len(self.nodes) >= MAX_NODES:
            return f"the job has {MAX_NODES} nodes already"
        claims = {"--node-name": self.nodes.get(peer.name)}
        if peer.requested_node_rank is not None:
            claims["--node-rank"] = self._by_requested_rank.get(peer.requested_node_rank)
        for flag, holder in claims.items():
            if holder is None or holder.exit_reason or holder.peer.address == peer.address:
                continue
            if holder.report and holder.report.leave_reason:
                return ""
            if len(self._conflict_since) > MAX_NODES:
                self._conflict_since.clear()
            # A beat that was already on its way proves nothing.
            if (
                holder.last_heartbeat_at
                <= self._conflict_since.setdefault(peer.instance, now) + self._settings.heartbeat_s
            ):
                return ""
            return f"{holder.peer.name} at {holder.peer.address} has this {flag}: choose another"
        return None

    def on_heartbeat(self, beat: Heartbeat, now: float) -> bool:
        """Returns whether there is anything new to decide on."""
        contact = self.get(beat.sender) or self.add(beat.sender, now)
        report = beat.report
        news = (contact.report, contact.accepted_version, contact.is_committed)
        if beat.telemetry.since_progress_s is not None:
            self.last_progress_at = max(
                self.last_progress_at, now - max(0, beat.telemetry.since_progress_s)
            )
        if report.worker_state not in (WorkerGroupState.FAILING, WorkerGroupState.FAILED):
            contact.failure_reported_at = None
        elif contact.failure_reported_at is None:
            contact.failure_reported_at = now
        if report.leave_reason and contact.leaving_at is None:
            contact.leaving_at = now
        contact.last_heartbeat_at, contact.report = now, report
        contact.accepted_version, contact.is_committed = beat.accepted_version, beat.committed
        contact.telemetry, contact.node_status = beat.telemetry, beat.node_status
        return news != (report, beat.accepted_version, beat.committed)

    def on_connection_refused(self, address: str) -> None:
        if contact := self._by_address.get(address):
            contact.exit_reason = "its agent has exited"

    def reset_heartbeat_timers(self, now: float) -> None:
        """This agent was suspended, so the silence was its own."""
        for contact in self.nodes.values():
            contact.last_heartbeat_at = now

    def has_timed_out(self, contact: TrackedNode, now: float) -> bool:
        return now - contact.last_heartbeat_at >= self._settings.node_timeout

    def loss_reason(self, contact: TrackedNode, training: bool, now: float) -> str | None:
        """Why a node counts as lost. While the job makes progress, its workers must be alive."""
        if contact.exit_reason:
            return contact.exit_reason
        stalled = now - self.last_progress_at >= self._settings.node_timeout / 2
        if self.has_timed_out(contact, now) and (stalled or not training):
            return f"it was silent for {now - contact.last_heartbeat_at:.1f} s"
        return None
