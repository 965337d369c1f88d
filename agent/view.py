"""The read-only view of an agent, from which the daemon builds its status and metrics."""

from msgspec import Struct, field

from elasticd.agent.core.model.cluster_state import ClusterState, Peer
from elasticd.agent.core.model.goodput import GoodputStats
from elasticd.agent.core.model.job import JobResult
from elasticd.agent.core.model.policy import ProfilePolicy
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.model.snapshots import SnapshotPlan
from elasticd.agent.core.model.telemetry import Telemetry
from elasticd.agent.core.node import Node


class AgentView(Struct, frozen=True, kw_only=True):
    """What an agent knows at one moment."""

    me: Peer
    settings: JobSettings
    scans_checkpoints: bool = False
    profile: ProfilePolicy | None = None
    # The newest committed state. None until this node has joined a run.
    cluster_state: ClusterState | None = None
    # Why no change can be committed at present, such as a missing leader.
    commit_problem: str | None = None
    snapshot_plan: SnapshotPlan = field(default_factory=SnapshotPlan)
    goodput: GoodputStats | None = None
    telemetry: Telemetry = field(default_factory=Telemetry)
    # This node has worker processes, and has not told them to stop.
    has_running_workers: bool = False
    is_self_test_pending: bool = False
    # The result with which the agent will exit, once that is decided.
    result: JobResult | None = None
    # Set while this node is leaving a job that may continue without it.
    leave_result: JobResult | None = None
    # The signal that made this node leave, if a signal did.
    leave_signal: int | None = None


def make_view(node: Node, now: float) -> AgentView:
    state, supervisor = node.consensus_state, node.supervisor
    group, health = supervisor.group, supervisor.health
    problem = node.consensus.commit_problem(now)
    return AgentView(
        me=state.me,
        settings=state.settings,
        scans_checkpoints=state.policy.scans_checkpoints,
        profile=state.policy.profile,
        cluster_state=state.cluster_state,
        commit_problem=problem.reason if problem else None,
        snapshot_plan=state.snapshot_plan,
        goodput=state.goodput_at(now),
        telemetry=supervisor.make_telemetry(now),
        has_running_workers=group is not None and not (group.is_gone or group.stop_signal),
        is_self_test_pending=health is not None and not health.has_passed_self_test,
        result=node.result,
        leave_result=supervisor.leave_result,
        leave_signal=supervisor.leave_signal,
    )
