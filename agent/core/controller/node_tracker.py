"""The leader's view of the nodes. It is not stored: the next leader rebuilds it from heartbeats."""

from msgspec import Struct, field

from elasticd.agent.core.messages import Heartbeat, NodeReport, WorkerGroupState
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.cluster_state import Peer, StateVersion
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.model.telemetry import Telemetry

MAX_NODES = 16_384
_PAUSE_STEP_NODES = 32


class TrackedNode(Struct):
    """One agent instance, and the contents of its last heartbeat."""

    peer: Peer
    added_at: float
    last_heartbeat_at: float
    report: NodeReport | None = None
    accepted_version: StateVersion | None = None
    is_committed: bool = False
    is_provisional: bool = False
    telemetry: Telemetry = field(default_factory=Telemetry)
    exit_reason: str | None = None  # set once the agent is known to have exited
    failure_reported_at: float | None = None  # when it first reported its current failure
    leaving_at: float | None = None  # when it first asked to leave
    predecessor: Peer | None = None  # the instance that it has replaced at its address


class NodeLoss(Struct, frozen=True):
    reason: str
    at: float  # when the loss began: for a silent node, the time of its last heartbeat


class NodeTracker:
    def __init__(self, settings: JobSettings, now: float) -> None:
        self._settings = settings
        self.leading_since = now
        # The job counts as stalled only once the nodes have had time to report their progress.
        self.last_progress_at = now - settings.node_timeout / 2 + settings.heartbeat_s / 2
        self.nodes: dict[str, TrackedNode] = {}  # by name
        # Set by any change that the controller should act on soon. The controller resets it.
        self.has_news = False
        self._by_address: dict[str, TrackedNode] = {}
        self._by_requested_rank: dict[int, TrackedNode] = {}
        # When each agent instance first asked for a name or a node rank that is taken.
        self._conflict_since: dict[str, float] = {}

    def add(self, peer: Peer, now: float) -> TrackedNode:
        """Tracks a new agent instance, which replaces any other with its name or address."""
        if earlier := self._by_address.get(peer.address):
            earlier.exit_reason = earlier.exit_reason or "its agent was restarted"
        self.remove(peer.name)
        node = TrackedNode(peer, added_at=now, last_heartbeat_at=now)
        node.predecessor = earlier.peer if earlier else None
        self.nodes[peer.name] = self._by_address[peer.address] = node
        if peer.requested_node_rank is not None and self._settings.rdzv_backend == "static":
            self._by_requested_rank[peer.requested_node_rank] = node
        return node

    def remove(self, name: str) -> None:
        if node := self.nodes.pop(name, None):
            node.exit_reason = node.exit_reason or "the leader has removed it"
            if self._by_address.get(node.peer.address) is node:
                del self._by_address[node.peer.address]

    def get(self, peer: Peer) -> TrackedNode | None:
        """Returns the node only if it is this very agent instance."""
        node = self.nodes.get(peer.name)
        return node if node and node.peer.instance == peer.instance else None

    def pause_s(self, seconds_per_node: float) -> float:
        """Returns the least time between two passes over all nodes, which is 0 in a small job.

        Every node's report changes at once, so a pass for each change would take quadratic time.
        """
        return seconds_per_node * (len(self.nodes) // _PAUSE_STEP_NODES) * _PAUSE_STEP_NODES

    def was_just_replaced(self, peer: Peer, now: float) -> bool:
        """Returns True if a message of this agent instance may only have been slow to arrive."""
        node = self._by_address.get(peer.address)
        if node is None or node.predecessor != peer or node.exit_reason:
            return False
        return now < node.added_at + self._settings.node_timeout

    def rejection_reason(self, peer: Peer, now: float) -> str | None:
        """Returns why a new node is rejected, "" if it must wait, or None if it may join.

        A node that asks for a taken name or node rank may be the holder's replacement. It is
        rejected only once the holder has shown that it is still alive. A node with a failure domain
        is never rejected for its name: a platform may start a pod before it stops the old one.
        """
        if len(self.nodes) >= MAX_NODES:
            return f"the job already has the maximum of {MAX_NODES} nodes"
        holders = {"--node-name": self.nodes.get(peer.name)}
        if peer.requested_node_rank is not None:
            holders["--node-rank"] = self._by_requested_rank.get(peer.requested_node_rank)
        for flag, holder in holders.items():
            if holder is None or holder.peer.address == peer.address:
                continue
            # Do not wait until the loss is committed, since that may need the new node's vote.
            if self.find_loss(holder.peer, is_training=True, now=now):
                continue
            may_replace_pod = peer.failure_domain and holder.peer.name == peer.name
            if may_replace_pod or (holder.report and holder.report.leave_reason):
                return ""
            if len(self._conflict_since) > MAX_NODES:
                self._conflict_since.clear()
            conflict_since = self._conflict_since.setdefault(peer.instance, now)
            # A heartbeat that was already in transit does not prove that the holder is alive.
            if holder.last_heartbeat_at <= conflict_since + self._settings.heartbeat_s:
                return ""
            return f"{holder.peer.name} at {holder.peer.address} has this {flag}: choose another"
        return None

    def on_heartbeat(self, heartbeat: Heartbeat, now: float) -> bool:
        """Stores the heartbeat, and returns True if more than its telemetry has changed."""
        node = self.get(heartbeat.sender) or self.add(heartbeat.sender, now)
        report = heartbeat.report
        has_new_report = node.report is not report and node.report != report
        if has_new_report and not _differs_only_in_snapshots(node.report, report):
            self.has_news = True
        has_changed = (
            has_new_report
            or node.accepted_version != heartbeat.accepted_version
            or node.is_committed != heartbeat.committed
        )
        since_progress_s = heartbeat.telemetry.since_progress_s
        if since_progress_s is not None:
            self.last_progress_at = max(self.last_progress_at, now - max(0, since_progress_s))
        if report.worker_state not in (WorkerGroupState.FAILING, WorkerGroupState.FAILED):
            node.failure_reported_at = None
        elif node.failure_reported_at is None:
            node.failure_reported_at = now
        if report.leave_reason and node.leaving_at is None:
            node.leaving_at = now
        node.last_heartbeat_at = now
        node.report = report
        node.accepted_version = heartbeat.accepted_version
        node.is_committed = heartbeat.committed
        node.is_provisional = heartbeat.is_provisional
        node.telemetry = heartbeat.telemetry
        return has_changed

    def on_connection_refused(self, address: str) -> None:
        if node := self._by_address.get(address):
            node.exit_reason = "its agent has exited"
            self.has_news = True

    def reset_heartbeat_timers(self, now: float) -> None:
        """Forgets the nodes' silence, after the leader itself was suspended."""
        for node in self.nodes.values():
            node.last_heartbeat_at = now

    def has_timed_out(self, node: TrackedNode, now: float) -> bool:
        return now - node.last_heartbeat_at >= self._settings.node_timeout

    def find_loss(self, peer: Peer, is_training: bool, now: float) -> NodeLoss | None:
        """Returns why this agent instance counts as lost, or None if it does not.

        A silent node that trains is not lost while the job makes progress, since its workers must
        then be alive.
        """
        node = self.get(peer)
        if node is None:
            return NodeLoss("it was restarted", now)
        if node.exit_reason:
            return NodeLoss(node.exit_reason, now)
        is_job_stalled = now - self.last_progress_at >= self._settings.node_timeout / 2
        if self.has_timed_out(node, now) and (is_job_stalled or not is_training):
            silent_s = now - node.last_heartbeat_at
            return NodeLoss(f"it was silent for {silent_s:.1f} s", node.last_heartbeat_at)
        return None


def _differs_only_in_snapshots(old: NodeReport | None, new: NodeReport) -> bool:
    return old is not None and replace(old, snapshot_report=new.snapshot_report) == new
